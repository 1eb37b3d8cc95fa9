"""Finds a process's cgroups, and reads their memory and CPU figures, under cgroup v1 or v2."""

import contextlib
import os
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple

from profd.sources import procfs

_NO_LIMIT = 1 << 62  # v1 shows about 2**63 bytes where v2 shows "max"


class _Files(NamedTuple):
    limit: str
    peak: str  # v2 has it from Linux 5.19
    events: str  # has the line `oom_kill N`, from Linux 4.13


_V1 = _Files("memory.limit_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control")
_V2 = _Files("memory.max", "memory.peak", "memory.events")


class MemoryUse(NamedTuple):
    """In bytes. Either is None if there is none, or if it is not known."""

    limit: int | None = None
    peak: int | None = None


class MemoryCgroup(NamedTuple):
    """A cgroup of the memory controller. It may be removed at any time."""

    folder: Path
    mount: Path  # the topmost ancestor that can be seen
    files: _Files

    def oom_kills(self) -> int | None:
        """Returns how many of its processes the kernel has killed for memory, if that is known."""
        return read_counter(self.folder / self.files.events, "oom_kill")

    def tightest_limit(self) -> MemoryUse:
        """Returns the lowest limit on it or an ancestor, with the peak of whichever has it.

        Slurm and Kubernetes put the limit some levels above the process's own cgroup.
        """
        limits = [
            (limit, folder)
            for folder in _levels(self.folder, self.mount)
            if (limit := _read_number(folder / self.files.limit)) and limit < _NO_LIMIT
        ]
        if not limits:
            return MemoryUse(None, _read_number(self.folder / self.files.peak))
        limit, folder = min(limits)
        return MemoryUse(limit, _read_number(folder / self.files.peak))


class CpuQuota(NamedTuple):
    cores: float
    folder: Path  # of the cgroup that has it

    def periods(self) -> tuple[int, int] | None:
        """Returns in how many periods the cgroup has run, and in how many it was throttled."""
        text = procfs.read(f"{self.folder}/cpu.stat")
        periods = procfs.number_after(text, b"nr_periods ")
        throttled = procfs.number_after(text, b"nr_throttled ")
        return None if periods is None or throttled is None else (periods, throttled)


class CpuCgroup(NamedTuple):
    """A cgroup of the CPU controller. It may be removed at any time."""

    folder: Path
    mount: Path  # the topmost ancestor that can be seen
    is_v1: bool

    def tightest_quota(self) -> CpuQuota | None:
        """Returns the lowest quota on it or an ancestor. Of equals, that is the outermost."""
        quotas = []
        for folder in _levels(self.folder, self.mount):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if self.is_v1 else ("cpu.max",)
            words = b" ".join(procfs.read(f"{folder}/{name}") for name in names).split()
            if len(words) == 2 and words[0].isdigit():  # no quota is -1, or "max"
                quotas.append(CpuQuota(int(words[0]) / int(words[1]), folder))
        return min(quotas, default=None)


def memory_cgroup_of(pid: int, proc: Path = Path("/proc")) -> MemoryCgroup | None:
    """Returns None if the process has gone, or if its cgroup is not mounted where we can see it."""
    if not (found := _find("memory", pid, proc)):
        return None
    folder, mount, is_v1 = found
    return MemoryCgroup(folder, mount, _V1 if is_v1 else _V2)


def cpu_cgroup_of(pid: int, proc: Path = Path("/proc")) -> CpuCgroup | None:
    """Returns None in the same cases as memory_cgroup_of()."""
    found = _find("cpu", pid, proc)
    return CpuCgroup(*found) if found else None


def _find(controller: str, pid: int, proc: Path) -> tuple[Path, Path, bool] | None:
    """Returns the folder of a process's cgroup, the mount that it is in, and whether that is v1."""
    v1_path = v2_path = None
    for line in os.fsdecode(procfs.read(f"{proc}/{pid}/cgroup")).split("\n"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            v1_path = PurePath(name)
        elif name and not controllers:
            v2_path = PurePath(name)
    if not (path := v1_path or v2_path) or ".." in path.parts:
        return None
    for root, mount in _mounts(proc, controller if v1_path else None):
        if path.is_relative_to(root):
            return mount / path.relative_to(root), mount, v1_path is not None
    return None


@cache
def _mounts(proc: Path, v1_controller: str | None) -> list[tuple[PurePath, Path]]:
    """Returns each mount of that hierarchy, or of v2's: the cgroup at its top, and where it is."""
    mounts = []
    with contextlib.suppress(OSError):
        for line in (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines():
            fields = line.split(" ")
            kind, _, options = fields[fields.index("-") + 1 :]
            is_v1 = kind == "cgroup" and v1_controller in options.split(",")
            if is_v1 if v1_controller else kind == "cgroup2":
                mounts.append((PurePath(fields[3]), Path(fields[4])))
    return mounts


def _levels(folder: Path, mount: Path) -> list[Path]:
    """Returns a cgroup and the ancestors of it that can be seen."""
    levels = [folder, *folder.parents]
    return levels[: levels.index(mount) + 1]


def read_counter(path: Path, name: str) -> int | None:
    """Reads the line `NAME N` of a file of the kernel's, if there is one."""
    with contextlib.suppress(OSError):
        return procfs.number_after(path.read_bytes(), f"{name} ".encode())
    return None


def _read_number(path: Path) -> int | None:
    return procfs.number_after(procfs.read(str(path)), b"")
