"""Measures one client's process.

To add a counter, give it a Label here, and set it in `_measure_activity`, or add a rate's total to
what that returns.
"""

import contextlib
import os
import time

from profd import evidence
from profd.events import Label
from profd.sources import procfs
from profd.sources.data_source import TracedProgram
from profd.sources.gauges import Gauges
from profd.sources.process.limits import Limits, LimitsCache
from profd.sources.process.private_memory import PrivateMemory, PrivateMemoryReader
from profd.sources.process.run_queue import RunQueueDelay

_CPU = Label(evidence.CPU, "process", unit="%")
_RUN_QUEUE_DELAY = Label(evidence.RUN_QUEUE_DELAY, "process", unit="%")
_CPU_THROTTLED = Label(evidence.CPU_THROTTLED, "process", unit="%")
_CPU_LIMIT = Label(evidence.CPU_LIMIT, "process", unit="cores")
_CPUS_ALLOWED = Label(evidence.CPUS_ALLOWED, "process", unit="cores")
_THREADS = Label(evidence.THREADS, "process", unit="threads")
_MAJOR_FAULTS = Label(evidence.MAJOR_FAULTS, "process", unit="faults/s")
_DISK_READ = Label(evidence.DISK_READ, "process", unit="bytes/s")
_DISK_WRITE = Label(evidence.DISK_WRITE, "process", unit="bytes/s")
_RSS = Label(evidence.RSS, "memory", unit="bytes")
_MEMORY_LIMIT = Label(evidence.MEMORY_LIMIT, "process", unit="bytes")

_LIMIT_REMOVED = "there is no longer a limit"
_IDLE_PERIOD_NS = 10 * 10**9  # between full readings of a process that uses no CPU
_MIN_INTERVAL_NS = 10**8  # a rate over less would be mostly the error of the kernel's timer ticks
_PERCENT_OF_SECOND = 100 / 1e9  # in one ns
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the state.
_MAJOR_FAULTS_FIELD = 9
_THREADS_FIELD = 17


class ProcessMeter:
    """Rates are stamped at the start of the interval that they cover, and rounded to whole units.

    It does not keep its program, since it is stored under a weak reference to that.
    """

    def __init__(
        self, pid: int, gauges: Gauges, limits: LimitsCache, reader: PrivateMemoryReader
    ) -> None:
        self.is_new = True
        self._pid = pid
        self._gauges = gauges
        self._limits_cache = limits
        self._limits: Limits | None = None
        self._run_queue = RunQueueDelay(pid)
        self._private_memory = PrivateMemory(gauges, reader)
        self._cpu_time: int | None = None
        self._measured_memory = False
        self._had_quota = self._had_memory_limit = False
        self._read_fully_at = 0
        self._totals: dict[Label, float] = {}  # of the rates, by `_totals_at`
        self._totals_at = 0

    def measure(self, program: TracedProgram, with_memory: bool) -> None:
        is_first, self.is_new = self.is_new, False
        now = time.monotonic_ns()
        if now - self._totals_at < _MIN_INTERVAL_NS:
            return
        if (cpu_time := procfs.cpu_time(self._pid)) is None:  # it has ended
            return
        has_run, self._cpu_time = cpu_time != self._cpu_time, cpu_time
        totals = self._totals
        is_overdue = now - self._read_fully_at > _IDLE_PERIOD_NS
        if has_run or is_overdue or with_memory != self._measured_memory:
            self._read_fully_at, self._measured_memory = now, with_memory
            totals = {_CPU: cpu_time * _PERCENT_OF_SECOND, **self._measure_activity(program, now)}
            self._limits = self._limits_cache.limits_of(self._pid) or self._limits
            if with_memory:
                self._measure_rss(now)
        self._set_rates(totals, now)
        self._set_limits(now)
        if not with_memory:
            self._gauges.forget(_RSS)
            self._private_memory.forget()
        elif not is_first:  # most processes that have just begun will soon have ended
            self._private_memory.measure(program, has_run)

    def _measure_activity(self, program: TracedProgram, now: int) -> dict[Label, float]:
        """Reads what changes only when the process runs. Returns the totals of the rates."""
        totals: dict[Label, float] = {}
        fields = procfs.read(f"/proc/{self._pid}/stat").rpartition(b") ")[2].split()
        if len(fields) > _THREADS_FIELD:
            self._gauges.set(_THREADS, int(fields[_THREADS_FIELD]), now)
            totals[_MAJOR_FAULTS] = int(fields[_MAJOR_FAULTS_FIELD])
        if (delay := self._run_queue.total()) is not None:
            totals[_RUN_QUEUE_DELAY] = delay * _PERCENT_OF_SECOND
        # Its owner may not see this once it has changed user, even if the daemon can.
        if (io := procfs.read(f"/proc/{self._pid}/io")) and program.is_still_readable():
            for label, name in (_DISK_READ, b"read_bytes:"), (_DISK_WRITE, b"write_bytes:"):
                if (total := procfs.number_after(io, name)) is not None:
                    totals[label] = total
        return totals

    def _measure_rss(self, now: int) -> None:
        words = procfs.read(f"/proc/{self._pid}/statm").split()
        if words and (pages := int(words[1])):  # a zombie has none
            self._gauges.set(_RSS, pages * _PAGE_BYTES, now)

    def _set_rates(self, totals: dict[Label, float], now: int) -> None:
        seconds = (now - self._totals_at) / 1e9
        for label, before in self._totals.items():
            if label in totals:
                rate = max(totals[label] - before, 0) / seconds
                self._gauges.set(label, round(rate), self._totals_at)
            else:
                self._gauges.forget(label)
        self._totals, self._totals_at = totals, now

    def _set_limits(self, now: int) -> None:
        with contextlib.suppress(OSError):
            self._gauges.set(_CPUS_ALLOWED, len(os.sched_getaffinity(self._pid)), now)
        if not (limits := self._limits):
            return
        if (throttling := limits.throttling) and throttling.percent is not None:
            self._gauges.set(_CPU_THROTTLED, throttling.percent, throttling.since)
        if limits.cores is not None:
            self._gauges.set(_CPU_LIMIT, limits.cores, now)
        elif self._had_quota:
            self._gauges.gap([_CPU_LIMIT, _CPU_THROTTLED], now, _LIMIT_REMOVED)
        if limits.memory is not None:
            self._gauges.set(_MEMORY_LIMIT, limits.memory, now)
        elif self._had_memory_limit:
            self._gauges.gap([_MEMORY_LIMIT], now, _LIMIT_REMOVED)
        self._had_quota = limits.cores is not None
        self._had_memory_limit = limits.memory is not None
