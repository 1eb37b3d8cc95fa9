"""Follows a thread that waits to the thread or process that it waits for."""

import re
from typing import NamedTuple

from profd import evidence
from profd.diagnosis.cause import Cause
from profd.diagnosis.contention import time_without_a_core, what_had_the_core
from profd.diagnosis.job import MAX_DETAIL, Job, weights_of
from profd.diagnosis.lines import (
    Place,
    at_line,
    dominant_line,
    evidence_of,
    is_own,
    is_workers_start,
    lines_of,
)
from profd.diagnosis.wording import NO_LINE, SECOND, quoted, when
from profd.stacks import Frame, Stack
from profd.summaries.building.options import Options
from profd.summaries.reading.processes import LastSample
from profd.summaries.reading.summary import Sampled
from profd.summaries.servers import callback_in
from profd.summaries.tables import Window

# The files in which Python waits for another thread or process.
_WAITING = re.compile(
    r"/(threading|queue|selectors|subprocess)\.py$|/(multiprocessing|concurrent)/"
)
_FOR_A_PROCESS = re.compile(
    r"/multiprocessing/|/subprocess\.py$|/data/dataloader\.py$|/concurrent/"
)
_FOR_AN_EXIT = re.compile(
    r"/(subprocess|popen_fork|multiprocessing/spawn)\.py$|/distributed/elastic/"
)
_QUEUES = re.compile(r"/queue\.py$|/multiprocessing/(queues|connection)\.py$")
_EVENT_LOOP_FILES = ("selectors.py", "socketserver.py")
_MAX_PRODUCERS = 64  # processes whose samples are read
_MAX_NAMED_THREADS = 2
_MIN_STARVED_SHARE = 0.4  # of a worker's time, without a core
_MIN_PRODUCING_SHARE = 0.15  # of the time
_MIN_DISK_PRESSURE = 20  # percent
_MAX_QUEUED = 60 * SECOND  # of work that a dead thread may have left in its queue
LATELY = 5 * SECOND  # two times this close together count as the same moment

_LOAD_AHEAD = (
    "Make that line cheaper, or do its work once, before training. Else load further ahead: more "
    "workers (num_workers, prefetch_factor), or the data on a faster disk."
)
_USE_WORKERS = (
    "Make that line cheaper, or load in other processes, as a DataLoader with num_workers does."
)


def _has_file(stack: Stack, pattern: re.Pattern[str]) -> bool:
    """Whether it is in such a file, with none of the user's code further in."""
    for frame in reversed(stack.frames):
        if frame.line is not None and pattern.search(frame.file):
            return True
        if is_own(frame):
            break
    return False


def waits_for_another(stack: Stack) -> bool:
    """Whether it is at a queue, a join or the like, and so is no cause."""
    return bool(_WAITING.search(lines_of(stack)[-1].file))


def is_at_a_queue(stack: Stack) -> bool:
    return _has_file(stack, _QUEUES)


def waits_for_an_exit(stack: Stack) -> bool:
    """Whether it waits for a child process to exit, as a launcher does."""
    return _has_file(stack, _FOR_AN_EXIT) and not _is_in_a_worker(stack)


def _is_in_a_worker(stack: Stack) -> bool:
    """Whether it is in a child that multiprocessing began, and in none of the user's code there."""
    for frame in reversed(stack.frames):
        if is_workers_start(frame):
            return True
        if is_own(frame):
            break
    return False


def is_idle_worker(stack: Stack) -> bool:
    return waits_for_another(stack) and _is_in_a_worker(stack) and not is_loading(stack)


def is_in_event_loop(stack: Stack) -> bool:
    """Whether it is an idle server. A selector that waits for a child process does not count."""
    is_selecting = lines_of(stack)[-1].file_name in _EVENT_LOOP_FILES
    return not callback_in(stack) or (is_selecting and not _has_file(stack, _FOR_A_PROCESS))


def is_blocked(seen: LastSample) -> bool:
    return not seen.is_running and not is_in_event_loop(seen.stack)


def is_loading(stack: Stack) -> bool:
    """Whether it makes a batch for PyTorch's DataLoader."""
    return any(frame.file.endswith("data/_utils/fetch.py") for frame in stack.frames)


def _is_producing(sampled: Sampled) -> bool:
    return not waits_for_another(sampled.stack) and is_own_work(sampled.stack)


def is_own_work(stack: Stack) -> bool:
    """Whether it runs the user's code, other than that from which its process was forked."""
    return any(map(is_own, stack.frames)) and not _is_in_a_worker(stack)


def _helpers(job: Job, pid: int, window: Window) -> list[int]:
    """The processes that may have made its data in the window, the latest first."""
    helpers = job.descendants(pid) or [
        each  # older traces name no parents
        for each in job.pids
        if job.is_loader_worker(each)
        and job.catalog.processes[each].rank == job.catalog.processes[pid].rank
    ]
    lifetimes = {each: job.lifetime(each) for each in helpers}
    present = [
        p for p, (first, last) in lifetimes.items() if first < window[1] and last > window[0]
    ]
    return sorted(present, key=lambda each: -lifetimes[each][1])[:_MAX_PRODUCERS]


def _starved_worker(job: Job, workers: list[int], window: Window) -> Cause | None:
    for worker in workers[:1]:
        cpu, delay = (
            job.mean_of(worker, name, window) or 0
            for name in (evidence.CPU, evidence.RUN_QUEUE_DELAY)
        )
        if time_without_a_core(100, cpu, delay) >= 100 * _MIN_STARVED_SHARE:
            return what_had_the_core(job, worker, window)
    return None


def follow_data(job: Job, pid: int, window: Window, range_name: str | None) -> Cause:
    """Finds what made the data for which a process waited, in ranges of this name."""
    window = max(window[0], window[1] - MAX_DETAIL), window[1]
    thread, helpers = (pid, job.main_tid(pid)), _helpers(job, pid, window)
    own = job.place_within(pid, range_name, window) if range_name else None
    summary = job.summarize_window([pid, *helpers], Options(window, only_training=True))
    weights = weights_of(summary, lambda sampled: is_loading(sampled.stack))
    if not weights and (not own or waits_for_another(own.stack)):
        weights = weights_of(summary, lambda each: each.thread != thread and _is_producing(each))
        # A thread that is nearly idle, as an event loop that awaits is, did not cause the wait.
        if weights.total() < _MIN_PRODUCING_SHARE * (window[1] - window[0]):
            weights.clear()
    if not (found := dominant_line(weights)):
        where = own or (job.site_of(range_name) if range_name else NO_LINE)
        is_own_line = own and not waits_for_another(own.stack)
        facts = {"stack": evidence_of(own and own.stack)}
        return Cause(
            "", str(where), _USE_WORKERS if is_own_line else _LOAD_AHEAD, "input_bound", facts
        )

    place, time = found
    makers = {each.thread for each in summary.samples if each.stack in weights and each.thread}
    workers = [each for each in helpers if any(maker == each for maker, _ in makers)]
    who = "It" if makers == {thread} else "Another of its threads"
    if workers:
        who = f"Its worker, {job.who(workers[0])}," if len(workers) == 1 else "Its workers"
    text = f"{who} spent {time / weights.total():.0%} of the busy time in {quoted(place.function)}."
    text += _of_the_disk(job, workers[0] if workers else pid, window)
    facts = {"stack": evidence_of(place.stack)}
    starved = _starved_worker(job, workers, window)
    if starved and starved.evidence["cause"] != "threads":
        text += f" A worker was often ready to run, but had no core. {starved.text}"
        return Cause(text, str(place), starved.remedy, starved.check, facts | starved.evidence)
    remedy = _USE_WORKERS if makers == {thread} else _LOAD_AHEAD
    return Cause(text, str(place), remedy, "input_bound", facts)


def _of_the_disk(job: Job, pid: int, window: Window) -> str:
    pressure = job.mean_of(job.host_of(pid), evidence.IO_PRESSURE, window) or 0
    if pressure < _MIN_DISK_PRESSURE or not job.mean_of(pid, evidence.DISK_READ, window):
        return ""
    return f" It read from a disk, for which the host's tasks waited {pressure:.0f}% of the time."


class Holder(NamedTuple):
    """A thread that another one waits for."""

    pid: int
    tid: int
    seen: LastSample

    @property
    def place(self) -> Place:
        return Place.of(self.seen.stack)


def busy_threads(job: Job, pid: int, but: int) -> list[Holder]:
    """The process's other threads that were in the user's code at its end."""
    end = job.lifetime(pid)[1]
    return [
        Holder(pid, tid, seen)
        for tid, seen in job.summary.processes[pid].last_samples.items()
        if tid != but
        and seen.at > end - 3 * LATELY
        and is_own_work(seen.stack)
        and not waits_for_another(seen.stack)
    ]


def holder_of(job: Job, pid: int, tid: int) -> Holder | None:
    """The worker, child or thread that a stuck thread waits for, if that can be told."""
    seen = job.summary.processes[pid].last_samples.get(tid)
    if not seen or not (waits_for_another(seen.stack) or waits_for_an_exit(seen.stack)):
        return None
    if _has_file(seen.stack, _FOR_A_PROCESS) and (children := _children_at_work(job, pid)):
        return max(
            children,
            key=lambda each: (not waits_for_another(each.seen.stack), _silence_of(job, each.pid)),
        )
    threads = busy_threads(job, pid, tid)
    return threads[0] if len(threads) == 1 and not dead_thread(job, pid, tid) else None


def _children_at_work(job: Job, pid: int) -> list[Holder]:
    """Those that were there at its end, and were not just waiting for their next task."""
    end, found = job.lifetime(pid)[1], []
    for child in _helpers(job, pid, (end - LATELY, end)):
        tid = job.main_tid(child)
        seen = job.summary.processes[child].last_samples.get(tid)
        if seen and (
            is_loading(seen.stack) or (is_own_work(seen.stack) and not is_at_a_queue(seen.stack))
        ):
            found.append(Holder(child, tid, seen))
    return found


def dead_thread(job: Job, pid: int, tid: int) -> Cause | None:
    """Blames a thread that died of an exception, if thread `tid` has since waited for one."""
    process = job.summary.processes[pid]
    seen, mark = process.last_samples.get(tid), process.marks.get(evidence.THREAD_EXCEPTION[0])
    if not seen or not mark or not waits_for_another(seen.stack):
        return None
    if process.last_range and mark.at < process.last_range.stop - _MAX_QUEUED:
        return None
    function, file, line = (str(mark.args.get(key)) for key in ("function", "file", "line"))
    frame = Frame(function, file, int(line) if line.isdecimal() else None, job.sources.get(file))
    error = ": ".join(str(text) for key in ("error", "message") if (text := mark.args.get(key)))
    return Cause(
        f" It waits in {Place.of(seen.stack)}, but at {when(mark.at)} a thread had ended with "
        f"{error.rstrip('.')}.",
        at_line(frame),
        "Fix that exception, and have the thread pass its errors on to the one that waits for it.",
    )


def _silence_of(job: Job, pid: int) -> int:
    return max((span.silence for span in job.summary.processes[pid].unended), default=0)


def describe_holder(job: Job, waiter: int, holder: Holder) -> str:
    who = job.who(holder.pid) if holder.pid != waiter else f"its thread {holder.tid}"
    return f" It waits for {who}, which is in {quoted(holder.place.function)}."


def describe_other_threads(job: Job, pid: int, tid: int) -> str:
    """Says where the process's other busy threads are, so that a deadlock shows both lines."""
    threads = busy_threads(job, pid, tid)
    if len(threads) > _MAX_NAMED_THREADS:
        return ""
    return "".join(f" Its thread {each.tid} was at {each.place}." for each in threads)
