"""The sources that come and go with jobs: each one's progress, and inspections of suspect ones."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from strata_agent.config import Config, Rule
from strata_agent.host.processes import ProcessTable
from strata_agent.jobs.discovery import join_id, split_id
from strata_agent.jobs.inspection import Inspection, inspect
from strata_agent.jobs.memory import JobMemory
from strata_agent.jobs.progress import as_user
from strata_agent.jobs.progress.by_pattern import find_by_pattern
from strata_agent.jobs.progress.by_search import Search, Trail
from strata_agent.jobs.progress.source import ProgressSource
from strata_agent.source import Polled
from strata_fleet._machine import clock
from strata_fleet.v1 import host_pb2, scan_pb2

DEADLINE_SECONDS = 10.0
# However often an aggregator asks; and for how long the answer is passed on.
INSPECT_EVERY_SECONDS, INSPECTION_LASTS_SECONDS = 20.0, 75.0

_Progress = Polled[scan_pb2.Progress | None]


class Watch:
    def __init__(
        self, config: Config, rules: Mapping[str, Rule], memory: dict[str, JobMemory], proc: Path
    ) -> None:
        self._config = config
        self._rules = rules
        self._memory = memory
        self._proc = proc
        self._searches: dict[str, Search] = {}
        self._ranks: dict[str, list[int]] = {}
        self._inspections: dict[str, Polled[Inspection]] = {}
        self._progress: dict[str, _Progress] = {}
        for name, rule in rules.items():
            if rule.progress:
                past = memory.setdefault(name, JobMemory())
                source = ProgressSource(
                    partial(find_by_pattern, rule.progress), past, clock, rule.metric, rule.pattern
                )
                self._progress[name] = Polled(
                    f"progress:{name}",
                    partial(_read_as, rule.user, source),
                    DEADLINE_SECONDS,
                    changes_user=True,
                )

    @property
    def sources(self) -> list[Polled[Any]]:
        return list(self._progress.values())

    def progress(self, now: float) -> dict[str, tuple[scan_pb2.Progress | None, str | None]]:
        found = {}
        for job, polled in self._progress.items():
            status = polled.status(now)
            starting = job in self._searches and status.state == host_pb2.SOURCE_STATE_STARTING
            found[job] = (polled.last_good, None if starting else status.reason or None)
        return found

    def inspect(self, name: str, run_key: str) -> None:
        """The network can name only a job that this agent reported, and never a pid or a program."""
        job, config = join_id(name, run_key), self._config
        if job not in self._ranks or not (config.stacks or config.nccl_port):
            return
        if job not in self._inspections:
            self._inspections[job] = Polled(
                "inspection",
                lambda: inspect(self._ranks.get(job, []), config.stacks, config.nccl_port),
                DEADLINE_SECONDS,
            )
        if clock() - self._inspections[job].began_at >= INSPECT_EVERY_SECONDS:
            self._inspections[job].begin()

    def follow(self, scan: scan_pb2.JobScan, table: ProcessTable | None, now: float) -> None:
        """Points the sources at what a scan found, and adds what inspections found to that scan."""
        if table is None:
            return
        reports = {join_id(report.name, report.run_key): report for report in scan.jobs}
        self._ranks = {
            job: [p.pid for part in report.parts for p in part.processes if p.is_rank]
            for job, report in reports.items()
            if report.parts
        }
        self._inspections = {job: polled for job, polled in self._inspections.items() if job in self._ranks}
        for job in self._searches.keys() - self._ranks.keys():
            if not (job in self._memory and self._memory[job].lingers(now)):
                del self._searches[job], self._progress[job]
        for job, report in reports.items():
            if job not in self._rules:
                report.stall_after_seconds = self._config.stall_after
            if job in self._ranks and job not in self._progress:
                self._begin_search(job)
            if job in self._searches:
                self._searches[job].trail = self._trail(job, table)
            if job in self._inspections:
                _attach(self._inspections[job].last_good, report, now)

    def _begin_search(self, job: str) -> None:
        rule = self._rules.get(job, Rule(job))
        search = self._searches[job] = Search(self._proc)
        source = ProgressSource(search.find, self._memory[job], clock, rule.metric, rule.pattern)

        def read() -> scan_pb2.Progress | None:
            search.enter()
            return source.read()

        self._progress[job] = Polled(
            f"progress:{split_id(job)[0]}", read, DEADLINE_SECONDS, changes_user=True
        )

    def _trail(self, job: str, table: ProcessTable) -> Trail:
        memory = self._memory.get(job, JobMemory())
        pids = [
            pid
            for pid in dict.fromkeys([*self._ranks.get(job, []), *memory.members])
            if pid in table.processes
        ]
        others = (
            search.claimed
            for other, search in self._searches.items()
            if other != job and other in self._ranks
        )
        return Trail(
            tuple(pids),
            tuple(argument for pid in pids[:1] + pids[-1:] for argument in table.processes[pid].arguments),
            memory.started_at or 0,
            frozenset().union(*others),
        )


def _read_as(user: str | None, source: ProgressSource) -> scan_pb2.Progress | None:
    if user:
        as_user.become_named(user)
    return source.read()


def _attach(inspection: Inspection | None, report: scan_pb2.JobReport, now: float) -> None:
    # One from before the last step says nothing about this pause.
    if inspection is None or now - inspection.at > min(
        INSPECTION_LASTS_SECONDS, report.progress.age_seconds + 2
    ):
        return
    if inspection.nccl_report:
        report.nccl_report = inspection.nccl_report
    if inspection.failure:
        report.inspection_failure = inspection.failure
    for process in (process for part in report.parts for process in part.processes):
        process.stack.extend(inspection.stacks.get(process.pid, []))
