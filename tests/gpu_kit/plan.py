"""The checks in their order, and how they share the time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .checks import (
    calibration,
    counters,
    findings,
    gpu_time,
    host,
    kernels,
    nccl,
    overhead,
    results,
)

DEADLINE_S = 460  # leaves time to stop the last check and save the evidence within 8 minutes
_MAX_STRETCH = 2.5  # times its reserve, so that a hang does not use up all the spare time


class Entry(NamedTuple):
    run: Callable
    reserved_s: float


# The first bears the cost of a cold disk. The likeliest to hang or to be slow come last.
CHECKS = {
    "host": Entry(host.run, 50),
    "gpu_time": Entry(gpu_time.run, 25),
    "counters": Entry(counters.run, 30),
    "healthy": Entry(findings.healthy, 30),
    "starved": Entry(findings.starved, 30),
    "kernels": Entry(kernels.run, 25),
    "calibration": Entry(calibration.run, 20),
    "eager": Entry(partial(results.run, mode="eager"), 20),
    "graphs": Entry(partial(results.run, mode="graphs"), 20),
    "overhead": Entry(overhead.run, 70),
    "nccl_one_rank": Entry(partial(nccl.run, ranks=1), 30),
    "compiled": Entry(partial(results.run, mode="compiled"), 60),
    "nccl_two_ranks": Entry(partial(nccl.run, ranks=2), 50),
}


def time_limit(name, later_names, elapsed_s):
    """A check may use time that earlier ones left over, but none reserved for later ones."""
    available = DEADLINE_S - elapsed_s - sum(CHECKS[later].reserved_s for later in later_names)
    return max(min(available, _MAX_STRETCH * CHECKS[name].reserved_s), 0)
