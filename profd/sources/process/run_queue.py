"""Adds up the time that a process's threads spend on a run queue, at a bounded cost.

The kernel has that only for each thread. Threads that ran lately are read at every measurement, and
the others take turns. A thread that is read late loses nothing: its delay is only counted late.
"""

from collections import deque

from profd.sources import procfs
from profd.sources.procfs import SchedStat

# How many threads of each kind one measurement reads. Each takes about 10 microseconds.
_MAX_ACTIVE_READS = 128
_MAX_QUIET_READS = 32
_THREADS_LISTED = 500  # for each measurement, on average; with more, they are listed less often


class RunQueueDelay:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        # A thread that is older than this object has None until its first reading.
        self._totals: dict[int, SchedStat | None] = dict.fromkeys(procfs.thread_ids(pid))
        self._active = deque(self._totals)
        self._quiet: deque[int] = deque()
        self._listing_credit = 0
        self._total: int | None = None

    def total(self) -> int | None:
        """Returns the ns of delay since the first call, or None if the kernel does not count it."""
        self._listing_credit += _THREADS_LISTED
        if self._listing_credit >= len(self._totals):
            self._listing_credit = 0
            self._list_threads()
        due = [self._active.popleft() for _ in range(min(len(self._active), _MAX_ACTIVE_READS))]
        due += [self._quiet.popleft() for _ in range(min(len(self._quiet), _MAX_QUIET_READS))]
        for tid in due:
            before, totals = self._totals[tid], procfs.schedstat(self._pid, tid)
            (self._active if totals and totals != before else self._quiet).append(tid)
            if totals:
                delay = max(totals.runnable - before.runnable, 0) if before else 0
                self._total = (self._total or 0) + delay
                self._totals[tid] = totals
        return self._total

    def _list_threads(self) -> None:
        tids = procfs.thread_ids(self._pid)
        if tids != self._totals.keys():
            new = tids - self._totals.keys()
            self._totals = {tid: self._totals.get(tid, SchedStat(0, 0, 0)) for tid in tids}
            self._active = deque([*(tid for tid in self._active if tid in tids), *new])
            self._quiet = deque(tid for tid in self._quiet if tid in tids)
