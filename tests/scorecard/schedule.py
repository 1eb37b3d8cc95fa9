"""Runs jobs side by side, but never so many that one would starve another of a core."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tests.scorecard.job import ALONE, Job

_POLL_S = 0.1


def run_all(jobs: list[Job], run: Callable[[Job], None], cancel: Callable[[], None]) -> None:
    """Calls `run` for each job in a thread. After an error or Ctrl-C, `cancel` must end them."""
    capacity = len(os.sched_getaffinity(0))
    waiting = sorted(jobs, key=_order)
    running: dict[Future, tuple[Job, float]] = {}
    with ThreadPoolExecutor(len(jobs)) as threads:
        try:
            while waiting or running:
                for future in [each for each in running if each.done()]:
                    del running[future]
                    future.result()
                now = time.monotonic()
                load = sum(_cores(job, now - start) for job, start in running.values())
                fitting = (job for job in waiting if not running or load + _cores(job) <= capacity)
                if job := next(fitting, None):
                    waiting.remove(job)
                    running[threads.submit(run, job)] = job, now
                else:
                    time.sleep(_POLL_S)
        finally:
            cancel()


def _cores(job: Job, age_s: float = 0) -> float:
    return max(job.cores, job.ranks) if age_s < job.startup_s else job.cores


def _order(job: Job):
    """Jobs of like weight pack best. The longest hangs go first, and those that run alone last."""
    hang_s = job.stop_after[1] if job.stop_after else 0
    return job.cores == ALONE, -job.ranks, job.cores, -hang_s
