"""What the daemon and its children use."""

import time

import psutil


def _family(daemon):
    process = psutil.Process(daemon.process.pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(daemon):
    """From each process's CPU clock, which unlike /proc is not counted in 10 ms steps."""
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in _family(daemon))


def private_megabytes(daemon):
    """Resident memory that no file backs and no client shares."""
    infos = (process.memory_info() for process in _family(daemon))
    return sum(info.rss - info.shared for info in infos) / 1e6
