"""Steps that became slower and stayed so, and single steps that took far too long."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from profd.diagnosis import detect
from profd.diagnosis.compare import MAJOR_SHARE, Comparison, Kind
from profd.diagnosis.follow import cause_of
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.period import Period
from profd.diagnosis.wording import SECOND, change, iterations, quoted, seconds, took, when
from profd.events import TrackKind
from profd.evidence import LOADER_START
from profd.summaries.building.intervals import overlap
from profd.summaries.names import is_step_like
from profd.summaries.reading.loops import Iteration, Loop
from profd.summaries.tables import NOT_TRAINING

PLANNED_SHARE = 0.25  # of the time, which planned work may take before it is a finding
_MIN_COST = SECOND // 2
_MIN_SPIKES_SHARE = 0.02  # of the loop's time
_ALWAYS_COSTLY = 30 * SECOND
# A slowdown that has ended needs more, since a shared host has many small ones.
_MIN_PASSING_TIME = 5 * SECOND
_MIN_PASSING_LOSS = 1 / 3  # of that time, so its steps took half as long again
_MIN_PASSING_SHARE = 0.1  # of the loop's time, unless it cost _ALWAYS_COSTLY

_FOR_A_SLOWDOWN = (
    "See what that line does now that it did not before, and do less of it, or less often."
)
_FOR_A_TREND = (
    "Look there for something that grows with each step, such as a list that is read whole."
)
_FOR_A_STEP = "Unless that is planned, move it off the step's path."
_FOR_OTHER_WORK = "See what makes that line slow for some inputs, or give it a timeout."


class _Slowed(NamedTuple):
    pid: int
    loop: Loop
    slowdown: detect.Slowdown

    def gain(self, column: str) -> float:
        blocks, slowdown = self.loop.blocks, self.slowdown
        good, bad = (
            blocks[column][rows].sum() / blocks["calls"][rows].sum()
            for rows in (slowdown.good, slowdown.bad)
        )
        return float(bad - good)

    @property
    def own_gain(self) -> float:
        return self.gain("training") - self.gain("communication")


def _matters(loop: Loop, slowdown: detect.Slowdown) -> bool:
    if not slowdown.has_ended:
        return slowdown.cost >= _MIN_COST
    length = loop.blocks["stop"][slowdown.last] - loop.blocks["start"][slowdown.onset]
    threshold = max(_MIN_PASSING_LOSS * length, min(_MIN_PASSING_SHARE * loop.span, _ALWAYS_COSTLY))
    return bool(length >= _MIN_PASSING_TIME and slowdown.cost >= threshold)


def slowdown(job: Job) -> Iterator[Finding]:
    """Reports a lasting slowdown, in the rank whose own work grew the most."""
    by_process = [
        [_Slowed(pid, loop, each) for each in detect.slowdowns(loop) if _matters(loop, each)]
        for pid, loop in job.loops.items()
        if not loop.is_of_tasks
    ]
    if not (by_process := [each for each in by_process if each]):
        return
    by_process.sort(key=lambda each: -each[0].own_gain)
    for slowed in by_process[0]:
        pid, loop, found = slowed
        bad, good = (Period.of_blocks(job, pid, loop, rows) for rows in (found.bad, found.good))
        comparison = Comparison(bad, good, bad.time - good.time)
        # Batches that are sorted by length come and go.
        has_other_inputs = found.has_ended and comparison.find(Kind.INPUTS)
        is_by_design = (
            has_other_inputs or _is_a_capture(job, slowed) or comparison.may_be_the_layers
        )
        if comparison.excess > 0 and not is_by_design and not comparison.may_be_the_machine:
            yield _describe_slowdown(job, slowed, comparison, [each[0] for each in by_process[1:]])
            return


def _is_a_capture(job: Job, slowed: _Slowed) -> bool:
    """Whether it began and ended with a capture of kernels."""
    blocks, found = slowed.loop.blocks, slowed.slowdown
    ends = ((blocks["start"][row], blocks["stop"][row]) for row in (found.onset, found.last))
    return all(_was_capturing(job, *each) for each in ends)


def _describe_slowdown(
    job: Job, slowed: _Slowed, comparison: Comparison, others: list[_Slowed]
) -> Finding:
    (pid, loop, found), cause = slowed, cause_of(comparison)
    before, after, blocks = comparison.good.time, comparison.bad.time, loop.blocks
    step, at = int(blocks["number"][found.onset]), int(blocks["start"][found.onset])
    about = "about " * bool(found.is_gradual or blocks["calls"][found.onset] > 1)
    noun = "step" if is_step_like(loop.name) else "number"
    message = f"From {about}{noun} {step}, at {when(at)}, the {iterations(loop)} of {job.who(pid)} "
    message += "gradually came to take" if found.is_gradual else "took"
    message += f" {change(before, after)}: {took(after)}, against {took(before)} before."
    if found.has_ended:
        message += f" That ended at {when(int(blocks['stop'][found.last]))}."
    message += f" It cost {took(found.cost)}. {cause.text}"
    if _was_capturing(job, at - int(after), int(blocks["stop"][found.onset] + after)):
        message += " It began with a capture of kernels, which can slow launches until a restart."
    check = cause.check or "slowdown"
    waiting = [
        each for each in others if each.gain("communication") >= MAJOR_SHARE * comparison.excess
    ]
    if waiting and check != "communication":
        message += " The other ranks waited for it."
        check = "straggler" if check in ("slowdown", "input_bound") else check
    figures = {
        "step": step,
        "time": seconds(at),
        "until": seconds(blocks["stop"][found.last]) if found.has_ended else None,
        "before_s": seconds(before),
        "after_s": seconds(after),
        "change_percent": round(100 * (after / max(before, 1) - 1), 1),
        "gradual": found.is_gradual,
        "cost_s": seconds(found.cost),
        "share": round(found.cost / loop.span, 3),
        "steps": loop.count,
    }
    if check in ("input_bound", "communication"):
        figures["waited_s"] = figures["cost_s"]
    if check == "straggler":
        process, late = job.summary.processes[pid], job.summary.lateness.get(pid)
        figures |= {"collectives": process.collectives, "late_count": late.count if late else 0}
    remedy = cause.remedy or (_FOR_A_TREND if found.is_gradual else _FOR_A_SLOWDOWN)
    finding = job.finding(check, pid, message, cause.where, remedy, **figures | cause.evidence)
    return comparison.shown_in(finding, "Afterwards", "Before")


def own_spikes(job: Job, pid: int) -> list[Iteration]:
    """Returns a process's slow steps, without those that are slow for a harmless reason.

    One of those is the last step, which holds whatever the program does before it ends.
    """
    process, loop = job.summary.processes[pid], job.loops[pid]
    has_own_track = loop.last.track_kind == TrackKind.OWN  # as profd.step() gives it
    is_over = has_own_track and not any(span.is_step for span in process.unended)
    is_over |= any(span.began == loop.last.start for span in process.failures)
    return [
        step
        for step in detect.spikes(loop)
        if not (is_over and step.start == loop.last.start)
        and not _may_be_its_layers(job, pid, step)
        and not _was_capturing(job, step.start, step.end)
        and not _waited_for_its_gpu(job, pid, step)
    ]


def _may_be_its_layers(job: Job, pid: int, step: Iteration) -> bool:
    """Whether it may be slow only since its layers were recorded, and most steps' were not."""
    is_explained = detect.excess_of(step) <= job.sampling.step_cost
    return is_explained and not Period.of_step(job, pid, step).sampling


def _was_capturing(job: Job, start: int, end: int) -> bool:
    """Whether a capture of kernels paused any of its ranks then, and so all of them."""
    captures = (window for _, process in job.processes for window in process.captures)
    return any(first <= end and start <= last for first, last in captures)


def _waited_for_its_gpu(job: Job, pid: int, step: Iteration) -> bool:
    """Whether a step in another tool's trace was slow only since the CPU waited for a busy GPU."""
    gpus = [each for each in job.timelines if each.profile.pid == pid and job.is_foreign]
    times = np.array([step.start]), np.array([step.end])
    idle = (step.duration - overlap(*times, each.compute)[0] for each in gpus)
    return any(each < MAJOR_SHARE * detect.excess_of(step) for each in idle)


class _PeersWork:
    """The long steps in which a rank did work of its own, while the others may have waited."""

    def __init__(self, job: Job) -> None:
        rows = [
            (pid, step.number, step.start, step.end, work)
            for pid, loop in job.loops.items()
            for step in loop.slowest
            if (work := step.duration - step.figures["communication"] - step.usual) > step.usual / 2
        ]
        self._columns = np.array(rows, np.int64).reshape(-1, 5).T

    def held_up(self, pid: int, step: Iteration) -> bool:
        """Whether this step waited for another rank's extra work, which is reported there."""
        waited = step.figures["communication"]
        if waited < MAJOR_SHARE * detect.excess_of(step):
            return False
        pids, numbers, starts, ends, work = self._columns
        is_then = (abs(numbers - step.number) <= 1) | ((starts < step.end) & (step.start < ends))
        return bool((is_then & (pids != pid) & (work >= MAJOR_SHARE * waited)).any())


def _are_costly(loop: Loop, slow: list[Iteration]) -> bool:
    lost = sum(map(detect.excess_of, slow))
    if period := detect.period_of(slow):  # so it is planned, though no range says so
        return lost / len(slow) >= PLANNED_SHARE * period * float(
            np.median([s.usual for s in slow])
        )
    return lost >= max(_MIN_COST, min(_MIN_SPIKES_SHARE * loop.span, _ALWAYS_COSTLY))


def slow_step(job: Job) -> Iterator[Finding]:
    found, peers = [], _PeersWork(job)
    for pid, loop in job.loops.items():
        slow = [each for each in own_spikes(job, pid) if not peers.held_up(pid, each)]
        if slow and not loop.is_of_tasks and _are_costly(loop, slow):
            found.append((pid, loop, slow))
    if not found:
        return
    pid, loop, slow = max(
        found,
        key=lambda each: sum(detect.excess_of(s) - s.figures["communication"] for s in each[2]),
    )
    while slow and _are_costly(loop, slow):
        worst = max(slow, key=detect.excess_of)
        bad, good = (Period.of_step(job, pid, each) for each in (worst, loop.typical or loop.last))
        for_data = [s for s in slow if s.figures["data"] >= MAJOR_SHARE * detect.excess_of(s)]
        starts_an_epoch = worst in for_data and any(
            name.name == LOADER_START for name in bad.ranges
        )
        if not starts_an_epoch or sum(map(detect.excess_of, for_data)) >= PLANNED_SHARE * loop.span:
            comparison = Comparison(bad, good, max(bad.time - good.time, detect.excess_of(worst)))
            yield _describe_spikes(job, loop, slow, worst, comparison)
            return
        slow = [each for each in slow if each not in for_data]


def _describe_spikes(
    job: Job, loop: Loop, slow: list[Iteration], worst: Iteration, comparison: Comparison
) -> Finding:
    pid, cause = comparison.bad.pid, cause_of(comparison)
    cost, is_step = sum(map(detect.excess_of, slow)), is_step_like(loop.name)
    what = f"Step {worst.number}" if is_step else f"A {quoted(loop.name)}"
    message = f"{what} of {job.who(pid)}, at {when(worst.start)}, took {took(worst.duration)}"
    if (other_work := sum(worst.figures[phase] for phase in NOT_TRAINING)) >= _MIN_COST:
        message += f", of which {took(other_work)} was planned work"
    message += f"; a normal one takes {took(worst.usual)}. {cause.text}"
    if period := detect.period_of(slow):
        message += (
            f" That recurs every {period:,} {iterations(loop)}, and cost {took(cost)} in all."
        )
    elif len(slow) > 1:
        message += (
            f" Of its {loop.count:,} {iterations(loop)}, {len(slow):,} were slow, which cost "
            f"{took(cost)}."
        )
    remedy = cause.remedy or (_FOR_A_STEP if is_step else _FOR_OTHER_WORK)
    if comparison.bad.has_trace:
        margin = int(worst.usual)
        remedy += (
            f" To see it: {job.view_command(pid, worst.start - 2 * margin, worst.end + margin)}"
        )
    figures = {
        "step": worst.number,
        "time": seconds(worst.start),
        "until": seconds(slow[-1].end),
        "duration_s": seconds(worst.duration),
        "normal_s": seconds(worst.usual),
        "count": len(slow),
        "cost_s": seconds(cost),
        "phase": phase.name if (phase := comparison.find(Kind.PHASE, share=MAJOR_SHARE)) else None,
    }
    evidence = figures | cause.evidence
    finding = job.finding("slow_step", pid, message, cause.where, remedy, **evidence)
    return comparison.shown_in(finding, what.replace("`", ""), "A normal one")
