"""The rank that keeps the others waiting all along."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profd.diagnosis.checks.steps import own_spikes
from profd.diagnosis.checks.waiting import other_work_of
from profd.diagnosis.compare import Comparison
from profd.diagnosis.detect import excess_of
from profd.diagnosis.follow import cause_of
from profd.diagnosis.job import MAX_DETAIL, Finding, Job
from profd.diagnosis.period import Period
from profd.diagnosis.wording import SECOND, seconds, took
from profd.summaries.tables import Window

_MIN_COST = SECOND // 2
_MIN_SHARE = 0.05  # of the time, on a GPU
# Ranks that compute on a CPU differ more by themselves, since their cores do.
_MIN_SHARE_ON_CPU = 0.25
_MIN_TIMES = 5
_MAX_JUDGED = 16
_MAX_NAMED = 3
_REMEDY = (
    "If that work is this rank's alone, share it out or move it off the step's path. If "
    "all ranks do it, suspect this one's GPU, host or share of the data."
)


def _working_time(job: Job, pid: int) -> Window:
    loop = job.loops.get(pid)
    return (loop.first.start, loop.end) if loop else job.lifetime(pid)


def _peers_of(job: Job, pid: int) -> list[int]:
    """Returns the other ranks, with those that waited least first."""
    peers = [
        p for p, each in job.processes if p != pid and each.entered and job.ran_together(p, pid)
    ]
    return sorted(peers, key=lambda each: job.summary.processes[each].for_others.steady)


def _cost_of(job: Job, pid: int) -> int:
    """Returns the time that this rank cost each of the others, or 0 if that does not matter.

    A rank that is late only because it waited for another has waited as long as the rest, so it
    costs nothing.
    """
    processes, late = job.summary.processes, job.summary.lateness[pid]
    if late.count < _MIN_TIMES or not (peers := _peers_of(job, pid)):
        return 0
    began, ended = _working_time(job, pid)
    usual = statistics.median_high(processes[each].for_others.steady for each in peers)
    cost = usual - processes[pid].for_others.steady
    # Its checkpoints and its few slow steps have checks of their own.
    apart: float = max(other_work_of(job, pid) - other_work_of(job, peers[len(peers) // 2]), 0)
    if pid in job.loops and len(spikes := own_spikes(job, pid)) < _MIN_TIMES:
        apart += sum(max(excess_of(each) - each.figures["communication"], 0) for each in spikes)
    matters = min(cost - apart, 2 * late.steady) >= max(_MIN_COST, _MIN_SHARE * (ended - began))
    return cost if matters else 0


def _periods(job: Job, pid: int, peer: int) -> tuple[Period, Period]:
    """The same steps of both, up to the last time at which it was late."""
    latest, (began, ended) = job.summary.lateness[pid].latest, _working_time(job, pid)
    loops = [loop for each in (pid, peer) if (loop := job.loops.get(each)) and loop.warm_from]
    if len(loops) < 2:
        window = max(latest - MAX_DETAIL, began), latest
        bad, good = (Period.of_time(job, each, window) for each in (pid, peer))
    else:
        last = loops[0].blocks["number"][loops[0].blocks["start"] <= latest].max(initial=0)
        rows = [np.arange(max(int((loop.blocks["number"] <= last).sum()), 1)) for loop in loops]
        bad, good = (
            Period.of_blocks(job, *each) for each in zip((pid, peer), loops, rows, strict=True)
        )
    if bad.has_trace and good.has_trace:
        return bad, good
    steps = loops[0].count if len(loops) == 2 else (ended - began) / bad.time
    return replace(bad, steps=steps, is_all_time=True), replace(good, steps=steps, is_all_time=True)


def _describe(job: Job, pid: int, cost: int) -> Finding | None:
    process, late = job.summary.processes[pid], job.summary.lateness[pid]
    (began, ended), peers = _working_time(job, pid), _peers_of(job, pid)
    peer, share = peers[len(peers) // 2], min(cost / (ended - began), 1)
    bad, good = _periods(job, pid, peer)
    comparison = Comparison(bad, good, share * bad.time)
    if share < _MIN_SHARE_ON_CPU and comparison.may_be_the_machine:
        return None
    cause = cause_of(comparison)
    figures = {"late_count": late.count, "collectives": process.collectives}
    finding = job.finding(
        cause.check if cause.check in ("cpu_starved", "throttling") else "straggler",
        pid,
        f"{job.who(pid)} was{', on average,' * late.is_in_blocks} last to reach {late.count:,} of "
        f"its {process.collectives:,} collectives. That cost each other rank {took(cost)}, or "
        f"{share:.0%} of its time. {'For each step, beside' if bad.loop else 'Beside'} "
        f"{job.catalog.processes[peer].title}: {cause.text}",
        cause.where,
        cause.remedy or _REMEDY,
        **{**figures, "cost_s": seconds(cost), "share": round(share, 3)} | cause.evidence,
    )
    titles = (job.catalog.processes[each].title for each in (pid, peer))
    return comparison.shown_in(finding, *titles) if bad.loop else finding


def straggler(job: Job) -> Iterator[Finding]:
    """Reports ranks that are often and clearly last. In a healthy job, ranks take turns."""
    late = job.summary.lateness
    suspects = sorted((pid for pid in job.pids if pid in late), key=lambda pid: -late[pid].steady)
    costs = [(pid, cost) for pid in suspects[:_MAX_JUDGED] if (cost := _cost_of(job, pid))]
    yield from filter(None, (_describe(job, *each) for each in costs[:_MAX_NAMED]))
