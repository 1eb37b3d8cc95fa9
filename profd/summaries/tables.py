"""The tables of a summary, and their form in memory: a NumPy array for each column.

These are stored data, so any change to them needs a new `file.FORMAT`, and a way to read the old.
Times are ns of the traces' monotonic clock. docs/summaries.md says what each column means.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profd import evidence

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Table = dict[str, NDArray[Any]]
Tables = dict[str, Table]
Window = tuple[int, int]  # from and until, in ns

NO_SCOPE = 0  # the parent of an outermost scope
UNKNOWN = -1  # in a column of numbers that are never negative

GPU_SUMS = ("gpu_time", "gpu_observed", "gpu_busy", "gpu_metered", "gpu_energy")
GPU_MAXIMA = ("gpu_resolution", "gpu_is_shared")
NOT_TRAINING = ("checkpoint", "compile", "evaluation")
# Time that is in two of these counts for the earlier. An optimizer may call the model itself.
PHASES = (*NOT_TRAINING, "communication", "gc", "data", "backward", "forward", "optimizer")
INFERRED_WORK = (evidence.INPUT_SAMPLES, evidence.INPUT_TOKENS, evidence.INPUT_SIZE)
WORK = (*evidence.WORK_ARGS, *INFERRED_WORK)
STEP_FIGURES = (*PHASES, "dry", "cpu_time", "run_queue", "skipped", *WORK)  # what diagnosis reads
STEP_SUMS = ("in_children", *STEP_FIGURES, *GPU_SUMS)
STEP_MAXIMA = ("memory", *GPU_MAXIMA)


class StepKind(str, Enum):
    STEP = "step"  # a range of the category `step`
    GPU = "gpu"  # the same step, for as long as it lasted on the GPU
    NAMED = "named"  # a range with a name like `iteration 7`
    REPEATED = "repeated"  # one of the largest ranges of a process that has none of the above


class SpanRole(str, Enum):
    """Why a range has a row of its own."""

    PIECE = "piece"  # other traces may have more of it, so `ranges` does not count it
    FAILURE = "failure"  # it is among the last that an exception ended
    LATEST = "latest"  # it is the last that its process finished


def _columns(*groups: str | Sequence[str]) -> dict[str, str]:
    """Column types by name, from words such as `name:VARCHAR`. The default type is BIGINT."""
    words = (word for each in groups for word in (each.split() if isinstance(each, str) else each))
    return {name: kind or "BIGINT" for name, _, kind in (word.partition(":") for word in words)}


SCHEMA = {
    "names": _columns(
        "name_id name:VARCHAR category:VARCHAR domain:VARCHAR op:VARCHAR",
        "parameters call_site:VARCHAR",
    ),
    "scopes": _columns("scope parent name_id"),
    "ranges": _columns(
        "process scope calls total in_children shortest longest", GPU_SUMS, GPU_MAXIMA
    ),
    "histograms": _columns("process scope bucket calls"),
    "spans": _columns(
        "process role:VARCHAR id start stop earlier ending tid track track_kind",
        "scope outer_scope step_scope step_start progress args:VARCHAR",
    ),
    "steps": _columns(
        "process kind:VARCHAR name:VARCHAR number start duration calls gaps is_piece:BOOLEAN",
        "tid track track_kind",
        [f"{each}:DOUBLE" if each in evidence.WORK_ARGS else each for each in STEP_SUMS],
        STEP_MAXIMA,
    ),
    "phases": _columns("process name:VARCHAR start stop total"),
    "step_histograms": _columns("process kind:VARCHAR name:VARCHAR bucket calls"),
    "waits": _columns("process for_ranks:BOOLEAN tid name:VARCHAR calls total longest"),
    "gpu_work": _columns("process dry dry_while_launching backward dry_in_backward"),
    "launches": _columns("process calls start stop longest_gap"),
    "gpus": _columns("process uuid:VARCHAR"),
    "collectives": _columns("process channel:VARCHAR sequence width calls total start"),
    "channels": _columns("process channel:VARCHAR sequence start"),
    "samples": _columns(
        "process tid stack:VARCHAR is_running:BOOLEAN is_runnable:BOOLEAN start stop weight"
    ),
    "last_samples": _columns("process tid stack:VARCHAR is_running:BOOLEAN start has_line:BOOLEAN"),
    "counters": _columns(
        "process name:VARCHAR unit:VARCHAR start stop readings known",
        "area:DOUBLE lowest:DOUBLE highest:DOUBLE latest:DOUBLE",
    ),
    "marks": _columns(
        "process name:VARCHAR category:VARCHAR is_profds:BOOLEAN start times",
        "args:VARCHAR stack:VARCHAR",
    ),
    "stalls": _columns(
        "process tid start stop stack:VARCHAR other_stack:VARCHAR tasks delayed",
        "is_running:BOOLEAN is_one_call:BOOLEAN has_full_gc:BOOLEAN is_startup:BOOLEAN",
    ),
    "code": _columns("line:VARCHAR"),
}
DTYPES: dict[str, Any] = {
    "BIGINT": np.int64,
    "DOUBLE": np.float64,
    "BOOLEAN": np.bool_,
    "VARCHAR": object,
}


class TableSet:
    """Collects the rows of a summary's tables, a part at a time."""

    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[int, dict[str, Any]]]] = {name: [] for name in SCHEMA}

    def add(self, table: str, count: int, /, **columns: Any) -> None:
        """Adds `count` rows. A column may be one value for them all. A missing one is 0."""
        assert columns.keys() <= SCHEMA[table].keys()
        if count:
            self._parts[table].append((count, columns))

    def add_table(self, name: str, table: Table) -> None:
        self.add(name, length(table), **table)

    def add_rows(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        """Adds rows that have every column, in the schema's order."""
        if rows:
            columns = zip(SCHEMA[table], zip(*rows, strict=True), strict=True)
            self.add(table, len(rows), **dict(columns))

    def table(self, name: str) -> Table:
        parts = self._parts[name]
        total = sum(count for count, _ in parts)
        table = {column: np.zeros(total, DTYPES[kind]) for column, kind in SCHEMA[name].items()}
        first = 0
        for count, columns in parts:
            for column, values in columns.items():
                table[column][first : first + count] = values
            first += count
        return table

    def tables(self) -> Tables:
        """Returns those that have rows."""
        return {name: self.table(name) for name, parts in self._parts.items() if parts}


def length(table: Table) -> int:
    return len(next(iter(table.values())))


def take(table: Table, rows: slice | NDArray[Any]) -> Table:
    return {name: column[rows] for name, column in table.items()}


def run_starts(*columns: NDArray[Any]) -> Integers:
    """Returns the first row of each stretch over which all the columns stay the same."""
    is_first = np.zeros(len(columns[0]), bool)
    is_first[:1] = True
    for column in columns:
        is_first[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(is_first)


def runs(*columns: NDArray[Any]) -> list[slice]:
    """As `run_starts`, but returns the stretches."""
    edges = [*run_starts(*columns).tolist(), len(columns[0])]
    return list(map(slice, edges, edges[1:]))


def reduce_runs(
    table: Table, starts: Integers, sums: Iterable[str] = (), maxima: Iterable[str] = ()
) -> Table:
    """Makes one row of each run. The columns that are not named keep their first row's value."""
    reduced = take(table, starts)
    for names, operation in (sums, np.add), (maxima, np.maximum):
        for name in names:
            reduced[name] = operation.reduceat(table[name], starts)
    return reduced
