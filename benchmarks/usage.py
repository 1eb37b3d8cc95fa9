"""What the daemon and its children use, and what a command does."""

import os
import subprocess
import time
from typing import NamedTuple

import psutil


def _family(daemon):
    process = psutil.Process(daemon.process.pid)
    return [process, *process.children(recursive=True)]


def cpu_clock(pid):
    """A process's CPU seconds. Unlike those in /proc, they are not counted in 10 ms steps."""
    # This is the clock id that clock_getcpuclockid() returns, which Python lacks.
    return time.clock_gettime((~pid << 3) | 2)


def cpu_seconds(daemon):
    """Its children count too, even those that have ended."""
    ended = sum(psutil.Process(daemon.process.pid).cpu_times()[2:4])
    return ended + sum(cpu_clock(process.pid) for process in _family(daemon))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # resident, at the peak
    output: str


def cost_of(host, *command):
    with (host.root / "output").open("w+") as output:
        began = time.monotonic()
        process = host.spawn(*command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
        assert status == 0
        output.seek(0)
        cpu = usage.ru_utime + usage.ru_stime
        return Cost(seconds, cpu, usage.ru_maxrss * 1024 / 1e6, output.read())


def own_private_megabytes(process):
    """Resident memory that no file backs and no client shares."""
    info = process.memory_info()
    return (info.rss - info.shared) / 1e6


def private_megabytes(daemon):
    """The same, with its children's."""
    return sum(map(own_private_megabytes, _family(daemon)))
