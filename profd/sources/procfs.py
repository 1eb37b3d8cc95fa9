"""Cheap reads of the kernel's figures about a process, which may end at any moment."""

import os
import time
from typing import NamedTuple

_MAX_FILE_BYTES = 16384  # enough for any file that is read here
_CPUCLOCK_SCHED = 2  # the kernel's number for a clock of precise CPU time


class SchedStat(NamedTuple):
    """A thread's totals since it began. They change whenever it gets a core."""

    running: int  # ns; up to one timer tick behind
    runnable: int  # ns on a run queue; a stay there is added only when it ends
    turns: int  # on a core


def read(path: str) -> bytes:
    """Reads a small file in a third of the time that open() takes. It is empty if that fails."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, _MAX_FILE_BYTES)
        finally:
            os.close(file)
    except OSError:
        return b""


def number_after(text: bytes, name: bytes) -> int | None:
    """Returns the number that follows `name` at the start of a line, if there is one."""
    words = (b"\n" + text).partition(b"\n" + name)[2].split(None, 1)
    return int(words[0]) if words and words[0].isdigit() else None


def thread_ids(pid: int) -> set[int]:
    try:
        return set(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return set()


def schedstat(pid: int, tid: int) -> SchedStat | None:
    """Returns None if the thread has gone or has never run, or if the kernel keeps no totals."""
    words = read(f"/proc/{pid}/task/{tid}/schedstat").split()
    if len(words) != 3 or words[2] == b"0":
        return None
    return SchedStat(int(words[0]), int(words[1]), int(words[2]))


def cpu_time(pid: int) -> int | None:
    """Returns the CPU time of a whole process in ns, or None if it has gone."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)  # as clock_getcpuclockid() does
    except OSError:
        return None
