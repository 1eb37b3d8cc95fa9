"""The source of the counters of the host, and of each client's process (see process/).

To add a counter of the host, give it a Label here, and set it in `_HostMeter.measure`.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import psutil

from profd import evidence
from profd.config import Config
from profd.events import Label, host_process
from profd.sources import procfs
from profd.sources.data_source import Audience, DataSource, TracedProgram
from profd.sources.gauges import Gauges
from profd.sources.process.limits import LimitsCache
from profd.sources.process.meter import ProcessMeter
from profd.sources.process.private_memory import PrivateMemoryReader

_HOST_CPU = Label("cpu", "host", unit="%")
_HOST_MEMORY = Label("memory_used", "host", unit="bytes")
_HOST_MEMORY_TOTAL = Label("memory_total", "host", unit="bytes")
_PRESSURE_FILES = {
    Label(evidence.CPU_PRESSURE, "host", unit="%"): "/proc/pressure/cpu",
    Label(evidence.IO_PRESSURE, "host", unit="%"): "/proc/pressure/io",
    Label(evidence.MEMORY_PRESSURE, "host", unit="%"): "/proc/pressure/memory",
}

_PERIOD = 0.95  # seconds; just under the idle recorder's period, so that every idle round measures
_FLUSH_PERIOD = 0.2  # seconds; the age at which a reading is renewed before files are finished
_PERIOD_PER_PROGRAM = 0.01  # seconds; with many clients, bounds the cost of measuring
_MIN_CPU_SECONDS = 0.1  # between two readings of the host's CPU, which counts in steps of 10 ms


class HostCounters(DataSource):
    """Used only on the recorder thread."""

    def __init__(self, host: str, config: Config) -> None:
        self._config = config
        self._host = _HostMeter(host)
        self._programs: Sequence[TracedProgram] = ()
        self._meters: WeakKeyDictionary[TracedProgram, ProcessMeter] = WeakKeyDictionary()
        self._limits = LimitsCache()
        self._private_memory = PrivateMemoryReader()
        self._measured_at = -math.inf

    def configure(self, config: Config) -> None:
        self._config = config

    def follow(self, programs: Sequence[TracedProgram]) -> None:
        self._programs = programs

    def measure(self, is_flushing: bool) -> None:
        period = _FLUSH_PERIOD if is_flushing else _PERIOD
        period = max(period, len(self._programs) * _PERIOD_PER_PROGRAM)
        is_due = time.monotonic() - self._measured_at >= period
        if is_due:
            self._measured_at = time.monotonic()
            self._host.measure()
            self._limits.start_round()
            self._private_memory.start_round()
        for program in self._programs:
            if not program.is_measured:
                continue
            meter = self._meters.get(program)
            if meter is None:
                meter = self._meters[program] = ProcessMeter(
                    program.pid, program.gauges, self._limits, self._private_memory
                )
            if is_due or meter.is_new:
                meter.measure(
                    program, with_memory=program.is_enabled("profile_memory", self._config)
                )

    def gauges(self, audience: Audience) -> Sequence[Gauges]:
        return [self._host.gauges] if audience is Audience.BACKGROUND else ()


class _HostMeter:
    """CPU is a share of all cores. Shares are stamped at the start of the time that they cover."""

    def __init__(self, host: str) -> None:
        self.gauges = Gauges(host_process(host))
        self._previous = time.monotonic_ns(), *self._cpu_seconds()
        self._stalled = self._stalled_microseconds()

    @staticmethod
    def _cpu_seconds() -> tuple[float, float]:
        """Returns the busy and the total seconds of all cores since boot."""
        cpu = psutil.cpu_times()
        busy = cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq
        return busy, busy + cpu.idle + cpu.iowait + cpu.steal

    @staticmethod
    def _stalled_microseconds() -> dict[Label, int]:
        """Returns for how long some task has lacked each resource, if the kernel counts that."""
        totals = {}
        for label, path in _PRESSURE_FILES.items():
            # The first line reads "some avg10=0.00 avg60=0.00 avg300=0.00 total=N".
            if total := procfs.read(path).partition(b"\n")[0].partition(b"total=")[2]:
                totals[label] = int(total)
        return totals

    def _measure_pressure(self, then: int, now: int) -> None:
        before, self._stalled = self._stalled, self._stalled_microseconds()
        for label in before.keys() & self._stalled.keys():
            share = 1000 * (self._stalled[label] - before[label]) / (now - then)
            self.gauges.set(label, round(100 * min(max(share, 0), 1)), then)

    def measure(self) -> None:
        with contextlib.suppress(OSError):
            now = time.monotonic_ns()
            busy, total = self._cpu_seconds()
            then, busy_before, total_before = self._previous
            if total - total_before >= _MIN_CPU_SECONDS:
                share = (busy - busy_before) / (total - total_before)
                self.gauges.set(_HOST_CPU, round(100 * min(max(share, 0), 1)), then)
                self._measure_pressure(then, now)
                self._previous = now, busy, total
            memory = psutil.virtual_memory()
            self.gauges.set(_HOST_MEMORY, memory.total - memory.available, now)
            self.gauges.set(_HOST_MEMORY_TOTAL, memory.total, now)
