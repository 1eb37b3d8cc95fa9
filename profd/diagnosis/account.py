"""The first stage: splits a job's wall time into phases that add up, and gives its pace."""

import statistics
from collections import Counter
from typing import NamedTuple

from profd.diagnosis.job import Job
from profd.diagnosis.wording import took
from profd.evidence import INPUT_SAMPLES, INPUT_TOKENS
from profd.summaries.tables import NOT_TRAINING
from profd.summaries.timing import Timing
from profd.text import count

ALL_PHASES = (
    *("startup", "data", "forward", "backward", "optimizer", "communication"),
    *("compile", "evaluation", "checkpoint", "gc", "other"),
)
# By its unit: the column with the work that a program declared, and that inferred from shapes.
_WORK = {
    "samples": ("samples", INPUT_SAMPLES),
    "tokens": ("tokens", INPUT_TOKENS),
    "FLOPs": ("flops",),
}
_PREFIXES = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6}


def _attempts(job: Job) -> list[list[int]]:
    """The processes that stand for the job, grouped by those that ran at the same time."""
    pids = [pid for pid, process in job.processes if process.first_step_at]
    pids = pids or [pid for pid in job.loops if job.summary.processes[pid].phases]
    pids = pids or [pid for pid, process in job.processes if process.phases] or job.pids
    attempts: list[list[int]] = []
    end = 0
    for pid in sorted(pids, key=job.lifetime):
        first, last = job.lifetime(pid)
        if not attempts or first >= end:
            attempts.append([])
        attempts[-1].append(pid)
        end = max(end, last)
    return attempts


def account(job: Job) -> Counter[str]:
    """Returns the ns in each of ALL_PHASES. Of ranks that run side by side, it takes the mean."""
    phases: Counter[str] = Counter()
    since, end = job.window
    for attempt in _attempts(job):
        processes = [job.summary.processes[pid] for pid in attempt]
        own = sum((process.phases for process in processes), Counter[str]())
        own["startup"] = sum(max((each.startup_end or 0) - since, 0) for each in processes)
        phases.update({phase: total // len(attempt) for phase, total in own.items()})
        since = max(job.lifetime(pid)[1] for pid in attempt)
    phases["other"] = max(end - job.window[0] - phases.total(), 0)
    return phases


class Rate(NamedTuple):
    unit: str
    per_second: float  # of training, in one process
    is_inferred: bool  # from the shapes of the model's inputs

    @property
    def amount(self) -> str:
        prefix, size = next(((p, s) for p, s in _PREFIXES.items() if self.per_second >= s), ("", 1))
        number = self.per_second / size
        digits = f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
        return f"{digits}{prefix} {self.unit}/s"

    def __str__(self) -> str:
        return self.amount + " (inferred from shapes)" * self.is_inferred


class Pace(NamedTuple):
    steps: int  # of the process that took the most
    timing: Timing  # of all the processes' steps, after their warm-up
    rates: list[Rate]
    processes: int

    def __str__(self) -> str:
        median, high = (took(self.timing.quantile(share)) for share in (0.5, 0.9))
        text = f"{count(self.steps, 'step')} of {median} (median; p90 {high})"
        if self.rates:
            text += f"; {', '.join(map(str, self.rates))}" + " in each rank" * (self.processes > 1)
        return text


def pace(job: Job) -> Pace | None:
    """Returns the job's step time and throughput, or None if it has no step after its warm-up."""
    loops = [loop for _, each in job.processes if (loop := each.steps) and loop.timing.count]
    if not loops:
        return None
    timing, rates = Timing(), []
    for loop in loops:
        timing.add(loop.timing)
    tables = [loop.blocks for loop in loops]
    # From start to stop, since a loop may load its data between its steps.
    times = [t["stop"][-1] - t["start"][0] - sum(t[p].sum() for p in NOT_TRAINING) for t in tables]
    for unit, columns in _WORK.items():
        if column := next((c for c in columns if any(t[c].any() for t in tables)), None):
            each = (t[column].sum() * 1e9 / max(ns, 1) for t, ns in zip(tables, times, strict=True))
            rates.append(Rate(unit, statistics.fmean(each), column != columns[0]))
    return Pace(max(loop.count for loop in loops), timing, rates, len(loops))
