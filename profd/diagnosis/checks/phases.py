"""Phases that take too much of a job: its start, checkpoints, evaluation and garbage collection."""

from collections.abc import Iterator

from profd.diagnosis.account import account
from profd.diagnosis.checks.steps import PLANNED_SHARE
from profd.diagnosis.follow import FOR_GC
from profd.diagnosis.job import Finding, Job, weights_of
from profd.diagnosis.lines import dominant_line, evidence_of
from profd.diagnosis.wording import NO_LINE, SECOND, quoted, seconds, took
from profd.summaries.names import Role, roles_of
from profd.summaries.reading.loops import Loop
from profd.summaries.tables import NOT_TRAINING
from profd.text import count

_MIN_START = 30 * SECOND
_MIN_PLANNED = 2 * SECOND
_MIN_TRAINING_SHARE = 0.01  # of the planned work's time
_MIN_GC = SECOND
_MIN_GC_SHARE = 0.1  # of the steps' time

# By phase: what to call it, the role of its ranges, and the remedy.
_PLANNED = {
    "checkpoint": (
        "Saving checkpoints",
        Role.CHECKPOINT,
        "Save less often, to a faster disk, or in the background, as "
        "torch.distributed.checkpoint.async_save does.",
    ),
    "evaluation": (
        "Evaluation",
        Role.EVALUATION,
        "Evaluate less often, on less data, or in another job that reads the checkpoints.",
    ),
}


def slow_start(job: Job) -> Iterator[Finding]:
    """Reports a long start-up. A first step's extra time counts too, as when data loads lazily."""
    loops = {pid: loop for pid, each in job.processes if (loop := each.steps) and each.startup_end}
    if not loops:
        return
    pid = max(loops, key=lambda each: loops[each].first.start)  # the others wait for the last
    first, (began, ended) = loops[pid].first, job.window
    startup = account(job)["startup"]
    in_first = max(first.figures["training"] - first.usual, 0)
    if (cost := startup + in_first) < max(_MIN_START, (ended - began) / 2):
        return
    message = (
        f"{took(startup)} of the job's {took(ended - began)}, or {startup / (ended - began):.0%}, "
        f"came before the first step of {job.who(pid)}."
    )
    if in_first >= SECOND:
        message += f" That step took {took(in_first)} more than a usual one."
    # Before the process began, the time was its launcher's.
    slowest = max([*loops, *job.ancestors(pid)], key=lambda each: _own_start(job, each, first.end))
    summary = job.engine.of_processes([slowest], (began, first.end))
    thread = slowest, job.main_tid(slowest)
    found = dominant_line(weights_of(summary, lambda sampled: sampled.thread == thread))
    if found:
        who = "It" if slowest == pid else job.who(slowest)
        message += f" {who} spent {took(found[1])} in {quoted(found[0].function)}."
    yield job.finding(
        "slow_start",
        slowest,
        message,
        found[0] if found else NO_LINE,
        "Do that work once and keep its result, or read it from a faster disk: the job's GPUs are "
        "idle meanwhile, after every restart.",
        startup_s=seconds(startup),
        cost_s=seconds(cost),
        share=round(cost / (ended - began), 3),
        stack=evidence_of(found[0].stack if found else None),
    )


def _own_start(job: Job, pid: int, until: int) -> float:
    """Returns a process's time before `until`, without its waits for a child or other ranks."""
    stepping = [job.lifetime(each)[0] for each in job.descendants(pid) if each in job.loops]
    waited = job.summary.processes[pid].for_others.longest
    return min([until, *stepping]) - job.lifetime(pid)[0] - waited


def planned_work(job: Job) -> Iterator[Finding]:
    """Reports checkpoints or evaluation that take too much of the job.

    It judges the rank with the most, since one rank may do that work while the others wait.
    """
    length = job.window[1] - job.window[0]
    for phase, (title, role, remedy) in _PLANNED.items():
        times = {
            pid: job.summary.processes[pid].phases[phase]
            for pid in job.loops
            if job.summary.processes[pid].steps
        }
        if not times or max(times.values()) < max(_MIN_PLANNED, PLANNED_SHARE * length):
            continue
        pid = max(times, key=times.__getitem__)
        loop, time = job.loops[pid], times[pid]
        if loop.blocks["training"].sum() < _MIN_TRAINING_SHARE * time:  # then that is its purpose
            continue
        timings = {name: each for name, each in job.names.items() if roles_of(name) & role}
        name = max(timings, key=lambda each: timings[each].total)
        longest = max([loop.last, *loop.slowest], key=lambda each: each.figures[phase])
        window = (longest.start, longest.end) if longest.figures[phase] else job.lifetime(pid)
        place = job.place_within(pid, name.name, window)
        yield job.finding(
            "slow_step",
            pid,
            f"{title} took {took(time)} in all, or {time / length:.0%} of the job, in "
            f"{job.who(pid)}. The job had {count(timings[name].count, 'call')} of {quoted(name)}, "
            f"of {took(timings[name].mean)} each.",
            place or job.site_of(name.name),
            remedy,
            **_as_a_slow_step(loop, phase, time, length),
            range=name.name,
            stack=evidence_of(place and place.stack),
        )


def garbage_collection(job: Job) -> Iterator[Finding]:
    """Reports costly garbage collection.

    Ranks collect at different steps, so waiting for the other ranks' collections counts too.
    """
    times = {  # after the warm-up
        pid: min(int(loop.blocks["gc"].sum()), job.summary.processes[pid].phases["gc"])
        for pid, loop in job.loops.items()
    }
    if not times:
        return
    pid = max(times, key=times.__getitem__)
    loop, phases = job.loops[pid], job.summary.processes[pid].phases
    waited = min(sum(times.values()) - times[pid], phases["communication"])
    span = loop.span - sum(phases[each] for each in NOT_TRAINING)
    if times[pid] + waited < max(_MIN_GC, _MIN_GC_SHARE * span):
        return
    name = max(
        (each for each in job.names if each.category == "gc"),
        key=lambda each: job.names[each].total,
    )
    message = (
        f"Python's garbage collection took {took(phases['gc'])} in {job.who(pid)}, or "
        f"{phases['gc'] / max(span, 1):.0%} of its training. The longest pause was "
        f"{took(job.names[name].longest)}."
    )
    if waited >= _MIN_GC:
        message += f" It also waited up to {took(waited)} for the other ranks' collections."
    figures = _as_a_slow_step(loop, "gc", phases["gc"] + waited, span)
    yield job.finding(
        "slow_step",
        pid,
        message,
        "Python's garbage collector",
        FOR_GC,
        **figures,
        range=name.name,
        stack=None,
    )


def _as_a_slow_step(loop: Loop, phase: str, cost: float, whole: float) -> dict[str, object]:
    """The evidence that every `slow_step` has, of the step with the most of this phase."""
    step = max([loop.last, *loop.slowest], key=lambda each: each.figures[phase])
    figures = {
        "step": step.number,
        "time": seconds(step.start),
        "duration_s": seconds(step.duration),
    }
    figures |= {"normal_s": seconds(step.usual), "cost_s": seconds(cost)}
    return {**figures, "share": round(cost / max(whole, 1), 3), "phase": phase}
