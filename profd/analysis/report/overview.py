"""The top of a job's section in the report, and its row in the index."""

import shlex
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profd.analysis.outcomes import Outcome, Outcomes
from profd.analysis.report.findings import ShownFinding
from profd.diagnosis.account import account, pace
from profd.diagnosis.job import Job
from profd.diagnosis.wording import SECOND, change, iterations, took
from profd.summaries.timing import Timing
from profd.text import count

_MIN_SHARE = 0.005  # of the time, for a phase to be shown
_PARTS = 5  # of a loop, whose medians are compared
_MIN_ITERATIONS = 8  # in each of those
_MIN_DRIFT = 1.1  # a ratio that a reader would notice in the plot


class Figure(NamedTuple):
    title: str
    value: str
    detail: str


class Part(NamedTuple):
    phase: str
    share: float
    ms: float


@dataclass
class Overview:
    anchor: str
    name: str
    selector: str  # the words that choose it in a command
    command: str
    where: str  # its processes and hosts
    start: int
    ms: float
    is_partial: bool  # the selected time leaves out some of the job
    outcome: str
    figures: list[Figure]
    step_ms: float | None
    parts: list[Part]
    findings: list[ShownFinding]
    drift: str | None  # a change of pace that is no finding


def _pace_figures(job: Job) -> tuple[list[Figure], float | None]:
    """Returns the job's pace and throughput, and its median step or request in ms."""
    if found := pace(job):
        median, high = (found.timing.quantile(share) for share in (0.5, 0.9))
        detail = f"median after warm-up; p90 {took(high)}; {count(found.steps, 'step')}"
        figures = [Figure("Step time", took(median), detail)]
        for rate in found.rates:
            remarks = ["mean of each rank" if found.processes > 1 else "mean"]
            if rate.is_inferred:
                remarks.append("inferred from shapes")
            figures.append(Figure("Throughput", rate.amount, ", ".join(remarks)))
        return figures, median / 1e6
    loops = [loop for loop in job.loops.values() if loop.is_of_requests and loop.timing.count]
    if not loops:
        return [], None
    timing, requests = Timing(), sum(loop.count for loop in loops)
    for loop in loops:
        timing.add(loop.timing)
    span = max(loop.end for loop in loops) - min(loop.first.start for loop in loops)
    median = timing.quantile(0.5)
    return [
        Figure("Latency", took(median), f"median; p99 {took(timing.quantile(0.99))}"),
        Figure("Throughput", f"{requests * SECOND / span:,.1f} requests/s", f"{requests:,} timed"),
    ], median / 1e6


def _gpu_figures(job: Job) -> list[Figure]:
    gpus = {gpu for _, process in job.processes for gpu in process.gpus}
    means = [job.mean_of(gpu, "utilization", job.window) for gpu in gpus]
    if not (known := [each for each in means if each is not None]):
        return []
    return [
        Figure("GPU utilization", f"{np.mean(known):.0f}%", f"mean of {count(len(known), 'GPU')}")
    ]


def _drift(job: Job) -> str | None:
    """Describes a change of pace that `advise` ignores, since the plot still shows it."""
    for loop in job.loops.values():
        times = loop.blocks["training"] / loop.blocks["calls"]
        if loop.timing.count >= _PARTS * _MIN_ITERATIONS and len(times) >= _PARTS:
            medians = np.array([np.median(part) for part in np.array_split(times, _PARTS)])
            best_before = np.minimum.accumulate(medians).clip(1)
            worst = int((medians / best_before).argmax())
            before, after = float(best_before[worst]), float(medians[worst])
            if after >= _MIN_DRIFT * before:
                return (
                    f"At worst its {iterations(loop)} took {change(before, after)} than before: "
                    f"{took(after)}, against {took(before)}. That was too small, too brief or too "
                    "like a machine's own drift to be a finding."
                )
    return None


def _outcome(job: Job, findings: list[ShownFinding], goes_on: bool) -> str:
    """`goes_on` says that the job ran past the end of the selected time."""
    if job.is_foreign:
        return "recorded"
    outcome = Outcomes(job.catalog).of_job(job.pids)
    if outcome is Outcome.RUNNING and any(each.check == "hang" for each in findings):
        return "hung"
    return "running then" if outcome is Outcome.RUNNING and goes_on else outcome.value


def overview_of(job: Job, anchor: str, findings: list[ShownFinding]) -> Overview:
    catalog, (start, end) = job.catalog, job.window
    processes = sorted(
        (catalog.processes[pid] for pid in job.pids), key=lambda each: each.started or 0
    )
    first, hosts = processes[0], sorted({each.host for each in processes if each.host})
    where = count(len(processes), "process", "processes")
    if hosts:
        where += f" on {hosts[0] if len(hosts) == 1 else count(len(hosts), 'host')}"
    first_ns = min(catalog.presence[pid].first for pid in job.pids)
    last_ns = max(catalog.presence[pid].last for pid in job.pids)
    figures, step_ms = _pace_figures(job)
    phases = account(job)
    shares = ((name, ns / max(phases.total(), 1), ns / 1e6) for name, ns in phases.most_common())
    parts = [Part(*each) for each in shares if each[1] >= _MIN_SHARE]
    own_pid = catalog.own_pids[first.pid]
    return Overview(
        anchor,
        f"Job {first.job}" if first.job else f"{first.name} (pid {own_pid})",
        f"--job {shlex.quote(first.job)}" if first.job else f"--pid {own_pid}",
        first.command,
        where,
        start,
        (end - start) / 1e6,
        first_ns < start or end < last_ns,
        _outcome(job, findings, goes_on=end < last_ns),
        figures + _gpu_figures(job),
        step_ms,
        parts if any(each.phase != "other" for each in parts) else [],
        findings,
        None if findings else _drift(job),
    )
