"""The table `spans`: the few ranges that are kept one by one. See SpanRole."""

import numpy as np

from profd.events import Ending, TrackKind
from profd.summaries.building.args import own_args_as_json
from profd.summaries.building.collected import MAX_FAILURES
from profd.summaries.building.ranges import Ranges, track_ids
from profd.summaries.names import Role
from profd.summaries.tables import NO_SCOPE, UNKNOWN, Integers, SpanRole, TableSet, run_starts, take


def _progress(ranges: Ranges, chosen: Integers) -> Integers:
    """When something last began or ended in each range.

    For a step, an evaluation or a range on a thread, that is anything on its thread. For a task's,
    it is its children. A garbage collection is no progress: a loop that polls has those too.
    """
    rows = ranges.rows
    moves = ranges.stop.copy()
    others = np.flatnonzero(rows["ending"] != Ending.FINISHED.value)
    moves[others] = rows["start"][others]
    moves[ranges.having(Role.GC)] = np.iinfo(np.int64).min
    progress: Integers = rows["start"][chosen]
    on_thread = (rows["track_kind"][chosen] == TrackKind.THREAD) | ranges.has(
        Role.STEP | Role.EVALUATION, chosen
    )
    if not on_thread.all():
        latest = np.append(rows["start"], 0)
        np.maximum.at(latest, ranges.parent, moves)
        progress = latest[chosen]
    if on_thread.any():
        # A thread's rows come in long stretches, so there are few of these to compare.
        firsts = run_starts(rows["tid"])
        tids, numbers = np.unique(rows["tid"][firsts], return_inverse=True)
        latest = np.full(len(tids), np.iinfo(np.int64).min)
        np.maximum.at(latest, numbers, np.maximum.reduceat(moves, firsts))
        progress[on_thread] = latest[np.searchsorted(tids, rows["tid"][chosen[on_thread]])]
    return np.maximum(progress, rows["start"][chosen])


def write_spans(
    tables: TableSet, pid: int, ranges: Ranges, args: dict[tuple[int, int], bytes]
) -> None:
    """`args` are those of the ranges that did not finish well, by their id and start."""
    pieces = np.flatnonzero(ranges.is_piece)
    failures = np.flatnonzero(ranges.rows["ending"] == Ending.FAILED.value)
    failures = failures[np.argsort(ranges.stop[failures], kind="stable")[-MAX_FAILURES:]]
    is_work = ranges.is_finished & ~ranges.has(Role.STEP | Role.ON_GPU | Role.ON_A_STREAM | Role.GC)
    last_end = ranges.stop.max(initial=np.iinfo(np.int64).min, where=is_work)
    latest = np.flatnonzero(is_work & (ranges.stop == last_end))[-1:]

    chosen = np.concatenate([pieces, failures, latest])
    if not len(chosen):
        return
    roles = [SpanRole.PIECE.value] * len(pieces) + [SpanRole.FAILURE.value] * len(failures)
    rows = take(ranges.rows, chosen)
    progress = rows["start"].copy()
    if (is_open := ~ranges.is_finished[chosen]).any():
        progress[is_open] = _progress(ranges, chosen[is_open])
    keys = zip(rows["id"].tolist(), rows["start"].tolist(), strict=True)
    parent = ranges.parent[chosen].astype(np.int64)
    step = np.full(len(chosen), -1) if ranges.step_of is None else ranges.step_of[chosen]
    tables.add(
        "spans",
        len(chosen),
        process=pid,
        role=roles + [SpanRole.LATEST.value] * len(latest),
        **{name: rows[name] for name in ("id", "start", "earlier", "ending", "tid", "track_kind")},
        stop=ranges.stop[chosen],
        track=track_ids(rows),
        scope=ranges.scope_id(chosen),
        outer_scope=ranges.scope_id(parent),
        step_scope=np.where(step == parent, NO_SCOPE, ranges.scope_id(step)),
        step_start=np.where(step < 0, UNKNOWN, ranges.rows["start"][step]),
        progress=progress,
        args=[own_args_as_json(args[key]) if key in args else "{}" for key in keys],
    )
