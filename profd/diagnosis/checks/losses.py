"""What was not recorded: events that were lost, and processes whose end no daemon saw."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from profd.diagnosis.job import Finding, Job
from profd.diagnosis.lines import Place, evidence_of
from profd.diagnosis.wording import NO_LINE, and_others, quoted, when
from profd.events import Loss, Vanished
from profd.stacks import MAX_SAMPLE_NS
from profd.summaries.building.marks import EXCEPTION, EXITED
from profd.summaries.reading.processes import ProcessSummary
from profd.text import count
from profd.trace.abandoned import is_abandoned

_QUEUED_AT_EXIT = 1024  # ranges: about what a GPU's launch queue can hold


def _last_seen(job: Job, check: str, pid: int, why: str, **evidence: object) -> Finding:
    process, catalog = job.summary.processes[pid], job.catalog
    seen = process.last_samples.get(catalog.own_pids[pid])
    at = max(seen.at if seen else 0, process.last_range.stop if process.last_range else 0)
    return job.finding(
        check,
        pid,
        f"{job.who(pid)} was last seen at {when(at or catalog.presence[pid].last)}. {why}",
        Place.of(seen.stack) if seen else NO_LINE,
        "See the scheduler's and the host's logs: a whole cgroup, pod or host may have gone.",
        stack=evidence_of(seen.stack if seen else None),
        **evidence,
    )


def _why_vanished(job: Job, pid: int, process: ProcessSummary) -> str | None:
    """For a process that was still there when its host was reset or its daemon was killed."""
    catalog = job.catalog
    exit = catalog.exits.get(pid)
    if exit and exit.vanished is Vanished.REBOOT:
        return "Then the host rebooted."
    if exit:
        is_cut_off = exit.vanished is Vanished.DAEMON_KILLED
    else:
        file, last = catalog.last_files[pid], catalog.presence[pid].last
        was_there = file.span()[1] - last < MAX_SAMPLE_NS and last < catalog.selection.until
        is_cut_off = (
            is_abandoned(file) and was_there and not process.marks.keys() & {EXITED, EXCEPTION}
        )
    return "Then the daemon stopped abruptly." if is_cut_off else None


def vanished(job: Job) -> Iterator[Finding]:
    for pid, process in job.processes if job.group is not None else ():
        if why := _why_vanished(job, pid, process):
            yield _last_seen(job, "crash", pid, why)
            return


def data_loss(job: Job) -> Iterator[Finding]:
    by_cause: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for pid, process in job.processes:
        for name, mark in process.marks.items():
            if name.startswith("lost: "):
                by_cause[name.removeprefix("lost: ")][pid] += mark.times
    by_cause.pop(Loss.buffer_full.name, None)  # that one is what the user asked for
    for cause, losers in by_cause.items():
        ((pid, number),) = losers.most_common(1)
        if cause == Loss.gpu_time_unread.name and number <= _QUEUED_AT_EXIT:
            continue  # a healthy program may end while its GPU is behind
        if cause == Loss.ring_gone.name:
            if _why_vanished(job, pid, job.summary.processes[pid]):
                continue  # `crash` has said so
            why = "It ended while the daemon was away, so how is not known."
            yield _last_seen(job, "data_loss", pid, why, cause=cause, count=losers.total())
            continue
        why = Loss[cause].value if cause in Loss.__members__ else "see the daemon's log"
        yield job.finding(
            "data_loss",
            pid,
            f"{job.who(pid)} lost {count(number, 'event')} to {cause}, so its figures may be too "
            "low." + and_others(len(losers) - 1),
            f"the marks {quoted(f'lost: {cause}')} in the trace",
            f"{why[0].upper()}{why[1:]}.",
            cause=cause,
            count=losers.total(),
        )
