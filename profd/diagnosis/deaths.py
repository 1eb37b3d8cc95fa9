"""Says how one process died, in which ranges and on which line."""

import re
import signal
from dataclasses import dataclass
from typing import Any

from profd.diagnosis.job import Job
from profd.diagnosis.lines import Place
from profd.diagnosis.waits import is_idle_worker
from profd.diagnosis.wording import NO_LINE, SECOND, took
from profd.events import ASKED_TO_END, CRASH_SIGNALS
from profd.gpu_names import Work
from profd.stacks import Frame, Stack
from profd.summaries.building.marks import EXCEPTION, EXITED, FATAL_SIGNAL, NO_MEMORY
from profd.summaries.reading.processes import Mark, ProcessSummary, Span
from profd.units import about_size

BY_WATCHDOG = "was aborted, as by PyTorch's watchdog when a collective times out"
_NEAR_LIMIT = 0.9  # a cgroup whose peak is below this share of its limit did not cause the kill
_MIN_TIMEOUT = 5 * SECOND  # of a collective
_MIN_TIMEOUT_BY_NVTX = 60 * SECOND
_JUST_BEFORE = 2 * SECOND
_MAX_MESSAGE = 300  # characters
# A DataLoader and mp.spawn raise a worker's exception again, with its traceback in the message.
_TRACEBACK = "Traceback (most recent call last):"
_TRACEBACK_FRAME = re.compile(r'File "(.+)", line ([0-9]{1,9}), in (\S+)')


@dataclass(frozen=True)
class Death:
    pid: int
    at: int
    how: str
    suggestion: str
    spans: list[Span]  # what it was in, outermost first
    stack: Stack | None
    sampled_at: int | None  # None if the stack is a traceback
    facts: dict[str, Any]

    def where(self, job: Job) -> str:
        if self.stack and self.sampled_at:
            return f"{took(max(self.at - self.sampled_at, 0))} earlier, {Place.of(self.stack)}"
        if self.stack:
            return str(Place.of(self.stack))
        innermost = max(self.spans, key=lambda span: span.began, default=None)
        return job.site_of(innermost.path[-1].name) if innermost else NO_LINE


def outline(spans: list[Span]) -> list[str]:
    """Returns the names of ranges in the order in which they began, with the numbers of steps."""
    return [
        f"step {span.args['step']}" if span.is_step and "step" in span.args else str(span.path[-1])
        for span in sorted(spans, key=lambda span: span.began)
        if span.work is not Work.LAUNCH
    ]


def _by_signal(number: int) -> tuple[str, str]:
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    if number == signal.SIGKILL:
        return f"was killed by {name}", (
            "profd saw no sign of the out-of-memory killer. See the scheduler's log: it sends this "
            "at a limit, or to a job that is slow to end."
        )
    if number in CRASH_SIGNALS:
        return f"crashed with {name}", (
            "The fault is in native code. For its native stack, run it under gdb, or open its core."
        )
    return f"was ended by {name}", "Something told it to end: see the scheduler's log."


def _by_oom_killer(args: dict[str, Any]) -> tuple[str, str]:
    limit, peak = args.get("memory_limit"), args.get("memory_peak")
    how = "was killed by the out-of-memory killer"
    advice = "Use less memory, as with fewer DataLoader workers or smaller caches, or "
    if limit and (not peak or peak >= _NEAR_LIMIT * limit):
        how += f": its cgroup's limit is {about_size(limit)}"
        how += f", and its peak was {about_size(peak)}" if peak else ""
        return how, advice + "raise the limit, as with Slurm's --mem or a pod's memory limit."
    how += ": the host ran out of memory"
    how += f", when its cgroup's peak was {about_size(peak)}" if peak else ""
    return how, advice + "see what else ran on the host; `dmesg` lists the largest processes."


def _by_watchdog(process: ProcessSummary, cut_off: list[Span], end: int) -> tuple[str, str] | None:
    """Recognizes the abort by PyTorch's watchdog after an NCCL call has timed out."""
    silence = end - max(process.launches.last, process.last_range.stop if process.last_range else 0)
    has_call_queued = any(span.work is Work.LAUNCH for span in cut_off)
    # NCCL's own ranges show only the launches, so without profd's the silence must be longer.
    min_silence = _MIN_TIMEOUT if has_call_queued else _MIN_TIMEOUT_BY_NVTX
    if not process.launches.calls or silence < min_silence:
        return None
    return BY_WATCHDOG, (
        f"It had launched nothing for {took(silence)}. Find the rank that the collective waited "
        "for; its own output gives the timeout. A longer one helps only if that rank was just slow."
    )


def _left_by_the_last_error(process: ProcessSummary, tid: int, error: object = None) -> list[Span]:
    spans = [s for s in process.failures if s.tid == tid and error in (None, s.args.get("error"))]
    return [span for span in spans if span.began >= spans[-1].began]


def _workers_traceback(job: Job, message: str) -> Stack | None:
    found = _TRACEBACK_FRAME.findall(message.partition(_TRACEBACK)[2])
    frames = [Frame(name, file, int(line), job.sources.get(file)) for file, line, name in found]
    return Stack(frames) if frames else None


def _by_exception(job: Job, pid: int, raised: Mark) -> Death | None:
    process = job.summary.processes[pid]
    error, message = raised.args.get("error"), str(raised.args.get("message", ""))
    spans = _left_by_the_last_error(process, job.catalog.own_pids[pid], error)
    if stack := _workers_traceback(job, message):
        before = message.partition(_TRACEBACK)[0].removesuffix("Original ")
        message = f"{before} {message.strip().splitlines()[-1]}"
    text = " ".join(message.split())[:_MAX_MESSAGE]
    how = f"ended with {error}" + (f": {text}" if text else "")
    advice = "Fix the exception. Its whole traceback is in the job's own output."
    if NO_MEMORY in process.marks or error in ("MemoryError", "OutOfMemoryError"):
        advice = "It ran out of memory: try a smaller batch, or activation checkpointing."
    if error == "KeyboardInterrupt":
        how, advice = "was interrupted", "If it was stuck, this is where."
        if not spans:
            return None
    facts = {key: raised.args.get(key) for key in ("error", "message", "caused_by")}
    return Death(pid, raised.at, how, advice, spans, stack or raised.stack, None, facts)


def _possible_parents(job: Job, pid: int) -> list[int]:
    """Returns the process's parent.

    Older traces name no parents, so there it returns every similar process that began earlier.
    """
    catalog = job.catalog
    if pid in job.parents or (own := catalog.processes[pid]).versions:
        return job.ancestors(pid)[:1]
    return [
        other
        for other, process in catalog.processes.items()
        if (process.host, process.job, process.rank) == (own.host, own.job, own.rank)
        and (process.command == own.command or own.job)
        and (process.started or 0, catalog.own_pids[other])
        < (own.started or 0, catalog.own_pids[pid])
        and catalog.presence[other].last > catalog.presence[pid].first - _JUST_BEFORE
    ]


def _parent_ended_well(job: Job, pid: int) -> bool:
    """Whether its parent ended well, and so must have stopped it or handled its failure."""
    marks = (job.summary.processes[each].marks for each in _possible_parents(job, pid))
    return any(not each.keys() & {EXITED, EXCEPTION} for each in marks)


def death_of(job: Job, pid: int, even_if_handled: bool = False) -> Death | None:
    """Returns how a process died, or None if it ended well or is still running.

    Open ranges on other threads are no sign of a death, since programs often end well with some.
    With `even_if_handled`, a failure counts even if the process's parent ended well.
    """
    process, own_pid = job.summary.processes[pid], job.catalog.own_pids[pid]
    if raised := process.marks.get(EXCEPTION):
        is_workers = raised.stack and "/multiprocessing/" in raised.stack.frames[0].file
        is_handled = is_workers and not even_if_handled and _parent_ended_well(job, pid)
        return None if is_handled and not process.failures else _by_exception(job, pid, raised)
    exited, end = process.marks.get(EXITED), job.catalog.presence[pid].last
    number, code = (exited.args.get(key) if exited else None for key in ("signal", "code"))
    cut_off = [s for s in process.unended if s.is_unfinished and s.stop > end - _JUST_BEFORE]
    spans = [span for span in cut_off if span.tid == own_pid]
    if number:
        is_asked = number in ASKED_TO_END and not even_if_handled
        if is_asked and (not cut_off or _parent_ended_well(job, pid)):
            return None
        how, advice = _by_signal(number)
        if exited and exited.args.get("out_of_memory"):
            how, advice = _by_oom_killer(exited.args)
        if number == signal.SIGABRT:
            how, advice = _by_watchdog(process, cut_off, end) or (how, advice)
        latest = max(cut_off, key=lambda span: span.began, default=None)
        spans = spans or [span for span in cut_off if latest and span.tid == latest.tid]
    elif code:
        failed = [
            s for s in _left_by_the_last_error(process, own_pid) if s.stop > end - _JUST_BEFORE
        ]
        if not (spans := spans + failed) and not even_if_handled and _parent_ended_well(job, pid):
            return None
        how, advice = f"exited with code {code}", "Its own output should say why."
        how += (
            f", after {failed[-1].args['error']}" if failed and "error" in failed[-1].args else ""
        )
    elif any(span.is_on_thread for span in spans):
        how = "ended in the middle of a range"
        advice = "It was killed, crashed or called os._exit: see `dmesg` and the scheduler's log."
    else:
        return None
    seen = process.last_samples.get(spans[0].tid if spans else own_pid)
    if seen and spans and is_idle_worker(seen.stack):  # that sample is from before its last task
        seen = None
    at = exited.at if exited else end
    facts = {"signal": number, "code": code, **(exited.args if exited else {})}
    fatal = process.marks.get(FATAL_SIGNAL)
    if fatal and fatal.stack and number in CRASH_SIGNALS:
        return Death(pid, at, how, advice, spans, fatal.stack, None, facts)
    return Death(pid, at, how, advice, spans, seen and seen.stack, seen and seen.at, facts)
