"""Measures what a few processes are doing: CPU, I/O, and where they sleep."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from strata_agent.host.files import read

# Long enough to span a step's pauses, and short enough that a hang shows in seconds.
WINDOW_SECONDS = 4.0
_LEAST_WINDOW_SECONDS = 0.5
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_MOVED = re.compile(rb"^(?:rchar|wchar|read_bytes|write_bytes): (\d+)", re.MULTILINE)
# The kernel's function names differ between versions; these parts of them do not.
_SLEEPS = {
    "futex": "lock",
    "nanosleep": "timer",
    "poll": "poll",
    "select": "poll",
    "do_wait": "child",
    "read": "read",
}


@dataclass(frozen=True)
class Activity:
    cpu_cores: float
    io_bytes_per_second: float | None
    runnable: bool
    sleeps_in: str | None


class _Counters(NamedTuple):
    at: float
    cpu_seconds: float
    io_bytes: int | None
    state: bytes


class Meter:
    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._past: dict[int, deque[_Counters]] = {}

    def read(self, stats: Mapping[int, list[bytes]], now: float) -> dict[int, Activity]:
        """From each one's `stat` fields, after its name. It is missing until it has been watched a moment."""
        self._past = {pid: self._past.get(pid, deque()) for pid in stats}
        found = {}
        for pid, past in self._past.items():
            with contextlib.suppress(OSError, IndexError):
                past.append(last := self._counters(pid, stats[pid], now))
                while len(past) > 2 and now - past[1].at >= WINDOW_SECONDS:
                    past.popleft()
                first = past[0]
                if (span := now - first.at) >= _LEAST_WINDOW_SECONDS:
                    moved = (
                        None
                        if None in (first.io_bytes, last.io_bytes)
                        else (last.io_bytes or 0) - (first.io_bytes or 0)
                    )
                    found[pid] = Activity(
                        cpu_cores=max(last.cpu_seconds - first.cpu_seconds, 0) / span,
                        io_bytes_per_second=None if moved is None else max(moved, 0) / span,
                        # Twice running, since a sleeper that polls is caught awake now and then.
                        runnable=last.state in b"RD" and past[-2].state in b"RD",
                        sleeps_in=self._sleep(pid) if last.state == b"S" else None,
                    )
        return found

    def _counters(self, pid: int, stat: list[bytes], now: float) -> _Counters:
        moved = None
        with contextlib.suppress(OSError):
            moved = sum(map(int, _MOVED.findall(read(f"{self._proc}/{pid}/io"))))
        # Its own time, and that of the children that it has waited for.
        return _Counters(now, sum(map(int, stat[11:15])) / _TICKS_PER_SECOND, moved, stat[0])

    def _sleep(self, pid: int) -> str | None:
        with contextlib.suppress(OSError):
            function = read(f"{self._proc}/{pid}/wchan").decode()
            return next((kind for sign, kind in _SLEEPS.items() if sign in function), None)
        return None
