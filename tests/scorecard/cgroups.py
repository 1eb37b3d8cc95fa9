"""Gives a job a cgroup of its own, with a CPU quota or a memory limit, under cgroup v1 or v2."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_MOUNTS = Path("/sys/fs/cgroup")
_PERIOD_US = 100_000  # the kernel's default


class Unavailable(Exception):
    """This machine lacks something that the job needs, so the job is skipped."""


def cpu_quota(name: str, cores: float):
    quota = round(cores * _PERIOD_US)
    return _limited(name, "cpu", {"cpu.cfs_quota_us": quota, "cpu.max": f"{quota} {_PERIOD_US}"})


def memory_limit(name: str, size: int):
    limits = {"memory.limit_in_bytes": size, "memory.max": size}
    return _limited(name, "memory", limits, {"memory.swappiness": 0, "memory.swap.max": 0})


@contextlib.contextmanager
def _limited(name: str, controller: str, limits: dict, extras=None) -> Iterator[list[str]]:
    """Makes a cgroup below our own, and yields the words that make a command run in it.

    `limits` has a file of each version, and one of them must exist. `extras` need not exist.
    """
    with contextlib.ExitStack() as cleanup:
        try:
            folder = _own_cgroup(controller) / f"scorecard-{os.getpid()}-{name}"
            folder.mkdir()
            cleanup.callback(folder.rmdir)
            if not any((folder / file).exists() for file in limits):
                raise Unavailable(f"a new cgroup does not get the {controller} controller")
            for file, value in (limits | (extras or {})).items():
                if (folder / file).exists():
                    (folder / file).write_text(str(value))
        except OSError as error:
            raise Unavailable(f"cannot make a {controller} cgroup: {error}") from error
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(folder / "cgroup.procs")]


def _own_cgroup(controller: str) -> Path:
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in lines:
        if controller in controllers.split(","):
            return _MOUNTS / controller / path.lstrip("/")
    for _, controllers, path in lines:
        if not controllers:
            return _MOUNTS / path.lstrip("/")
    raise Unavailable(f"there is no {controller} cgroup")
