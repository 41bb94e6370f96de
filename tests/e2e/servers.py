"""Real servers from Debian's packages, on loopback, for as long as a test lasts."""

import contextlib
import glob
import os
import signal
import subprocess
import tempfile
import urllib.request

import psutil

from tests.cluster import eventually, free_port
from tests.doubles.clock import ClockDouble

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url):
    with contextlib.suppress(OSError), OPENER.open(url, timeout=20) as answer:
        return answer.read().decode()
    return None


@contextlib.contextmanager
def running(*command, ready):
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: get(ready) is not None)
        yield process
    finally:
        process.kill()
        process.wait()


class Postgres:
    def __init__(self):
        self.programs = max(glob.glob("/usr/lib/postgresql/*/bin"))
        self.folder, self.port = tempfile.TemporaryDirectory(), free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        os.chmod(self.folder.name, 0o777)
        self.clock = ClockDouble(self.folder.name, "database")
        self.options = {
            "env": os.environ | self.clock.environment,
            "user": "nobody",
            "cwd": "/",
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        subprocess.run(
            [f"{self.programs}/initdb", "-NU", "postgres", f"{self.folder.name}/db"],
            check=True,
            **self.options,
        )

    def start(self):
        settings = (
            "-D",
            f"{self.folder.name}/db",
            "-k",
            self.folder.name,
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
        )
        self.process = subprocess.Popen([f"{self.programs}/postgres", *settings], **self.options)
        ready = [f"{self.programs}/pg_isready", "-qh", "127.0.0.1", "-p", str(self.port)]
        eventually(lambda: subprocess.run(ready).returncode == 0)
        return self

    def kill(self):
        self.process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self.process.pid).children()
        for process in (*children, self.process):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        psutil.wait_procs(children, 5)

    __enter__ = start

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.kill()
        self.folder.cleanup()
