"""Makes one summary of many, which is far smaller than they are together.

Counts, totals and histograms stay exact. What is lost is time resolution, since the ranges of all
its traces are added up, and counters, samples and very fast steps are grouped more coarsely.
"""

from pathlib import Path

import msgspec
import numpy as np

from profd.summaries.building import collectives, counters, steps
from profd.summaries.building.builder import BuiltSummary, write_code
from profd.summaries.building.options import ALL_TIME
from profd.summaries.file import Index, StoredSummary
from profd.summaries.merge import IS_FINISHED, Merge, Part, Windows, range_totals, sums
from profd.summaries.names import STEPS
from profd.summaries.parquet import to_parquet
from profd.summaries.tables import (
    STEP_MAXIMA,
    STEP_SUMS,
    UNKNOWN,
    StepKind,
    TableSet,
    length,
    runs,
    take,
)
from profd.trace.catalog import Catalog, Selection
from profd.trace.database import open_database

_MAX_STEPS = 20_000  # rows of one loop; an hour of steps that take 180 ms
_MAX_STEPS_IN_ALL = 400_000  # rows, which many processes share
_MAX_COLLECTIVES = 2048  # rows of one channel
_SAMPLE_PERIOD = 600 * 10**9  # ns; the samples of one stack in this time make one row
_COPIED = (
    *("names", "scopes", "phases", "waits", "gpu_work", "launches", "gpus", "channels"),
    *("last_samples", "marks", "stalls"),
)
# The columns that refer to stacks, by their tables.
_STACK_COLUMNS = (
    *((table, "stack") for table in ("samples", "last_samples", "marks", "stalls")),
    ("stalls", "other_stack"),
    ("names", "call_site"),
)


def compact(summaries: list[tuple[StoredSummary, bytes]], scratch_parent: Path) -> bytes:
    """Takes the summaries of single traces on one clock, with their content. Returns Parquet."""
    traces = [summary.index.traces[0] for summary, _ in summaries]
    files = [
        each.as_file(s.source, has_detail=False)
        for each, (s, _) in zip(traces, summaries, strict=True)
    ]
    catalog = Catalog(files, Selection())
    for file in files:
        file.base = file.header.profd.monotonic_ns  # so that the times stay as they are
    covered = [
        msgspec.structs.replace(each, numbers={a: b for a, b in file.pids.items() if a != b})
        for each, file in zip(traces, files, strict=True)
    ]

    with open_database(scratch_parent) as (database, scratch):
        database.execute("SET threads = 1")
        parts = []
        for number, ((summary, data), file) in enumerate(zip(summaries, files, strict=True)):
            parts.append(Part(scratch / f"{number}.parquet", summary.index, [file]))
            parts[-1].path.write_bytes(data)
        # A piece stays one if another summary may have more of its range.
        began = min(file.opened for file in files)
        is_whole = f"{IS_FINISHED} AND start >= {began} AND time_in_pieces >= stop - start"
        all_time = dict.fromkeys(catalog.processes, ALL_TIME)
        merge = Merge(database, parts, Windows(all_time, all_time), counts_piece=is_whole)

        queries = _queries(merge)
        tables = TableSet()
        _group_steps(merge, tables)
        _group_collectives(merge, tables)
        if length(table := merge.table(f"{merge.counters} ORDER BY process, name, start, stop")):
            tables.add_table("counters", counters.group_by_time(table))
        used = " UNION ".join(f"SELECT {c} FROM ({queries[t]})" for t, c in _STACK_COLUMNS)
        write_code(tables, list(merge.stacks({id for (id,) in merge.rows(used)}).values()))

        built = tables.tables()
        index = Index(covered)
        index.has_dropped_names = merge.has_dropped_scopes or any(
            p.index.has_dropped_names for p in parts
        )
        index.has_grouped_steps = bool(
            np.any(tables.table("step_histograms")["kind"] == StepKind.STEP.value)
        )
        return to_parquet(database, scratch, BuiltSummary(index, built), queries)


def _queries(merge: Merge) -> dict[str, str]:
    """For the tables that SQL alone can reduce. Their order makes them compress better."""
    return {table: getattr(merge, table) for table in _COPIED} | {
        "ranges": f"""
            SELECT process, scope, {range_totals()} FROM ({merge.ranges})
            GROUP BY ALL ORDER BY process, scope""",
        "histograms": f"""
            SELECT process, scope, bucket, {sums("calls")} FROM ({merge.histograms})
            GROUP BY ALL ORDER BY process, scope, bucket""",
        "spans": f"""
            SELECT * REPLACE (coalesce(step_start, {UNKNOWN}) AS step_start)
            FROM ({merge.spans("NOT is_counted")}) ORDER BY process, start""",
        "samples": f"FROM ({merge.samples(_SAMPLE_PERIOD)}) ORDER BY ALL",
    }


def _group_steps(merge: Merge, tables: TableSet) -> None:
    tables.add_table("step_histograms", merge.table(merge.step_histograms))
    rows = merge.steps(STEP_SUMS, STEP_MAXIMA)
    loops = f"SELECT *, if(kind = '{StepKind.STEP.value}', '{STEPS}', name) AS loop FROM ({rows})"
    counts = merge.rows(
        f"SELECT process, count(DISTINCT (kind, loop)) FROM ({loops}) GROUP BY 1 ORDER BY 1"
    )
    max_rows = min(_MAX_STEPS, _MAX_STEPS_IN_ALL // max(sum(count for _, count in counts), 1))
    for pid, _ in counts:
        table = merge.table(f"FROM ({loops}) WHERE process = {pid} ORDER BY kind, loop, start")
        names = table.pop("loop")
        for run in runs(table["kind"], names):
            key = {"process": pid, "kind": table["kind"][run.start], "name": names[run.start]}
            steps.write_grouped(tables, key, take(table, run), max_rows)


def _group_collectives(merge: Merge, tables: TableSet) -> None:
    table = merge.table(f"{merge.collectives} ORDER BY process, channel")
    for run in runs(table["process"], table["channel"]):
        tables.add_table("collectives", collectives.into_blocks(take(table, run), _MAX_COLLECTIVES))
