"""The one reader: many files as one timeline, a file at a time, with ranges joined from pieces."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import duckdb

from profd.errors import Error
from profd.stacks import Stack
from profd.trace import format
from profd.trace.catalog import Catalog, TraceFile
from profd.trace.code_table import StacksOfFile
from profd.trace.flame_chart import CHART_TID

log = logging.getLogger(__name__)

# `start` and `stop` are ns of wall time. `track` is an async range's id2.local, else null.
# A range that goes on before `start` has that many ns in `earlier`; after `stop`, `continues`.
# A sample has ph P and its real thread, and starts and stops at the instant of its taking.
COLUMNS = """
    ph VARCHAR, name VARCHAR, cat VARCHAR, cname VARCHAR, scope VARCHAR, pid BIGINT, tid BIGINT,
    track VARCHAR, id BIGINT, start BIGINT, stop BIGINT, earlier BIGINT, continues BOOLEAN,
    args VARCHAR
"""

# How the encoder begins the args of a range.
_PIECE = r'^\{"id":(\d+)(?:,"earlier":([\d.e+-]+))?(,"continues":true)?'

_LOAD = r"""
CREATE OR REPLACE TEMP TABLE current AS
WITH lines AS (
    SELECT *, regexp_extract(args, '{piece}', ['id', 'earlier', 'continues']) AS piece,
        ph = 'X' AND piece['id'] = '' AS is_sample,
        coalesce(round(dur * 1000)::BIGINT, 0) AS length,
        $base + round(ts * 1000)::BIGINT AS shown_from
    FROM read_json($path, format = 'newline_delimited', columns = {
        ph: 'VARCHAR', name: 'VARCHAR', cat: 'VARCHAR', cname: 'VARCHAR', s: 'VARCHAR',
        pid: 'BIGINT', tid: 'BIGINT', id2: 'STRUCT("local" VARCHAR)', ts: 'DOUBLE', dur: 'DOUBLE',
        args: 'JSON', repeated: 'BOOLEAN'})
    WHERE args IS NOT NULL
        AND (ph IN ('X', 'b', 'i', 'C') OR name IN ('thread_name', 'profd_call_site'))
), pids AS (SELECT unnest($pids) AS own, unnest($joined) AS joined)
SELECT if(is_sample, 'P', ph) AS ph, name, cat, cname, s AS scope, joined AS pid,
    if(is_sample, tid - {chart}, tid) AS tid, id2.local AS track,
    TRY_CAST(piece.id AS BIGINT) AS id,
    shown_from - coalesce(round(TRY_CAST(piece.earlier AS DOUBLE) * 1000)::BIGINT, 0)
        + if(is_sample, length, 0) AS start,
    shown_from + length AS stop,
    0::BIGINT AS earlier,
    piece.continues != '' OR repeated IS NOT NULL AS continues,
    CASE WHEN piece.earlier = '' AND piece.continues = '' THEN args::VARCHAR
        ELSE regexp_replace(args, '{piece}', '{"id":\1') END AS args
FROM lines JOIN pids ON own = lines.pid
""".replace("{piece}", _PIECE).replace("{chart}", str(CHART_TID))

# A later piece of a range tells all that an earlier one did.
_SUPERSEDE = """
DELETE FROM held USING current
WHERE held.continues AND current.ph IN ('X', 'b')
    AND held.pid = current.pid AND held.id = current.id AND held.start = current.start
"""

# A range whose end was lost stops at its last piece, and a child of it may run on past that.
_DETACH = """
UPDATE held SET ph = 'b', track = printf('0x%x', held.id * 2 + 1)
WHERE continues AND EXISTS (
    SELECT 1 FROM current
    WHERE current.start < $last_piece_end AND current.ph = held.ph AND current.pid = held.pid
        AND coalesce(current.track, current.tid::VARCHAR) = coalesce(held.track, held.tid::VARCHAR)
        AND current.start > held.start AND current.start < held.stop AND current.stop > held.stop)
"""

# Every owner's files repeat the host's counters.
_DROP_REPEATS = """
DELETE FROM current USING shared_seen AS seen
WHERE current.pid = seen.pid AND current.name = seen.name AND current.start = seen.start
"""

# Each file begins by repeating the counters that have not changed.
_DROP_UNCHANGED = """
DELETE FROM current USING last_values AS known
WHERE current.ph = 'C' AND current.continues
    AND current.pid = known.pid AND current.name = known.name AND current.args = known.args
"""
_NOTE_LAST_VALUES = """
INSERT OR REPLACE INTO last_values
SELECT pid, name, arg_max(args, start) FROM current WHERE ph = 'C' GROUP BY pid, name
"""
_FORGET_AT_GAPS = "DELETE FROM last_values WHERE pid IN (SELECT pid FROM current WHERE cat = 'gap')"

_STACK_IDS = """
SELECT DISTINCT args->>'stack_id' FROM {} WHERE contains(args, '"stack_id":') ORDER BY ALL
"""

_IS_RANGE = "ph IN ('X', 'b')"
_IS_SHARED = "list_contains($shared::BIGINT[], pid)"
_FROM = f"CASE WHEN {_IS_SHARED} THEN $counters_from ELSE $since END"
_TO = f"CASE WHEN {_IS_SHARED} THEN $counters_to ELSE $until END"
_MUST_WAIT = f"({_IS_RANGE} AND (continues OR start < $since OR stop > $until))"

_HOLD_RANGES = f"""
INSERT INTO held SELECT * FROM current
WHERE {_MUST_WAIT} AND start <= $until AND (continues OR stop >= $since)
"""
_HOLD_COUNTERS = f"""
INSERT INTO held SELECT * FROM current WHERE ph = 'C' AND start < {_FROM}
QUALIFY row_number() OVER (PARTITION BY pid, name ORDER BY start DESC) = 1
"""
_KEEP_READY = f"""
CREATE OR REPLACE TEMP TABLE events AS SELECT * FROM current
WHERE ph = 'M' OR (NOT {_MUST_WAIT} AND start >= {_FROM} AND stop <= {_TO})
"""

# At the window's edge each range begins 1 ns before the one inside it, so that they still nest.
_RELEASE_HELD = f"""
CREATE OR REPLACE TEMP TABLE events AS
SELECT * EXCLUDE (edge) REPLACE (
    edge AS start, least(stop, $until) AS stop, edge - start AS earlier,
    continues OR stop > $until AS continues)
FROM (
    SELECT *, CASE WHEN start >= $since THEN start ELSE greatest(start, $since - row_number() OVER (
        PARTITION BY pid, ph, coalesce(track, tid::VARCHAR), start < $since
        ORDER BY start DESC, stop, id DESC)) END AS edge
    FROM held WHERE {_IS_RANGE} AND stop >= $since)
UNION ALL
SELECT * FROM (
    SELECT * REPLACE ({_FROM} AS start, {_FROM} AS stop) FROM held WHERE ph = 'C'
    QUALIFY row_number() OVER (PARTITION BY pid, name ORDER BY held.start DESC) = 1)
"""


class Reader:
    """Use `with open_reader(...)`. Memory stays near that of one file."""

    def __init__(
        self, catalog: Catalog, database: duckdb.DuckDBPyConnection, scratch: Path
    ) -> None:
        self.database = database
        self.stacks: dict[str, Stack] = {}  # by the args.stack_id of the current part
        self._catalog = catalog
        self._lines = scratch / "events.ndjson"
        self._parameters: dict[str, object] = {
            "since": catalog.since,
            "until": catalog.selection.until,
            "counters_from": catalog.counters_from,
            "counters_to": catalog.counters_to,
            "shared": [pid for pid, each in catalog.processes.items() if not each.is_program],
        }

    def parts(self) -> Iterator[None]:
        """Fills the table `events` (see COLUMNS) with one part of the timeline after another."""
        self._run(f"CREATE OR REPLACE TEMP TABLE held ({COLUMNS})")
        self._run("CREATE OR REPLACE TEMP TABLE shared_seen (pid BIGINT, name TEXT, start BIGINT)")
        self._run(
            "CREATE OR REPLACE TEMP TABLE last_values"
            "(pid BIGINT, name TEXT, args TEXT, PRIMARY KEY (pid, name))"
        )
        files = self._catalog.files
        for index, file in enumerate(files):
            if not self._load(file):
                continue
            self._join_pieces()
            self._drop_repeats(
                keep_from=min(later.span()[0] for later in files[index : index + 64])
            )
            self._run(_HOLD_COUNTERS)
            self._run(_KEEP_READY)
            yield
        self._run(_RELEASE_HELD)
        yield

    def stacks_in(self, table: str) -> dict[str, Stack]:
        keys = self._run(_STACK_IDS.format(table)).fetchall()
        return {key: self.stacks[key] for (key,) in keys if key in self.stacks}

    def _run(self, query: str, **more: object) -> duckdb.DuckDBPyConnection:
        known = self._parameters | more
        used = {name: known[name] for name in re.findall(r"\$(\w+)", query)}
        return self.database.execute(query, used)

    def _load(self, file: TraceFile) -> bool:
        try:
            trace = file.source.open()
        except (OSError, Error) as error:
            file.source.fail(error)  # retention may have deleted it since it was listed
            return False
        try:
            with trace:
                self._unpack(file, trace)
            self._run(
                _LOAD,
                path=str(self._lines),
                base=file.base,
                pids=list(file.pids),
                joined=list(file.pids.values()),
            )
        except OSError as error:
            raise Error(f"cannot read {file.source.name}: {error}") from None
        except (duckdb.InvalidInputException, ValueError, IndexError) as error:
            reason = str(error).splitlines()[0].replace(str(self._lines), "it")
            raise Error(f"{file.source.name} is damaged: {reason}") from None
        return True

    def _unpack(self, file: TraceFile, trace: BinaryIO) -> None:
        found, code = format.Summary(), StacksOfFile()
        with self._lines.open("wb") as lines:
            for index, (_, text, summary) in enumerate(format.chunks(trace)):
                events = code.take_from(text if index else text.partition(b"\n")[2])
                lines.write(events.replace(b",\n", b"\n"))
                found.add(summary)
        self.stacks = self.stacks_in("held") | code.stacks
        if found.span()[1] < file.summary.span()[1]:
            log.warning("%s is damaged in the middle; reading what comes before", file.source.name)

    def _join_pieces(self) -> None:
        self._run(_SUPERSEDE)
        (last,) = self._run("SELECT max(stop) FROM held WHERE continues").fetchall()[0]
        if last is not None:
            self._run(_DETACH, last_piece_end=last)
        self._run(_HOLD_RANGES)

    def _drop_repeats(self, keep_from: int) -> None:
        self._run("DELETE FROM shared_seen WHERE start < $keep_from", keep_from=keep_from)
        for query in (_DROP_REPEATS, _DROP_UNCHANGED, _NOTE_LAST_VALUES, _FORGET_AT_GAPS):
            self._run(query)
        self._run(
            f"INSERT INTO shared_seen SELECT pid, name, start FROM current WHERE {_IS_SHARED}"
        )


@contextmanager
def open_reader(catalog: Catalog) -> Iterator[Reader]:
    with tempfile.TemporaryDirectory(prefix="profd-") as scratch:
        settings: dict[str, str | bool | int | float | list[str]] = {
            "temp_directory": scratch,
            "memory_limit": "700MB",
            "threads": 4,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false")
            yield Reader(catalog, database, Path(scratch))
