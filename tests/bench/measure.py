"""CPU and memory of process trees, over several windows."""

import itertools
import statistics
import time

import psutil

WINDOWS = 3


def tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(process):
    """From its CPU clock, since /proc counts in ticks of 10 ms."""
    return time.clock_gettime(~process.pid << 3 | 2)


def cores(*processes, seconds=5):
    """For each process, its share of a core in each window. All are measured over the same windows."""

    def used():
        return time.monotonic(), [sum(map(cpu_seconds, tree(each))) for each in processes]

    marks = [used()]
    for _ in range(WINDOWS):
        time.sleep(seconds)
        marks.append(used())
    return [
        [(b[n] - a[n]) / (until - since) for (since, a), (until, b) in itertools.pairwise(marks)]
        for n in range(len(processes))
    ]


def mebibytes(process):
    """Resident, with a page that the tree's processes share counted for each."""
    return sum(each.memory_info().rss for each in tree(process)) / 2**20


def spread(values, scale=1, digits=2):
    low, middle, high = (scale * pick(values) for pick in (min, statistics.median, max))
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratio(ours, theirs):
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


def p95(values):
    return statistics.quantiles(values, n=20)[-1]
