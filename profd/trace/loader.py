"""Loads one trace file into a DuckDB table. Everything that reads events goes through here."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import duckdb
import numpy as np

from profd.errors import Error
from profd.stacks import MAX_SAMPLE_NS, Stack
from profd.trace import format, schema
from profd.trace.catalog import TraceFile
from profd.trace.code_table import CodeTableReader
from profd.trace.database import NoRoomError, open_database

PHASES = "XbiCPM"  # every value of the column `ph`

# The columns of the table `current`. Times are ns of wall time.
COLUMNS = """
    ph VARCHAR,          -- X or b: a range; i: a mark; C: a counter; P: a sample; M: metadata
    name VARCHAR, cat VARCHAR, cname VARCHAR, scope VARCHAR,
    pid BIGINT,          -- on the joined timeline
    tid BIGINT,          -- for a sample, the real thread
    track VARCHAR,       -- the id of a range's track, unless that is a thread
    track_kind UTINYINT, -- of a range: a TrackKind
    id BIGINT,
    start BIGINT,        -- for a fragment, its range's; for a sample, when it was taken
    stop BIGINT,
    earlier BIGINT,      -- the part of a range's time that is in other files
    continues BOOLEAN,   -- a range goes on after `stop`, or a counter's value is repeated
    unfinished BOOLEAN,  -- the range's process or thread ended first
    failed BOOLEAN,      -- an exception ended the range
    args VARCHAR
"""

# The pids are mapped through lists, since DuckDB would run a join for them on one thread.
_LOAD = f"""
CREATE TEMP TABLE current AS
WITH lines AS (
    SELECT *,
        id_in(args) AS id,
        fragment_in(args) AS fragment,
        (ph = 'X' OR ph = 'b') AND id IS NOT NULL AS is_range,
        ph = 'X' AND id IS NULL AS is_sample,
        coalesce(round(dur * 1000)::BIGINT, 0) AS length,
        coalesce(round(TRY_CAST(fragment['earlier'] AS DOUBLE) * 1000)::BIGINT, 0) AS before,
        $base + round(ts * 1000)::BIGINT AS shown_from
    FROM read_json($path, format = 'newline_delimited', columns = {{
        ph: 'VARCHAR', name: 'VARCHAR', cat: 'VARCHAR', cname: 'VARCHAR', s: 'VARCHAR',
        pid: 'BIGINT', tid: 'BIGINT', id2: 'STRUCT("local" VARCHAR)', ts: 'DOUBLE', dur: 'DOUBLE',
        args: 'JSON', repeated: 'BOOLEAN', failed: 'BOOLEAN'}})
    WHERE args IS NOT NULL AND list_contains($pids::BIGINT[], pid)
        AND (ph = 'X' OR ph = 'b' OR ph = 'i' OR ph = 'C'
            OR name = 'thread_name' OR name = 'profd_call_site')
)
SELECT if(is_sample, 'P', ph) AS ph, name, cat, cname, s AS scope,
    ($joined::BIGINT[])[list_position($pids::BIGINT[], pid)] AS pid,
    if(is_sample, tid - {schema.CHART_TID}, tid) AS tid,
    id2.local AS track,
    track_kind_of(id2.local) AS track_kind,
    id,
    shown_from - before + if(is_sample, length, 0) AS start,
    shown_from + length AS stop,
    before AS earlier,
    coalesce(fragment['continues'] != '', false) OR repeated IS NOT NULL AS continues,
    is_range AND arg(args, 'unfinished') IS NOT NULL AS unfinished,
    is_range AND coalesce(failed, has_error_text(args)) AS failed,
    CASE WHEN fragment IS NULL THEN args::VARCHAR ELSE without_fragment(args) END AS args
FROM lines WHERE contains($phases, if(is_sample, 'P', ph))
"""


def _without_commas(lines: Sequence[bytes | memoryview]) -> bytearray:
    """Blanks the comma at the end of each line. NumPy is several times as fast as `replace`."""
    text = bytearray().join(lines)
    view = np.frombuffer(text, np.uint8)
    view[np.flatnonzero(view[1:] == ord("\n"))] = ord(" ")
    return text


class Loader:
    """Holds one file at a time. Get one from `open_loader`."""

    def __init__(self, database: duckdb.DuckDBPyConnection, scratch: Path) -> None:
        self.database = database
        self.scratch = scratch
        # DuckDB reads JSON from files, so the events are copied to one first.
        self._lines = scratch / "events.ndjson"

    def load(
        self, file: TraceFile, phases: str = PHASES, window: tuple[int, int] | None = None
    ) -> dict[str, Stack] | None:
        """Fills the table `current` (see COLUMNS), and returns the file's stacks by id.

        With a `window`, it skips the chunks that have nothing in it. Of a damaged file it reads
        what comes before the damage, with a warning. It returns None, with a warning, if a file
        that a search found cannot be read at all.
        """
        try:
            with file.source.open() as trace:
                return self._load_what_is_whole(file, trace, phases, window)
        except (OSError, Error) as error:
            if isinstance(error, OSError) and error.errno in (
                errno.ENOSPC,
                errno.EDQUOT,
                errno.EFBIG,
            ):
                raise NoRoomError(error.strerror) from None
            file.source.fail(error)  # retention may have deleted it since it was listed
            return None
        finally:
            self._lines.unlink(missing_ok=True)

    def _load_what_is_whole(
        self, file: TraceFile, trace: BinaryIO, phases: str, window: tuple[int, int] | None
    ) -> dict[str, Stack]:
        given = {"path": str(self._lines), "base": file.base, "phases": phases}
        pids = {"pids": list(file.pids), "joined": list(file.pids.values())}
        # Checking each chunk is slow, so it is done only once the file has proved to be damaged.
        for checks_chunks in False, True:
            self.database.execute("DROP TABLE IF EXISTS current")  # first, to free its memory
            try:
                stacks = self._unpack(file, trace, window, checks_chunks)
                self.database.execute(_LOAD, given | pids)
                return stacks
            except (
                duckdb.InvalidInputException,
                duckdb.DataError,
                ValueError,
                IndexError,
            ) as error:
                reason = str(error).splitlines()[0].replace(str(self._lines), "it")
        raise Error(f"{file.source.name} is damaged: {reason}")

    def _unpack(
        self, file: TraceFile, trace: BinaryIO, window: tuple[int, int] | None, checks_chunks: bool
    ) -> dict[str, Stack]:
        """Copies the file's events to the scratch file, and returns its stacks."""
        found, code = format.Manifest(), CodeTableReader()
        is_damaged = False
        with self._lines.open("wb") as lines:
            for index, (_, text, manifest) in enumerate(format.chunks(trace)):
                if is_damaged := checks_chunks and not format.is_json(text, has_header=not index):
                    break
                events = code.extract(text if index else text.partition(b"\n")[2])
                if not window or _has_events_in(window, manifest, file):
                    lines.write(_without_commas(events))
                elif _has_events_in((window[0], window[1] + MAX_SAMPLE_NS), manifest, file):
                    lines.write(_without_commas([*schema.SAMPLE_LINE.findall(text), b"\n"]))
                found.add(manifest)
        if is_damaged or found.span()[1] < file.manifest.span()[1]:
            file.warn(f"{file.source.name} is damaged in the middle; reading what comes before")
        return code.stacks


def _has_events_in(window: tuple[int, int], chunk: format.Manifest, file: TraceFile) -> bool:
    if not chunk.presence:  # an export lists its events in other chunks
        return True
    since, until = window[0] - file.base, window[1] - file.base
    parts = (part for pid, part in chunk.presence.items() if pid in file.pids)
    return any(part.first <= until and part.last >= since for part in parts)


@contextmanager
def open_loader(scratch_parent: Path | None = None) -> Iterator[Loader]:
    with open_database(scratch_parent) as (database, scratch):
        yield Loader(database.execute(schema.MACROS), scratch)
