"""The limits that cgroups put on processes, read once for all the processes that share them."""

import time
from pathlib import Path
from weakref import WeakValueDictionary

from profd.sources import cgroups, procfs

_MAX_AGE = 1.5  # seconds for which limits are trusted, so they are read in every other round


class Throttling:
    """How often one cgroup runs out of its CPU quota."""

    def __init__(self, quota: cgroups.CpuQuota) -> None:
        self._quota = quota
        self._periods = quota.periods()
        self._read_at = time.monotonic_ns()
        self.percent: int | None = None  # of the periods between the last two readings
        self.since = self._read_at  # the time of the first of those

    def measure(self) -> None:
        before, self._periods = self._periods, self._quota.periods()
        self.since, self._read_at = self._read_at, time.monotonic_ns()
        self.percent = None
        if before and self._periods:
            periods, throttled = self._periods[0] - before[0], self._periods[1] - before[1]
            self.percent = round(100 * min(throttled / periods, 1)) if periods > 0 else 0


class Limits:
    """The tightest limits of the processes in one set of cgroups. None means that there is none."""

    def __init__(self) -> None:
        self.read_at: float | None = None
        self.cores: float | None = None
        self.throttling: Throttling | None = None
        self.memory: int | None = None  # bytes


class LimitsCache:
    """Keeps each cgroup's figures for as long as some process's meter holds them."""

    def __init__(self) -> None:
        self._limits: WeakValueDictionary[bytes, Limits] = WeakValueDictionary()
        self._throttling: WeakValueDictionary[Path, Throttling] = WeakValueDictionary()

    def start_round(self) -> None:
        for throttling in self._throttling.values():
            throttling.measure()

    def limits_of(self, pid: int) -> Limits | None:
        """Returns None if the process has gone."""
        if not (membership := procfs.read(f"/proc/{pid}/cgroup")):
            return None
        limits = self._limits.get(membership) or Limits()
        now = time.monotonic()
        if limits.read_at is None or now - limits.read_at > _MAX_AGE:
            cpu, memory = cgroups.cpu_cgroup_of(pid), cgroups.memory_cgroup_of(pid)
            if procfs.read(f"/proc/{pid}/cgroup") != membership:  # those may be other cgroups
                return None
            quota = cpu.tightest_quota() if cpu else None
            limits.read_at = now
            limits.cores = round(quota.cores, 3) if quota else None
            limits.throttling = self._throttling_of(quota) if quota else None
            limits.memory = memory.tightest_limit().limit if memory else None
            self._limits[membership] = limits
        return limits

    def _throttling_of(self, quota: cgroups.CpuQuota) -> Throttling:
        if not (throttling := self._throttling.get(quota.folder)):
            throttling = self._throttling[quota.folder] = Throttling(quota)
        return throttling
