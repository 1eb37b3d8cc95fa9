"""Hangs in collectives: a rank that never entered one, or ranks that made different calls."""

from collections import defaultdict

from profd.diagnosis.deaths import death_of, outline
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.lines import Place, evidence_of
from profd.diagnosis.waits import describe_holder, holder_of
from profd.diagnosis.wording import NO_LINE, listed, nested, quoted, seconds, took, when
from profd.summaries.building.collectives import channel_of
from profd.summaries.names import is_communication
from profd.summaries.reading.processes import Span
from profd.text import count

_SAME_SIZE = ("all_reduce", "broadcast", "reduce")  # all ranks must give these the same bytes


def ranks_at(job: Job, span: Span) -> list[int]:
    """One process for each rank: not an earlier attempt's, nor a worker that inherited the rank."""
    catalog, chosen = job.catalog, dict[object, int]()

    def merit(pid: int) -> tuple[bool, int]:
        began, takes_part = catalog.presence[pid].first, bool(job.summary.processes[pid].entered)
        return takes_part, began if takes_part else -began

    for pid in sorted(job.pids, key=merit):
        rank = catalog.processes[pid].rank
        is_rank = rank is not None or job.summary.processes[pid].entered
        if is_rank and job.ran_together(pid, span.pid):
            chosen[-1 - pid if rank is None else rank] = pid
    return sorted(chosen.values(), key=lambda pid: catalog.processes[pid].rank or 0)


def absent_from(job: Job, span: Span, waiting: set[int]) -> list[int]:
    """The ranks of a collective's group that have not reached it, or a message's other rank."""
    if not isinstance(sequence := span.args.get("sequence"), int):
        return []
    processes = job.catalog.processes
    channel = channel_of(span.path[-1].name, span.args, own := processes[span.pid].rank)
    entered = {pid: job.summary.processes[pid].entered.get(channel) for pid in ranks_at(job, span)}
    if "tag" in span.args:
        is_known = own is not None and (peer := span.args.get("peer")) is not None
        peers = (pid for pid in entered if is_known and processes[pid].rank == peer)
        return [pid for pid in peers if (last := entered[pid]) is None or last < sequence]
    behind = [pid for pid, last in entered.items() if last is not None and last < sequence]
    # Who belongs to a group shows only from its first collective on.
    unknown = [pid for pid, last in entered.items() if last is None]
    size, suspects = span.args.get("group_size"), [pid for pid in unknown if pid not in waiting]
    missing = size - (len(entered) - len(unknown)) if isinstance(size, int) else 0
    return behind + (suspects if len(suspects) <= missing else [])


def _last_place(job: Job, pid: int) -> Place | None:
    death, seen = death_of(job, pid), job.summary.processes[pid].last_samples.get(job.main_tid(pid))
    stack = death.stack if death else seen and seen.stack
    return Place.of(stack) if stack else None


def _ranks(job: Job, pids: list[int]) -> list[int | None]:
    return [job.catalog.processes[pid].rank for pid in pids]


def blame_absent(job: Job, waiting: list[Span], absent: list[int]) -> Finding:
    span, pid = waiting[0], absent[0]
    process, silence = job.summary.processes[pid], max(each.silence for each in waiting)
    death, tid = death_of(job, pid), job.main_tid(pid)
    ranges = outline(death.spans if death else [s for s in process.unended if s.tid == tid])
    of = f" of group {group}" if (group := span.args.get("group", "0")) != "0" else ""
    last = process.last_range and process.last_range.path[-1].name
    call = quoted(span.path[-1])
    call = f"the other end of {call}" if "tag" in span.args else call
    message = (
        f"{job.who(pid)} never entered {call} number {span.args['sequence']}"
        f"{of}, in which {count(len(waiting), 'rank')} waited for {took(silence)}, "
        f"from {when(span.began)}."
    )
    message += f" It {death.how.rstrip('.')}." if death else ""
    message += f" It was in {nested(ranges)}." if ranges else ""
    message += f" Its last finished range was {quoted(last)}." if last else ""
    place = _last_place(job, pid)
    if holder := holder_of(job, pid, tid):
        message, place = message + describe_holder(job, pid, holder), holder.place
    if others := len(absent) - 1:
        message += f" {count(others, 'more rank')} had not entered it either."
    return job.finding(
        "hang",
        pid,
        message,
        place or NO_LINE,
        "Find what holds this rank up, or why it skipped a collective: the others only wait.",
        collective=span.path[-1].name,
        sequence=span.args["sequence"],
        stuck_s=seconds(silence),
        cost_s=seconds(silence),
        absent_ranks=_ranks(job, absent),
        waiting_ranks=_ranks(job, [each.pid for each in waiting]),
        ranges=ranges,
        last_range=last,
        stack=evidence_of(place and place.stack),
    )


def mismatch(job: Job) -> tuple[Finding, set[int]] | None:
    """Finds a collective for which the ranks made different calls, among the unfinished ones.

    Returns the finding, and the processes that made those calls. Failed calls count too.
    """
    by_number: defaultdict[tuple[int, str, int], dict[int, Span]] = defaultdict(dict)
    for pid, process in job.processes:
        for span in (*process.failures, *process.unended):
            sequence = span.args.get("sequence")
            if is_communication(span.path[-1]) and type(sequence) is int and "tag" not in span.args:
                by_number[process.attempt, str(span.args.get("group", "0")), sequence][pid] = span
    for (_, group, sequence), spans in sorted(by_number.items()):
        calls: defaultdict[tuple[str, object], list[int]] = defaultdict(list)
        for pid, span in spans.items():
            name = span.path[-1].name
            calls[name, str(span.args.get("bytes")) if name in _SAME_SIZE else None].append(pid)
        if len(calls) > 1:
            return _describe_mismatch(job, group, sequence, spans, calls), set(spans)
    return None


def _describe_mismatch(
    job: Job,
    group: str,
    sequence: int,
    spans: dict[int, Span],
    calls: dict[tuple[str, object], list[int]],
) -> Finding:
    def oddness(pids: list[int]) -> tuple[int, int]:
        """Sorts the call of the fewest ranks first, and in a tie the call that is rarer."""
        timing = job.names.get(spans[pids[0]].path[-1])
        return len(pids), timing.count if timing else 0

    ordered = sorted(calls.items(), key=lambda item: oddness(item[1]))
    has_one_name = len({name for name, _ in calls}) == 1
    parts = [
        f"{listed(list(map(job.who, pids)))} called {quoted(name)}"
        + f" with {size} bytes" * has_one_name
        for (name, size), pids in ordered
    ]
    pid = ordered[0][1][0]
    span, place = spans[pid], _last_place(job, pid)
    waited = max(each.stop - each.began for each in spans.values())
    of = f" of group {group}" * (group != "0")
    return job.finding(
        "hang",
        pid,
        f"The ranks made different calls as collective number {sequence}{of}: "
        f"{', but '.join(parts)}. "
        f"They waited for one another for {took(waited)}, from {when(span.began)}.",
        place or NO_LINE,
        "All ranks must make the same calls in the same order. Look for a branch that only some "
        "take, as on the rank or on the data.",
        collective=span.path[-1].name,
        sequence=sequence,
        calls=[{"name": name, "ranks": _ranks(job, pids)} for (name, _), pids in ordered],
        time=seconds(span.began),
        stuck_s=seconds(waited),
        cost_s=seconds(waited),
        ranges=outline([span]),
        stack=evidence_of(place and place.stack),
    )
