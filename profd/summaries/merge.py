"""Presents many summaries as one set of tables, in SQL. Queries and compaction both start here.

Processes get their pids on the catalog's joined timeline, and times are moved onto it. The pieces
of each range are joined, and count as one call.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from profd.events import Ending
from profd.stacks import Frame, Stack
from profd.summaries import scope_limit
from profd.summaries.building.collected import MAX_FAILURES
from profd.summaries.building.collectives import MAX_CHANNELS
from profd.summaries.building.marks import MAX_USER_MARKS
from profd.summaries.building.samples import MAX_THREADS
from profd.summaries.building.waits import MAX_WAITS
from profd.summaries.file import Index
from profd.summaries.tables import (
    GPU_MAXIMA,
    GPU_SUMS,
    SCHEMA,
    UNKNOWN,
    SpanRole,
    StepKind,
    Table,
    Window,
)
from profd.summaries.timing import bucket_in_sql
from profd.summaries.upgrade import upgraded
from profd.trace.catalog import TraceFile
from profd.trace.code_table import CodeTableReader
from profd.trace.database import literal

MAX_STACKS = 50_000  # with samples; the lightest of any more count as OTHER_STACKS
OTHER_STACKS = Stack([Frame("(other stacks)")])
IS_FINISHED = f"ending IN ({Ending.FINISHED:d}, {Ending.FAILED:d})"
_MAX_CACHED_FOOTERS = 1000  # each takes about 100 kB, and saves parsing it for each table
_TIMES = ("start", "stop", "progress")


def sums(*columns: str) -> str:
    kinds = {each: SCHEMA["steps"].get(each, "BIGINT") for each in columns}  # a few are DOUBLE
    return ", ".join(f"coalesce(sum({each}), 0)::{kind} AS {each}" for each, kind in kinds.items())


def maxima(*columns: str) -> str:
    return ", ".join(f"coalesce(max({each}), 0) AS {each}" for each in columns)


def range_totals() -> str:
    """What to select, to add up rows of `Merge.ranges`."""
    return f"""{sums("calls", "total", "in_children")},
        coalesce(min(shortest) FILTER (calls > 0), 0) AS shortest, {maxima("longest")},
        {sums(*GPU_SUMS)}, {maxima(*GPU_MAXIMA)}"""


@dataclass(frozen=True)
class Part:
    """A summary whose checksum is right, and the selected traces that it stands for."""

    path: Path  # its name is a number
    index: Index
    files: list[TraceFile]


@dataclass(frozen=True)
class Windows:
    """The time that counts, for each process on the joined timeline."""

    events: dict[int, Window]
    counters: dict[int, Window]


class Merge:
    """Most attributes are queries, each with the columns of the table of its name."""

    def __init__(
        self,
        database: DuckDBPyConnection,
        parts: list[Part],
        windows: Windows,
        wanted: re.Pattern[str] | None = None,
        counts_piece: str = "true",
    ) -> None:
        """There must be a part. `counts_piece` is a condition on the rows of `pieces`."""
        # DuckDB takes a summary for one row, and would build each join's hash table from the large
        # side. So every join here has its small side on the right.
        self.database = database.execute(
            "SET disabled_optimizers = 'join_order,build_side_probe_side'"
        )
        database.execute(f"SET parquet_metadata_cache = {len(parts) <= _MAX_CACHED_FOOTERS}")
        self.windows = windows
        self._parts = parts
        self._wanted = wanted
        self._counts_piece = counts_piece
        members = {}
        for part in parts:
            numbers = {each.header.profd.id: each.numbers for each in part.index.traces}
            shift = part.files[0].shift  # a summary's traces share a clock
            for file in part.files:
                for own, pid in file.pids.items():
                    key = int(part.path.stem), numbers[file.id].get(own, own)
                    members[key] = *key, pid, shift, *windows.events[pid]
        self.register("members", "part member pid shift since until", list(members.values()))

    def register(self, table: str, columns: str, rows: Sequence[tuple[int, ...]]) -> None:
        """Makes a table of integers."""
        values = np.array(rows, np.int64).reshape(-1, len(names := columns.split()))
        self.database.register(table, dict(zip(names, values.T.copy(), strict=True)))

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.database.execute(query).fetchall()

    def table(self, query: str) -> Table:
        return dict(self.database.execute(query).fetchnumpy())

    def keep(self, name: str, query: str) -> str:
        """Runs a query once, and returns another that reads its result."""
        self.database.execute(f"CREATE OR REPLACE TEMP TABLE {name} AS {query}")
        return f"FROM {name}"

    def _in_format(self, format: int, table: str) -> str:
        paths = ", ".join(literal(part.path) for part in self._parts if part.index.format == format)
        return f"""
            SELECT parse_filename(filename, true)::BIGINT AS part, unnest({table}, max_depth := 2)
            FROM read_parquet([{paths}], filename = true, hive_partitioning = false)"""

    def stored(self, table: str) -> str:
        """The rows of all the parts. Those of a process have its `since` and `until` too."""
        rows = " UNION ALL BY NAME ".join(
            upgraded(table, format, partial(self._in_format, format))
            for format in sorted({part.index.format for part in self._parts})
        )
        if "process" not in SCHEMA[table]:
            return rows
        moved = "".join(f", {each} + shift AS {each}" for each in _TIMES if each in SCHEMA[table])
        if table == "spans":
            moved += f", nullif(step_start, {UNKNOWN}) + shift AS step_start"
        return f"""
            SELECT t.* REPLACE (pid AS process{moved}), since, until
            FROM ({rows}) t JOIN members m ON m.part = t.part AND m.member = t.process"""

    @cached_property
    def _all_spans(self) -> str:
        return self.keep("all_spans", self.stored("spans"))

    @cached_property
    def _all_pieces(self) -> str:
        """A row for each range. A later piece has all that an earlier one had."""
        latest = "stop ending tid track track_kind scope outer_scope step_scope step_start args"
        fields = ", ".join(f"'{each}': {each}" for each in latest.split())
        joined = f"""
            SELECT process, role, id, start, since, until, max(progress) AS progress,
                min(earlier) AS earlier, sum(stop - start - earlier + 1000) AS time_in_pieces,
                arg_max({{{fields}}}, (ending != {Ending.CONTINUES:d}, stop)) AS latest
            FROM ({self._all_spans}) WHERE role = '{SpanRole.PIECE.value}' GROUP BY ALL"""
        return self.keep(
            "pieces",
            f"""SELECT *, least(stop, until) - greatest(start, since) AS duration,
                {self._counts_piece} AS is_counted
            FROM (SELECT * EXCLUDE (latest), unnest(latest) FROM ({joined})) WHERE duration >= 0""",
        )

    @cached_property
    def _all_ranges(self) -> str:
        counted = f"({self._all_pieces}) WHERE is_counted"
        return f"""
            {self.stored("ranges")}
            UNION ALL BY NAME SELECT process, scope, 1::BIGINT AS calls, duration AS total,
                duration AS shortest, duration AS longest FROM {counted}
            UNION ALL BY NAME SELECT * FROM (
                SELECT process, unnest([outer_scope, step_scope]) AS scope, duration AS in_children
                FROM {counted}) WHERE scope != 0"""

    @cached_property
    def has_dropped_scopes(self) -> bool:
        """Also creates the tables `names` and `scopes`."""
        self.keep(
            "names",
            f"""SELECT name_id, name, category, domain, op, max(parameters) AS parameters,
                coalesce(arg_min(call_site, part) FILTER (call_site != ''), '') AS call_site
            FROM ({self.stored("names")}) GROUP BY ALL""",
        )
        self.keep(
            "scopes", f"SELECT DISTINCT scope, parent, name_id FROM ({self.stored('scopes')})"
        )
        sizes = f"""SELECT scope, total FROM ({self.stored("ranges")})
            UNION ALL SELECT scope, duration FROM ({self._all_pieces})"""
        return scope_limit.apply(self.database, sizes, self._wanted)

    def _in_kept_scopes(self, query: str, *columns: str) -> str:
        for column in columns if self.has_dropped_scopes else ():
            query = scope_limit.renumbered(query, column)
        return query

    @property
    def names(self) -> str:
        return self._in_kept_scopes("FROM names")

    @property
    def scopes(self) -> str:
        return self._in_kept_scopes("FROM scopes")

    @property
    def ranges(self) -> str:
        """Add its rows up with `range_totals`."""
        return self._in_kept_scopes(self._all_ranges, "scope")

    @property
    def histograms(self) -> str:
        """A bucket may have several rows."""
        query = f"""
            SELECT process, scope, bucket, calls FROM ({self.stored("histograms")})
            UNION ALL SELECT process, scope, {bucket_in_sql("duration")}, 1
            FROM ({self._all_pieces}) WHERE is_counted"""
        return self._in_kept_scopes(query, "scope")

    def spans(self, keeps_piece: str) -> str:
        """`keeps_piece` is a condition on the rows of `pieces`."""
        query = f"""
            FROM ({self._all_pieces}) WHERE {keeps_piece}
            UNION ALL BY NAME FROM ({self._all_spans}) WHERE role != '{SpanRole.PIECE.value}'
            QUALIFY row_number() OVER (PARTITION BY process, role ORDER BY stop DESC, start, id)
                <= if(role = '{SpanRole.FAILURE.value}', {MAX_FAILURES}, 1)"""
        return self._in_kept_scopes(query, "scope", "outer_scope", "step_scope")

    def steps(self, added: Sequence[str], maximized: Sequence[str] = ()) -> str:
        """Returns a query for the steps, with each step that spans traces joined.

        There are many rows, so of STEP_SUMS and STEP_MAXIMA it has only the columns given.
        """
        keys = "process, kind, name, start, gaps, is_piece"
        maximized = ("number", "calls", "tid", "track", "track_kind", *maximized)
        stored = self.keep(
            "stored_steps",
            f"""SELECT {keys}, duration, {", ".join((*added, *maximized))},
                greatest(since - start, 0) AS cut
            FROM ({self.stored("steps")}) WHERE start + duration + gaps >= since""",
        )
        whole = f"""
            {stored} WHERE NOT is_piece
            UNION ALL BY NAME
            SELECT {keys}, cut, arg_max(duration, (calls, duration)) AS duration,
                {sums(*added)}, {maxima(*maximized)}
            {stored} WHERE is_piece GROUP BY ALL"""
        if "in_children" in added:
            whole = f"""
                SELECT whole.* REPLACE (in_children + coalesce(in_pieces, 0) AS in_children)
                FROM ({whole}) whole LEFT JOIN (
                    SELECT process, '{StepKind.STEP.value}' AS kind, step_start AS start,
                        sum(duration)::BIGINT AS in_pieces
                    FROM ({self._all_pieces}) WHERE is_counted GROUP BY ALL
                ) USING (process, kind, start)"""
        return f"""
            SELECT * EXCLUDE (cut) REPLACE (start + cut AS start, duration - cut AS duration)
            FROM ({whole})"""

    @property
    def phases(self) -> str:
        return f"SELECT * EXCLUDE (part, since, until) FROM ({self.stored('phases')})"

    @property
    def stalls(self) -> str:
        return f"""SELECT * EXCLUDE (part, since, until) FROM ({self.stored("stalls")})
            WHERE stop BETWEEN since AND until"""

    @property
    def step_histograms(self) -> str:
        rows = self.stored("step_histograms")
        return f"SELECT process, kind, name, bucket, {sums('calls')} FROM ({rows}) GROUP BY ALL"

    @property
    def waits(self) -> str:
        return f"""
            FROM (SELECT process, for_ranks, if(for_ranks, 0, tid) AS tid, name,
                    {sums("calls", "total")}, {maxima("longest")}
                FROM ({self.stored("waits")}) GROUP BY ALL)
            QUALIFY row_number() OVER (
                PARTITION BY process, for_ranks ORDER BY total DESC, tid, name) <= {MAX_WAITS}"""

    @property
    def gpu_work(self) -> str:
        columns = sums(*list(SCHEMA["gpu_work"])[1:])
        return f"SELECT process, {columns} FROM ({self.stored('gpu_work')}) GROUP BY ALL"

    @property
    def launches(self) -> str:
        return f"""
            SELECT process, {sums("calls")}, min(start) AS start, max(stop) AS stop,
                max(greatest(longest_gap, gap)) AS longest_gap
            FROM (SELECT *, start - lag(stop) OVER (PARTITION BY process ORDER BY start) AS gap
                FROM ({self.stored("launches")}))
            GROUP BY ALL"""

    @property
    def gpus(self) -> str:
        return f"SELECT DISTINCT process, uuid FROM ({self.stored('gpus')})"

    @property
    def collectives(self) -> str:
        """A block may have several rows, and the widths differ."""
        return f"SELECT * EXCLUDE (part, since, until) FROM ({self.stored('collectives')})"

    @property
    def channels(self) -> str:
        return f"""
            FROM (SELECT process, channel, arg_max(sequence, start) AS sequence, max(start) AS start
                FROM ({self.stored("channels")}) GROUP BY ALL)
            QUALIFY row_number() OVER (PARTITION BY process ORDER BY start DESC, channel)
                <= {MAX_CHANNELS}"""

    def samples(self, period: int = 2**62) -> str:
        """Has a row for each `period` of ns. One that is cut keeps its share of the weight."""
        cut = self.keep(
            "samples",
            f"""SELECT process, tid, stack, is_running, is_runnable,
                min(cut_start) AS start, max(cut_stop) AS stop,
                sum((weight * ((cut_stop - cut_start) / (s.stop - s.start)))::BIGINT)::BIGINT
                    AS weight
            FROM (SELECT *, greatest(start, since) AS cut_start, least(stop, until) AS cut_stop
                FROM ({self.stored("samples")}) WHERE stop > since AND start < until) s
            GROUP BY process, tid, stack, is_running, is_runnable, cut_stop // {period}""",
        )
        return f"""
            SELECT s.* REPLACE (coalesce(kept.stack, '{OTHER_STACKS.id}') AS stack)
            FROM ({cut}) s LEFT JOIN (
                SELECT stack {cut} GROUP BY ALL ORDER BY sum(weight) DESC, stack LIMIT {MAX_STACKS}
            ) kept ON s.stack = kept.stack"""

    @property
    def last_samples(self) -> str:
        """Each thread's last sample, preferring one with a line, which an ending thread lacks."""
        return f"""
            FROM (SELECT * EXCLUDE (part, since, until) FROM ({self.stored("last_samples")})
                QUALIFY row_number() OVER (
                    PARTITION BY process, tid ORDER BY has_line DESC, start DESC) = 1)
            QUALIFY row_number() OVER (PARTITION BY process ORDER BY start DESC, tid)
                <= {MAX_THREADS}"""

    @property
    def marks(self) -> str:
        """A GPU's marks stay apart, since several jobs may have used it in turn."""
        return f"""
            FROM (SELECT process, name, category, is_profds, max(start) AS start, {sums("times")},
                    arg_max(args, start) AS args, arg_max(stack, start) AS stack
                FROM ({self.stored("marks")}) m WHERE m.start BETWEEN since AND until
                GROUP BY process, name, category, is_profds,
                    if(is_profds AND category = 'gpu', m.start, 0))
            QUALIFY is_profds OR row_number() OVER (
                PARTITION BY process, is_profds ORDER BY times DESC, name) <= {MAX_USER_MARKS}"""

    @cached_property
    def counters(self) -> str:
        """A row that is cut keeps its share of the readings and the area."""
        self.register("counted", "part process first last", self._counted_intervals())
        return self.keep(
            "counters",
            f"""SELECT process, name, unit, cut_start AS start, cut_stop AS stop,
                (if(cut_start = c.start, least(readings, 1), 0)
                    + greatest(readings - 1, 0) * share)::BIGINT AS readings,
                (known * share)::BIGINT AS known, area * share AS area, lowest, highest, latest
            FROM (
                SELECT *, greatest(start, first) AS cut_start, least(stop, last) AS cut_stop,
                    if(stop > start, (cut_stop - cut_start) / (stop - start), 1) AS share
                FROM ({self.stored("counters")}) JOIN counted USING (part, process)
                WHERE start <= last AND (start >= first OR stop > first)) c""",
        )

    def _counted_intervals(self) -> list[tuple[int, ...]]:
        """Every owner's traces have the host's counters, so each time counts in only one trace."""
        files = [(file, int(part.path.stem)) for part in self._parts for file in part.files]
        by_process: dict[int, list[list[int]]] = {}
        for file, part in sorted(files, key=lambda each: each[0].opened):
            end = file.span()[1]
            for pid in file.pids.values():
                since, until = self.windows.counters[pid]
                intervals = by_process.setdefault(pid, [])
                first, last = intervals[-1][3] + 1 if intervals else since, min(end, until)
                if first > last:
                    continue
                if intervals and intervals[-1][0] == part:
                    intervals[-1][3] = last
                else:
                    intervals.append([part, pid, first, last])
        return [tuple(each) for intervals in by_process.values() for each in intervals]

    def stacks(self, ids: set[str], with_source: bool = True) -> dict[str, Stack]:
        """Returns those of these stacks that the parts have."""
        found = {OTHER_STACKS.id: OTHER_STACKS}
        missing = ids - {"", OTHER_STACKS.id}
        shared: dict[object, Frame] = {}  # each part brings its own copy of the source
        result = self.database.execute(f"SELECT encode(line) FROM ({self.stored('code')})")
        while missing and (row := result.fetchone()):
            code = CodeTableReader(missing)
            code.extract(row[0])
            for id, stack in code.stacks.items():
                frames = [f if with_source else f._replace(source=None) for f in stack.frames]
                keys = ((*frame[:3], frame.source and frame.source.id) for frame in frames)
                found[id] = Stack(map(shared.setdefault, keys, frames), id)
            missing -= code.stacks.keys()
        result.execute("SELECT 1").fetchall()  # drops the rows that were not fetched
        return found
