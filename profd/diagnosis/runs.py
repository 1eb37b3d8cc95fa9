"""Compares the steps of two runs, for `profctl diff`, by the same stages as a slowdown."""

from typing import NamedTuple

import numpy as np

from profd.diagnosis.compare import MIN_SHARE, Comparison, Kind
from profd.diagnosis.follow import cause_of
from profd.diagnosis.job import Job, jobs_in
from profd.diagnosis.period import Period
from profd.diagnosis.wording import took
from profd.summaries.engine import QueryEngine
from profd.summaries.reading.summary import Summary
from profd.summaries.tables import NOT_TRAINING, length
from profd.summaries.timing import Timing

_MAX_REASONS = 6


class Run(NamedTuple):
    """The steps of one side's largest job, in the rank that waited least for the others."""

    job: Job
    pid: int
    timing: Timing

    @classmethod
    def of(cls, engine: QueryEngine, summary: Summary) -> "Run | None":
        stepping = [
            (
                job,
                {
                    pid: loop
                    for pid, each in job.processes
                    if (loop := each.steps) and loop.timing.count
                },
            )
            for job in jobs_in(engine, summary)
        ]
        job, loops = max(
            stepping, key=lambda each: max((x.span for x in each[1].values()), default=0)
        )
        if not loops:
            return None
        pid = min(
            loops, key=lambda each: loops[each].blocks["communication"].sum() / loops[each].count
        )
        return cls(job, pid, loops[pid].timing)

    def period(self) -> Period:
        loop = self.job.loops[self.pid]
        return Period.of_blocks(self.job, self.pid, loop, np.arange(length(loop.blocks)))

    def versions(self) -> dict[str, str]:
        processes, gpus = self.job.catalog.processes, self.job.summary.processes[self.pid].gpus
        return dict(pair for pid in (self.pid, *gpus) for pair in processes[pid].versions)


def changed_versions(a: Run, b: Run) -> list[str]:
    before, after = a.versions(), b.versions()
    names = [name for name in before if after.get(name, before[name]) != before[name]]
    return [f"{name} went from {before[name]} to {after[name]}" for name in names]


def reasons(slower: Run, faster: Run) -> list[str]:
    """Returns sentences about a step of the slower run. The cause comes first, with its line."""
    bad, good = slower.period(), faster.period()
    gains = {phase: bad.figures[phase] - good.figures[phase] for phase in NOT_TRAINING}
    excess = bad.time - good.time
    threshold = max(MIN_SHARE * (excess + sum(gains.values())), 1)
    found = [
        f"Its phase `{phase}` took {took(bad.figures[phase])}, against {took(good.figures[phase])}."
        for phase, gain in gains.items()
        if gain >= threshold
    ]
    if excess < threshold:
        return found
    comparison = Comparison(bad, good, excess)
    cause = cause_of(comparison)
    found += cause.text, f"Where: {cause.where}"
    others = (each for each in comparison.differences if each.kind not in (Kind.LINE, Kind.RANGE))
    return (
        found + [f"{each.text}." for each in others if each.text not in cause.text][:_MAX_REASONS]
    )
