"""The traces as tables, for `profctl sql` and Parquet. docs/analysis.md describes the columns."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import msgspec

from profd.analysis.kernel_tables import add_kernel_table
from profd.analysis.needed_columns import reads_only_named_columns, words_in
from profd.analysis.saving import draft_of
from profd.analysis.step_table import add_step_table
from profd.errors import Error, UsageError
from profd.summaries.engine import QueryEngine
from profd.trace.catalog import Catalog
from profd.trace.reader import Reader, open_reader

log = logging.getLogger(__name__)


class _EventTable(NamedTuple):
    phases: str  # of the loader's events that it holds
    more_phases: str  # that the reader needs, to get those right
    columns: str


_WHEN = "start AS time_ns, make_timestamp(start // 1000) AS time"
_EVENTS = {
    "ranges": _EventTable(
        "Xb",
        "",
        f"""pid AS process, tid, track, id, name, category(ph, cat, args) AS category,
        arg(args, 'domain') AS domain, arg(args, 'op') AS op, {_WHEN}, stop AS end_ns,
        (stop - start) / 1e6 AS duration_ms, continues AS open, unfinished, args::JSON AS args""",
    ),
    "marks": _EventTable(
        "i", "", f"pid AS process, tid, name, cat AS category, {_WHEN}, args::JSON AS args"
    ),
    "counters": _EventTable(
        "C",
        "i",
        f"""pid AS process, name, cat AS category, {_WHEN}, json_keys(args)[1] AS unit,
        TRY_CAST((args->>'$.*')[1] AS DOUBLE) AS value""",
    ),
    "samples": _EventTable(
        "P",
        "",
        f"""pid AS process, tid, args->>'track' AS track, {_WHEN}, args->>'state' AS state,
        (args->>'weight')::BIGINT / 1e3 AS weight_ms, args->>'stack_id' AS stack_id""",
    ),
}
_JOIN_COLUMNS = {"process", "stack_id"}  # by which the views add more
_PROCESSES = {
    "process": "BIGINT",
    "pid": "BIGINT",
    **dict.fromkeys(("name", "host", "command", "job"), "VARCHAR"),
    "rank": "BIGINT",
    "uuid": "VARCHAR",
    "gpus": "VARCHAR[]",
    "first_ns": "BIGINT",
    "last_ns": "BIGINT",
}
_FRAMES = {
    "stack_id": "VARCHAR",
    "depth": "BIGINT",
    "function": "VARCHAR",
    "file": "VARCHAR",
    "line": "BIGINT",
    "source": "VARCHAR",
}
_OF_PROCESS = "pid, host, job, rank"  # the columns that each event gets from its process
# Each stack's functions, and its innermost Python frame, or else its innermost native one.
_STACKS = """
CREATE VIEW stacks AS SELECT stack_id, list(function ORDER BY depth) AS stack, unnest(
    arg_max({'function': function, 'file': file, 'line': line}, depth + if(line IS NULL, 0, 1000)))
FROM frames GROUP BY stack_id
"""
TABLES = (*_EVENTS, "steps", "kernels", "processes", "frames")


def _insert(reader: Reader, table: str, columns: dict[str, str], rows: list[Any]) -> None:
    """Inserts rows as one JSON text, since DuckDB takes a millisecond for each that is bound."""
    shape = msgspec.json.encode([columns]).decode()
    text = msgspec.json.encode([dict(zip(columns, row, strict=True)) for row in rows]).decode()
    query = f"INSERT INTO {table} SELECT unnest(from_json($rows, '{shape}'), recursive := true)"
    reader.database.execute(query, {"rows": text})


def _rows_of(table: str, reader: Reader, words: set[str] | None) -> str:
    """The query for an event table. With `words`, a column that is not among them is null."""
    phases, _, columns = _EVENTS[table]
    rows = f"SELECT {columns} FROM events WHERE contains('{phases}', ph)"
    if words is None:
        return rows
    described = reader.database.execute(f"DESCRIBE {rows}").fetchall()
    needed = words | _JOIN_COLUMNS
    kept = (
        f'"{name}"' if name in needed else f'NULL::{kind} AS "{name}"'
        for name, kind, *_ in described
    )
    return f"SELECT {', '.join(kept)} FROM ({rows})"


def _fill(
    reader: Reader,
    catalog: Catalog,
    wanted: Collection[str],
    words: set[str] | None,
    on_file: Callable[[], None],
) -> None:
    """Creates the `wanted` tables of events, frames and processes in the reader's database."""
    database, known_stacks = reader.database, set[str]()
    for table, columns in (("processes", _PROCESSES), ("frames", _FRAMES)):
        database.execute(f"CREATE TABLE {table} ({', '.join(map(' '.join, columns.items()))})")
    processes = [
        (
            *(key, catalog.own_pids[key], p.name, p.host, p.command or None, p.job, p.rank),
            *(p.uuid, p.gpus, catalog.presence[key].first, catalog.presence[key].last),
        )
        for key, p in catalog.processes.items()
    ]
    _insert(reader, "processes", _PROCESSES, processes)
    events = [table for table in _EVENTS if table in wanted]
    phases = "".join(_EVENTS[table].phases + _EVENTS[table].more_phases for table in events)
    needs_traces = events or "frames" in wanted
    if needs_traces and (deleted := catalog.describe_deleted()):
        log.warning("%s; of that time there are only `steps` and `processes`", deleted)
    for index, _ in enumerate(reader.parts(phases) if needs_traces else ()):
        for table in events:
            into = f"INSERT INTO own_{table}" if index else f"CREATE TABLE own_{table} AS"
            database.execute(f"{into} {_rows_of(table, reader, words)}")
        if "frames" in wanted or "samples" in wanted:
            frames = [
                (key, depth, *frame[:3], frame.source and frame.source.line(frame.line or 0))
                for key, stack in reader.stacks.items()
                if key not in known_stacks
                for depth, frame in enumerate(stack.frames)
            ]
            known_stacks.update(reader.stacks)
            _insert(reader, "frames", _FRAMES, frames)
        on_file()
    database.execute(_STACKS)
    for table in events:
        stacks = ("LEFT JOIN stacks USING (stack_id)", ", function, file, line, stack")
        join, more = stacks if table == "samples" else ("", "")
        database.execute(
            f"CREATE VIEW {table} AS SELECT own.*{more}, {_OF_PROCESS} "
            f"FROM own_{table} AS own JOIN processes USING (process) {join}"
        )
    for table in ("events", "current", "held", "shared_seen", "last_values"):
        database.execute(f"DROP TABLE IF EXISTS {table}")


@contextmanager
def query(
    engine: QueryEngine, text: str, on_file: Callable[[], None]
) -> Iterator[tuple[list[str], Iterator[tuple[Any, ...]]]]:
    """Yields a query's column names and its rows. Only what it can read is loaded."""
    words = words_in(text)
    wanted = words.intersection(TABLES) or TABLES
    try:
        if not duckdb.extract_statements(text):
            raise UsageError("the query is empty; try: SELECT * FROM ranges LIMIT 5")
        with open_reader(engine.catalog) as reader:
            database = reader.database
            _fill(
                reader,
                engine.catalog,
                wanted,
                words if reads_only_named_columns(database, text) else None,
                on_file,
            )
            if "steps" in wanted:
                add_step_table(engine, database, _OF_PROCESS)
            if "kernels" in wanted:
                add_kernel_table(engine, database, _OF_PROCESS)
            result = database.execute(text)
            columns = result.description or []
            yield _distinct([column[0] for column in columns]), _rows(result, columns)
    except (duckdb.ProgrammingError, duckdb.DataError) as error:
        reason = " ".join(str(error).partition("\n\nLINE")[0].split())
        raise UsageError(f"{reason} (the tables are {', '.join(TABLES)})") from None
    except duckdb.Error as error:
        raise Error(" ".join(str(error).split())) from None


def _distinct(names: list[str]) -> list[str]:
    """Numbers repeated column names, since they become the keys of a row."""
    for index, name in enumerate(names):
        spare = (f"{name}_{number}" for number in itertools.count(1))
        if name in names[:index]:
            names[index] = next(each for each in spare if each not in names)
    return names


def _rows(result: duckdb.DuckDBPyConnection, columns: list[Any]) -> Iterator[tuple[Any, ...]]:
    is_json = [str(column[1]) == "JSON" for column in columns]
    while rows := result.fetchmany(10_000):
        for row in rows:
            pairs = zip(row, is_json, strict=True)
            yield tuple(msgspec.json.decode(v) if json and v else v for v, json in pairs)


def save_parquet(catalog: Catalog, output: Path, on_file: Callable[[], None]) -> None:
    """Writes all events as one table, with a column `kind`."""
    parts = (f"SELECT '{table[:-1]}' AS kind, * FROM {table}" for table in _EVENTS)
    with draft_of(output) as draft, open_reader(catalog) as reader:
        draft.touch()
        _fill(reader, catalog, _EVENTS, None, on_file)
        database = reader.database
        try:
            database.execute("SET preserve_insertion_order = false")
            database.sql(" UNION ALL BY NAME ".join(parts)).write_parquet(
                str(draft.absolute()), compression="zstd"
            )
        except duckdb.IOException as error:
            raise Error(f"cannot write {output}: {error}") from None
        draft.rename(output)
