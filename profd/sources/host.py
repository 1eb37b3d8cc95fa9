"""CPU and memory, of the host and of each client."""

import contextlib
import time

import psutil

from profd.events import HOST_PID, Label, Process
from profd.sources.gauges import Gauges

_HOST_CPU = Label("cpu", "host", unit="%")
_HOST_MEMORY = Label("memory_used", "host", unit="bytes")
_HOST_MEMORY_TOTAL = Label("memory_total", "host", unit="bytes")
_CPU = Label("cpu", "process", unit="%")
_RSS = Label("rss", "memory", unit="bytes")


class HostMeter:
    """CPU is a share of all cores. It is stamped at the start of the interval that it covers."""

    def __init__(self, host: str) -> None:
        self.gauges = Gauges(Process(HOST_PID, f"Host {host}", host))
        self._previous = time.monotonic_ns(), *self._cpu_seconds()

    @staticmethod
    def _cpu_seconds() -> tuple[float, float]:
        cpu = psutil.cpu_times()
        busy = cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq
        return busy, busy + cpu.idle + cpu.iowait + cpu.steal

    def measure(self) -> None:
        with contextlib.suppress(OSError):
            now, (busy, total) = time.monotonic_ns(), self._cpu_seconds()
            then, busy_before, total_before = self._previous
            if total - total_before >= 0.1:  # the kernel counts in steps of 10 ms
                share = (busy - busy_before) / (total - total_before)
                self.gauges.set(_HOST_CPU, round(100 * min(max(share, 0), 1)), then)
                self._previous = now, busy, total
            memory = psutil.virtual_memory()
            self.gauges.set(_HOST_MEMORY, memory.total - memory.available, now)
            self.gauges.set(_HOST_MEMORY_TOTAL, memory.total, now)


class ProcessMeter:
    """CPU is a share of one core."""

    def __init__(self, gauges: Gauges) -> None:
        self._gauges = gauges
        self._process: psutil.Process | None = None
        self._previous: tuple[int, float] | None = None

    @property
    def is_new(self) -> bool:
        return self._process is None

    def measure(self, with_memory: bool) -> None:
        with contextlib.suppress(psutil.Error, OSError):  # it has ended, or is hidden from us
            self._process = self._process or psutil.Process(self._gauges.process.pid)
            now, cpu = time.monotonic_ns(), self._process.cpu_times()
            seconds = cpu.user + cpu.system
            if self._previous:
                then, before = self._previous
                self._gauges.set(_CPU, round(100e9 * (seconds - before) / (now - then)), then)
            self._previous = now, seconds
            if not with_memory:
                self._gauges.forget(_RSS)
            elif rss := self._process.memory_info().rss:  # a zombie has none
                self._gauges.set(_RSS, rss, now)
