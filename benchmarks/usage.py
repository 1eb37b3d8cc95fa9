"""What the daemon and its children use."""

import time

import psutil


def _family(daemon):
    process = psutil.Process(daemon.process.pid)
    return [process, *process.children(recursive=True)]


def cpu_clock(pid):
    """Unlike /proc, it is not counted in 10 ms steps."""
    return time.clock_gettime((~pid << 3) | 2)


def cpu_seconds(daemon):
    return sum(cpu_clock(process.pid) for process in _family(daemon))


def private_megabytes(daemon):
    """Resident memory that no file backs and no client shares."""
    infos = (process.memory_info() for process in _family(daemon))
    return sum(info.rss - info.shared for info in infos) / 1e6
