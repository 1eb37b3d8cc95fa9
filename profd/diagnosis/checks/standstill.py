"""Hangs that no open range shows, found from samples whose stacks have stopped changing."""

from collections import Counter
from collections.abc import Iterator

from profd.diagnosis.checks.crashes import waiting_parent
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.lines import Place, evidence_of
from profd.diagnosis.stillness import Stillness, is_resting, stillness_of
from profd.diagnosis.waits import (
    LATELY,
    describe_holder,
    describe_other_threads,
    holder_of,
    is_blocked,
    is_idle_worker,
    waits_for_an_exit,
    waits_for_another,
)
from profd.diagnosis.wording import SECOND, listed, seconds, took, when
from profd.stacks import ThreadState
from profd.summaries.building.options import Options
from profd.summaries.tables import Window
from profd.text import count

FIND_WHAT = (
    "Find what it waits for, such as a lock, a file or a server, and give that wait a timeout."
)

_MAX_WATCHED = 16  # processes
_MIN_HANG = 10 * SECOND  # since the first rank stopped launching NCCL's calls
_MIN_SPIN = 5 * SECOND  # since the last one did
_MIN_LAUNCHES = 8  # of NCCL's calls, to know how long the job may go without one
_SPINNING_SHARE = 0.2  # of a core: ranks that spin may have to share their cores
_ASLEEP_SHARE = 0.05  # of a core, for all of a process's threads together
_GAP_FACTOR = 1.5  # times the longest earlier gap between launches
_BUSY_ABOVE = 50  # percent; a collective that waits keeps its GPU's utilization at 100


def _running_shares(job: Job, pids: list[int], window: Window) -> dict[int, float]:
    """Each process's share of a core, with the time in which it was ready to run."""
    times: Counter[int] = Counter()
    for sampled, weight in job.summarize_window(
        pids[:_MAX_WATCHED], Options(window)
    ).samples.items():
        if sampled.thread and sampled.state is not ThreadState.WAITING:
            times[sampled.thread[0]] += weight
    return {pid: times[pid] / (window[1] - window[0]) for pid in pids}


def _finding(
    job: Job, pid: int, place: Place, message: str, suggestion: str, since: int, stuck: int
) -> Finding:
    figures = {"time": seconds(since), "stuck_s": seconds(stuck), "cost_s": seconds(stuck)}
    return job.finding(
        "hang",
        pid,
        message,
        place,
        suggestion,
        **figures,
        ranges=[],
        stack=evidence_of(place.stack),
    )


def _suspects(job: Job, present: list[int]) -> list[int]:
    """Orders processes by how likely each is the cause, without launchers and idle workers."""
    order = {}
    for pid in present:
        process, tid = job.summary.processes[pid], job.main_tid(pid)
        if not (seen := process.last_samples.get(tid)):
            continue
        if not is_idle_worker(seen.stack) and not waits_for_an_exit(seen.stack):
            depth, waits = len(job.ancestors(pid)), waits_for_another(seen.stack)
            order[pid] = waits, depth if waits else -depth, -job.lifetime(pid)[0]
    return sorted(order, key=order.__getitem__)


def _asleep(job: Job, present: list[int], window: Window) -> Iterator[Finding]:
    """Reports a job in which nothing ran or ended in the window, and one process is blocked."""
    processes = [job.summary.processes[pid] for pid in present]
    if any(each.last_range and each.last_range.stop > window[0] for each in processes):
        return
    if not (suspects := _suspects(job, present)) or any(
        waiting_parent(job, pid) for pid in job.pids
    ):
        return
    pid = suspects[0]
    process, tid = job.summary.processes[pid], job.main_tid(pid)
    seen = process.last_samples[tid]
    has_open_range = any(span.tid == tid for span in process.unended)  # that has been judged
    if has_open_range or not is_blocked(seen) or (process.main_loop and is_resting(seen)):
        return
    if not (still := stillness_of(job, pid)) or still.since > window[0]:
        return
    if max(_running_shares(job, [pid, *set(present) - {pid}], window).values()) >= _ASLEEP_SHARE:
        return
    stuck, place = window[1] - still.since, Place.of(still.stack)
    message = (
        f"{job.who(pid)} waited in one place for {took(stuck)}, from {when(still.since)}, and "
        "nothing else in the job ran."
    )
    if holder := holder_of(job, pid, tid):
        message, place = message + describe_holder(job, pid, holder), holder.place
    else:
        message += describe_other_threads(job, pid, tid)
    if parents := [job.who(each) for each in job.ancestors(pid) if each in present]:
        message += f" {listed(parents)} waited for it."
    yield _finding(job, pid, place, message, FIND_WHAT, still.since, stuck)


def _has_idle_gpu(job: Job, pid: int, window: Window) -> bool:
    """Whether its GPUs are idle, so that a thread which stays on one line is computing."""
    means = [job.mean_of(gpu, "utilization", window) for gpu in job.summary.processes[pid].gpus]
    return bool(means) and all(mean is not None and mean < _BUSY_ABOVE for mean in means)


def _spinning(job: Job, present: list[int], end: int, max_silence: int) -> Iterator[Finding]:
    """Reports ranks that stopped launching NCCL calls, and spin on one line.

    A thread that waits for CUDA uses its core all the while, so only its unchanging stack shows it.
    """
    launches = {pid: job.summary.processes[pid].launches for pid in present}
    if not (ranks := [pid for pid in present if launches[pid].calls >= _MIN_LAUNCHES]):
        return
    longest_gap = max(launches[pid].longest_gap for pid in ranks)
    length = min(max(_MIN_SPIN, int(_GAP_FACTOR * longest_gap)), max_silence)
    # A rank that is absent stops first. The others go on until their GPUs' queues are full.
    ranks.sort(key=lambda pid: launches[pid].last)
    first, last = launches[ranks[0]].last, launches[ranks[-1]].last
    if end - first < max(_MIN_HANG, length) or end - last < length:
        return
    window, ranks = (end - length, end), ranks[:_MAX_WATCHED]
    stills: list[Stillness] = list(filter(None, (stillness_of(job, pid) for pid in ranks)))
    shares = _running_shares(job, ranks, window)
    spinning = [
        s
        for s in stills
        if shares[s.pid] >= _SPINNING_SHARE and not _has_idle_gpu(job, s.pid, window)
    ]
    if not spinning or any(each.since > window[0] + length // 10 for each in stills):
        return
    still = next((each for each in stills if each not in spinning), spinning[0])
    message = (
        f"The job launched no NCCL call in the {took(end - last)} from {when(last)}. "
        f"{count(len(spinning), 'rank')} spun on one line, as a thread does that waits for CUDA"
    )
    if still in spinning:
        message += f"; {job.who(still.pid)} stopped first."
    else:
        message += f", while {job.who(still.pid)} waited for something else."
    advice = "Find what holds this rank up."
    advice += " With `--torch`, profd can name the collective too." * (not job.has_torch)
    yield _finding(job, still.pid, Place.of(still.stack), message, advice, last, end - last)


def standstill(job: Job, max_silence: int) -> Iterator[Finding]:
    end = job.window[1]
    present = [pid for pid in job.pids if job.lifetime(pid)[1] > end - LATELY]
    yield from list(_spinning(job, present, end, max_silence)) or _asleep(
        job, present, (end - max_silence, end)
    )
