"""Ranges that stopped making progress, and what they wait for."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from profd.diagnosis.checks.collectives import absent_from, blame_absent, mismatch, ranks_at
from profd.diagnosis.checks.crashes import waiting_parent
from profd.diagnosis.checks.standstill import FIND_WHAT, standstill
from profd.diagnosis.deaths import death_of, outline
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.lines import Place, evidence_of
from profd.diagnosis.stillness import is_in_training_loop, is_resting, stillness_of
from profd.diagnosis.traffic import awaited_by
from profd.diagnosis.waits import (
    Holder,
    dead_thread,
    describe_holder,
    describe_other_threads,
    holder_of,
    is_blocked,
    waits_for_another,
)
from profd.diagnosis.wording import SECOND, and_others, nested, seconds, took, when
from profd.events import TrackKind
from profd.evidence import CHECKPOINT, COMPILE, EVALUATION, STREAMED
from profd.gpu_names import LAUNCH, Work
from profd.summaries.names import Role, is_communication, is_idle, is_step_like, loop_name, roles_of
from profd.summaries.reading.processes import LastSample, Span
from profd.summaries.reading.scopes import regroup
from profd.summaries.servers import callback_in
from profd.text import count

_MIN_SILENCE = 5 * SECOND
_SILENCE_OF_A_FIRST_CALL = 60 * SECOND
_FACTOR = 10  # times the p90 of the range's name
_MIN_CALLS = 3  # of a name, for it to have a usual time
_MAX_FINDINGS = 3
_MAX_OTHER_AWAITS = 2  # of two tasks that each hold the other's lock, both lines are needed
_MAX_RANGES = 8  # the innermost, of those that it is in
# The categories of the ranges that may be a program's last when it has finished training.
_AFTER_A_STEP = (
    "optimizer",
    "synchronize",
    "communication",
    "data",
    LAUNCH,
    CHECKPOINT,
    EVALUATION,
)


@dataclass(frozen=True)
class _StuckRange:
    """A range that has been open for too long."""

    span: Span
    around: list[Span]  # the open ranges of its track, itself included
    usual: float | None
    seen: LastSample | None
    has_calls_queued: bool = False  # on a GPU, with no end seen
    may_be_over: bool = False  # it is in a step that has had no work, and so may be no step at all
    holds_the_loop: bool = False  # it is a task's, and some task holds its event loop


class _StuckRangeFinder:
    """Finds the ranges of one job that have been open for too long."""

    def __init__(self, job: Job) -> None:
        self._job = job
        spans = (s for _, process in job.processes for s in (*process.unended, *process.failures))
        self._bad_calls = Counter(loop_name(s.path[-1]) for s in spans if s.work is not Work.LAUNCH)
        # A range of any other kind of work repeats the name of one on the CPU.
        on_cpu = (item for item in job.scopes.items() if item[0][-1].work is Work.CPU)
        self._timings = regroup(on_cpu, lambda path: loop_name(path[-1]))

    def _limits(self, span: Span) -> tuple[float, float] | None:
        """Returns the p90 of this range's name, and the silence that counts as a hang.

        Only calls that ended well count. Returns None if there are too few of them.
        """
        name = loop_name(span.path[-1])
        timing = self._timings.get(name)
        if not timing or (calls := timing.recorded - self._bad_calls[name]) < _MIN_CALLS:
            return None
        usual = timing.nth(int(0.9 * calls))
        return usual, max(_MIN_SILENCE, _FACTOR * usual, 1.5 * timing.nth(calls))

    def _open_at_the_end(self, pid: int) -> list[Span]:
        """Returns the ranges that were open at the process's end.

        A range whose end was lost stops long before its process does, and is left out.
        """
        job, process = self._job, self._job.summary.processes[pid]
        last = job.lifetime(pid)[1]
        if death := death_of(job, pid):
            return list({span.key: span for span in (*death.spans, *process.unended)}.values())
        still_open = [span for span in process.unended if not span.is_unfinished]
        if not still_open or not job.catalog.last_files[pid].is_partial:
            return [span for span in still_open if span.stop > last - _MIN_SILENCE]
        # A partial file has no fragments of open ranges yet. So a range that was open at the last
        # rotation, and has not ended in that file, is still open.
        files = (f for f in job.catalog.files if not f.is_partial and pid in f.pids.values())
        boundary = max((file.span()[1] for file in files), default=last)
        moved = process.last_range.stop if process.last_range else 0
        return [
            replace(span, stop=last, progress=max(span.progress, moved))
            for span in still_open
            if span.stop > boundary - _MIN_SILENCE
        ]

    def of(self, pid: int) -> Iterator[_StuckRange]:
        """Yields a process's stuck ranges. Only the innermost of each thread or task is judged."""
        tracks: defaultdict[tuple[int, int], list[Span]] = defaultdict(list)
        launches = []
        for span in sorted(self._open_at_the_end(pid), key=lambda span: span.began):
            name = span.path[-1]
            is_of_thread = span.is_on_thread or name.category in ("step", EVALUATION)
            if span.work is Work.LAUNCH:
                launches.append(span)
            elif span.work is not Work.GPU:
                tracks[
                    span.tid, -1 if is_of_thread or is_communication(name) else span.track
                ].append(span)
        if stall := self._of_launches(pid, launches):
            yield stall
        for (tid, track), spans in tracks.items():
            seen = self._job.summary.processes[pid].last_samples.get(tid)
            if spans[-1].track_kind == TrackKind.TASK and track >= 0:
                stall = self._of_task(spans, seen)
            else:
                stall = self._of_track(spans, seen if track < 0 else None)
            if stall:
                yield replace(stall, has_calls_queued=bool(launches))

    def _of_task(self, spans: list[Span], seen: LastSample | None) -> _StuckRange | None:
        """Judges a task. Its thread's stack is used only if one call has held the loop since."""
        span = spans[-1]
        if span.silence >= _MIN_SILENCE and seen and (callback := callback_in(seen.stack)):
            still = stillness_of(self._job, span.pid, span.tid)
            last = self._job.summary.processes[span.pid].last_range
            has_stopped = not last or last.tid != span.tid or last.stop < span.stop - _MIN_SILENCE
            is_still = still and still.since < span.stop - _MIN_SILENCE
            if has_stopped and (is_still or (seen.is_running and last)):
                stall = self._of_track(spans, seen._replace(stack=callback))
                return stall and replace(stall, holds_the_loop=True)
        return None if span.args.get(STREAMED) else self._of_track(spans, None)

    def _of_launches(self, pid: int, launches: list[Span]) -> _StuckRange | None:
        """Judges calls on a GPU. One counts as stuck only if some rank has not launched it.

        Such a call stays open until the program reads its end, which an idle program never does.
        """
        process = self._job.summary.processes[pid]
        moved = process.last_range.stop if process.last_range else 0
        for span in launches:
            if absent_from(self._job, span, {pid}):
                usual, limit = self._limits(span) or (None, _SILENCE_OF_A_FIRST_CALL)
                is_stuck = (
                    span.silence >= limit + process.gpu_backlog
                    and span.stop - moved >= _MIN_SILENCE
                )
                return _StuckRange(span, [span], usual, None) if is_stuck else None
        return None

    def _of_track(self, spans: list[Span], seen: LastSample | None) -> _StuckRange | None:
        calls = [s for s in spans if not s.is_on_thread and is_communication(s.path[-1])]
        span = calls[0] if calls else spans[-1]  # later collectives queue behind the first
        name, process = span.path[-1], self._job.summary.processes[span.pid]
        if is_idle(name) and not any(is_step_like(s.path[-1].name) for s in spans):
            return None
        if name.category == COMPILE and seen and waits_for_another(seen.stack):
            return None  # the compiler's own processes may need minutes
        is_wait = is_communication(name) or name.category == "synchronize"
        if not (limits := self._limits(span)) and not is_wait and not (seen and is_blocked(seen)):
            return None
        usual, limit = limits or (None, _SILENCE_OF_A_FIRST_CALL)
        if span.silence < limit + process.gpu_backlog:
            return None
        may_be_over = self._may_be_over(span, seen)
        if may_be_over and span.silence < (
            math.inf if seen and is_resting(seen) else _SILENCE_OF_A_FIRST_CALL
        ):
            return None
        return _StuckRange(span, spans, usual, seen, may_be_over=may_be_over)

    def _may_be_over(self, span: Span, seen: LastSample | None) -> bool:
        """Whether this range may be open only because training has ended.

        A step stays open after the last update, and an evaluation after its last batch.
        """
        last_range = self._job.summary.processes[span.pid].last_range
        last = last_range and last_range.path[-1].category
        if span.path[-1].category != EVALUATION and not (span.is_step and last in _AFTER_A_STEP):
            return False
        if seen and seen.is_running and last != "synchronize":  # it may be waiting for its GPU
            return False
        return not (seen and is_in_training_loop(self._job, seen.stack))


def _advice(job: Job, stall: _StuckRange, seen: LastSample | None) -> str:
    span = stall.span
    # Autograd's own thread spins for the one that called backward.
    waits_for_gpu = span.path[-1].name.endswith("backward") or (seen and seen.is_running)
    if is_communication(span.path[-1]) or (stall.has_calls_queued and waits_for_gpu):
        sizes = [s.args.get("group_size") for s in job.summary.processes[span.pid].unended]
        size = max((each for each in sizes if isinstance(each, int)), default=0)
        if (present := len(ranks_at(job, span))) < size:
            return (
                f"These traces have only {present} of its {size} ranks. Add the other hosts' "
                "traces."
            )
        return (
            "No rank is missing from the call. Check that they all gave it the same sizes, and "
            "check the network."
        )
    if seen and seen.is_running:
        advice = "It was using the CPU, so look for a loop that does not end."
        has_gpu = bool(job.summary.processes[span.pid].gpu.backward)
        return (
            advice
            + " A thread that waits for a GPU does so too: then a kernel does not end." * has_gpu
        )
    return (
        FIND_WHAT
        + " That step has done no work: if training had ended, this is no fault."
        * stall.may_be_over
    )


def _describe(job: Job, alike: list[_StuckRange], holder: Holder | None) -> Finding:
    stall = max(alike, key=lambda each: each.span.silence)
    span, ranges = stall.span, outline(stall.around[-_MAX_RANGES:])
    seen = holder.seen if holder else stall.seen
    message = (
        f"{job.who(span.pid)} made no progress in {nested(ranges)} for "
        f"{took(span.silence)}, from {when(span.progress)}."
    )
    message += f" That usually takes under {took(stall.usual)}." if stall.usual else ""
    message += and_others(len({each.span.pid for each in alike}) - 1)
    where = Place.of(seen.stack) if seen else job.site_of(span.path[-1].name)
    advice, stack = _advice(job, stall, seen), seen and seen.stack
    is_task = span.track_kind == TrackKind.TASK
    tasks = sum(each.span.pid == span.pid for each in alike) - 1 if is_task else 0
    if stall.holds_the_loop:
        message += " One call has held its event loop since, so no task can run."
    elif tasks:
        message += f" So did {count(tasks, 'other task')}."
    if is_task and not seen:
        awaited = awaited_by(job, [each.span for each in alike if each.span.pid == span.pid], span)
        if stack := next(iter(awaited), None):
            where = Place.of(stack)
            others = awaited[1 : 1 + _MAX_OTHER_AWAITS]
            message += "".join(f" Another awaits at {Place.of(each)}." for each in others)
    elif holder:
        message += describe_holder(job, span.pid, holder)
    elif cause := dead_thread(job, span.pid, span.tid):
        message, where, advice = message + cause.text, cause.where, cause.remedy or advice
    elif not is_communication(span.path[-1]):
        message += describe_other_threads(job, span.pid, span.tid)
    return job.finding(
        "hang",
        holder.pid if holder else span.pid,
        message,
        where,
        advice,
        time=seconds(span.progress),
        stuck_s=seconds(span.silence),
        cost_s=seconds(span.silence),
        ranges=ranges,
        stack=evidence_of(stack),
    )


def _group_alike(stalls: list[_StuckRange]) -> list[list[_StuckRange]]:
    """Groups stuck ranges by name and collective. The longest stuck comes first."""
    alike: defaultdict[tuple[object, ...], list[_StuckRange]] = defaultdict(list)
    for stall in sorted(stalls, key=lambda each: -each.span.silence):
        args, name = stall.span.args, None if stall.holds_the_loop else stall.span.path[-1]
        alike[name, repr(args.get("group")), repr(args.get("sequence"))].append(stall)
    return list(alike.values())


def _is_at_planned_work(job: Job, pid: int) -> bool:
    """Whether it is busy evaluating, saving or compiling, which one rank may do alone."""
    process, end = job.summary.processes[pid], job.lifetime(pid)[1]
    seen = process.last_samples.get(job.main_tid(pid))
    is_moving = process.last_range and process.last_range.stop > end - _MIN_SILENCE
    is_busy = (is_moving or (seen and seen.is_running)) and not death_of(job, pid)
    return bool(is_busy) and any(roles_of(s.path[-1]) & Role.NOT_TRAINING for s in process.unended)


def _of_absent_ranks(job: Job, stalls: list[_StuckRange]) -> tuple[list[Finding], set[int]]:
    """Blames the ranks that never entered a collective in which others are stuck.

    Also returns the processes whose stuck ranges those findings explain.
    """
    in_collectives = {stall.span.pid for stall in stalls if is_communication(stall.span.path[-1])}
    blocked = [
        (each, absent)
        for each in _group_alike(stalls)
        if (absent := absent_from(job, each[0].span, in_collectives))
    ]
    explained = {pid for each, absent in blocked for pid in (*absent, *(s.span.pid for s in each))}
    # A rank that waits in another collective is a victim too, unless they all wait for one another.
    causes = [
        (each, [pid for pid in absent if pid not in in_collectives]) for each, absent in blocked
    ]
    findings: dict[int, Finding] = {}
    for waiting, absent in [each for each in causes if each[1]] or blocked[:1]:
        if absent[0] not in findings and not _is_at_planned_work(job, absent[0]):
            findings[absent[0]] = blame_absent(job, [stall.span for stall in waiting], absent)
    return list(findings.values()), explained


def hang(job: Job) -> Iterator[Finding]:
    if job.group is None:
        return
    finder = _StuckRangeFinder(job)
    stalls = [stall for pid in job.pids for stall in finder.of(pid)]
    if found := mismatch(job):
        findings, explained = [found[0]], found[1]
    elif stalls:
        findings, explained = _of_absent_ranks(job, stalls)
    else:
        yield from standstill(job, _SILENCE_OF_A_FIRST_CALL)
        return
    yield from findings
    # Leave out the victims: a parent that waits for a dead child, and a stuck rank's relatives.
    waiting = {still.pid for pid in job.pids if (still := waiting_parent(job, pid))}
    family = explained | {
        each for pid in explained for each in (*job.ancestors(pid), *job.descendants(pid))
    }
    stalls = [each for each in stalls if each.span.pid not in family | waiting]
    holders = {each.span.key: holder_of(job, each.span.pid, each.span.tid) for each in stalls}
    held = {(each.pid, each.tid) for each in holders.values() if each}
    rest = _group_alike([each for each in stalls if (each.span.pid, each.span.tid) not in held])
    yield from (_describe(job, each, holders[each[0].span.key]) for each in rest[:_MAX_FINDINGS])
