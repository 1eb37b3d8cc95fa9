"""Keeps one process's ranges as columns until their trace is finished.

A range ends before the one around it does, so its scope is not known until then. This runs on the
daemon's hot path: Python touches only the rows whose args the summary needs.
"""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profd.events import Batch, Ending
from profd.evidence import WORK_ARGS
from profd.summaries.building.args import amount, parse_args, whole_number
from profd.summaries.building.collectives import CollectiveCalls
from profd.summaries.building.name_table import NameTable
from profd.summaries.building.options import Options
from profd.summaries.names import Role
from profd.summaries.servers import is_untimed
from profd.summaries.tables import UNKNOWN, Integers, Table

MAX_FAILURES = 64  # of one process; the last are kept
_DTYPES: dict[str, Any] = {
    "start": np.int64,
    "stop": np.int64,
    "id": np.int64,
    "name": np.int32,  # a number in the NameTable
    "tid": np.uint32,
    "task": np.uint32,
    "track_kind": np.uint8,
    "ending": np.uint8,
}
_FIELDS_OF_ROW = {"stop": "end", "track_kind": "track"}  # where a batch has another name for it
# Columns in which few rows differ from these values, so that only those rows are stored.
_DEFAULTS: dict[str, Any] = {
    "earlier": 0,  # the part of its time that is in earlier traces
    "number": UNKNOWN,  # of a step
    **dict.fromkeys(WORK_ARGS, 0.0),  # of a step
    "is_queued": False,  # it is a call that ran on a GPU
    "is_untimed": False,  # it is a request that says nothing of its server's speed
}
_NEEDS_ARGS = (Role.STEP | Role.NUMBERED_CALL | Role.ON_GPU | Role.REQUEST).value
_ROW_BYTES = sum(np.dtype(each).itemsize for each in _DTYPES.values())
_CAPACITIES = (64, 4096, 32_768, 131_072, 1 << 20)  # rows; the last is enough for a full trace
_OBJECT_BYTES = 200  # about what Python needs to keep one range's args


class CollectedRanges:
    def __init__(self, names: NameTable, options: Options) -> None:
        self.count = 0
        self.size = 0  # about how many bytes it holds
        self.has_dry_time = False  # whether its GPU's ranges say for how long the GPU ran dry
        self.collectives = CollectiveCalls(options.window)
        self._names = names
        self._window = options.window
        self._columns = {name: np.zeros(0, kind) for name, kind in _DTYPES.items()}
        self._sparse: dict[str, list[tuple[Integers, Any]]] = {name: [] for name in _DEFAULTS}
        # Args by the range's id and start, of those that did not finish well.
        self._unfinished_args: dict[tuple[int, int], bytes] = {}
        self._failed_args: deque[tuple[tuple[int, int], bytes]] = deque(maxlen=MAX_FAILURES)

    def add(self, batch: Batch) -> None:
        """Takes a batch that has only ranges."""
        end = self.count + len(batch)
        if end > len(self._columns["id"]):
            self._grow(end)
        new = {name: column[self.count : end] for name, column in self._columns.items()}
        new["name"][:] = names = self._names.number(batch)
        for name in "start", "stop", "id", "tid":
            new[name][:] = batch.rows[_FIELDS_OF_ROW.get(name, name)]
        for name in "task", "track_kind", "ending":  # these are often all 0
            if np.count_nonzero(values := batch.rows[_FIELDS_OF_ROW.get(name, name)]):
                new[name][:] = values

        boundary = batch.rotation_boundary
        if new["start"].min() < boundary:
            crossing = np.flatnonzero((new["start"] < boundary) & (new["stop"] > boundary))
            # As in the trace, each level begins 1 ns later.
            edges = batch.rows["depth"][crossing].astype(np.int64) + boundary
            self._set(
                "earlier", crossing, edges.clip(max=new["stop"][crossing]) - new["start"][crossing]
            )
        if len(batch.details) > 1:
            self._read_args(batch, names)
            self._keep_args(batch, new)
        self.count = end
        self.size += len(batch) * _ROW_BYTES

    def _grow(self, needed: int) -> None:
        """Takes large steps, since copying costs time and unused pages cost nothing."""
        capacity = next((each for each in _CAPACITIES if each >= needed), 2 * needed)
        for name, old in self._columns.items():
            self._columns[name] = np.zeros(capacity, old.dtype)
            if (used := old[: self.count]).any():
                self._columns[name][: self.count] = used

    def _set(self, column: str, rows: Integers, values: Any) -> None:
        if len(rows):
            self._sparse[column].append((self.count + rows, values))
            self.size += 2 * rows.nbytes

    def _read_args(self, batch: Batch, names: NDArray[np.int32]) -> None:
        roles = self._names.roles.take(names)
        if not (roles & _NEEDS_ARGS).any():
            return

        def having(role: Role) -> tuple[Integers, list[bytes]]:
            rows = np.flatnonzero(roles & role.value)
            return rows, [batch.details[each].args for each in batch.rows["details"][rows].tolist()]

        rows, texts = having(Role.STEP | Role.GPU_STEP)
        args = list(map(parse_args, texts))
        self._set("number", rows, np.array([whole_number(each.get("step")) for each in args]))
        for name in WORK_ARGS:
            if any(name in each for each in args):
                self._set(name, rows, np.array([amount(each.get(name)) for each in args]))

        if not self.has_dry_time:
            self.has_dry_time = any(b'"dry_ms":' in text for text in having(Role.ON_GPU)[1])

        rows, texts = having(Role.REQUEST)
        if untimed := set(filter(is_untimed, set(texts))):
            self._set("is_untimed", rows[[text in untimed for text in texts]], True)

        rows, texts = having(Role.NUMBERED_CALL)
        if len(rows):
            args = list(map(parse_args, texts))
            self._set("is_queued", rows[["queued_ms" in each for each in args]], True)
            self.size += self.collectives.add(batch[rows], args)

    def _keep_args(self, batch: Batch, new: Table) -> None:
        def keyed_args(rows: Integers) -> list[tuple[tuple[int, int], bytes]]:
            fields = batch.rows[["id", "start", "details"]][rows].tolist()
            return [((id, start), batch.details[details].args) for id, start, details in fields]

        endings = new["ending"].copy()
        endings[new["stop"] > self._window[1]] = Ending.CONTINUES
        if endings.any():
            is_failed = endings == Ending.FAILED.value
            self._failed_args += keyed_args(np.flatnonzero(is_failed)[-MAX_FAILURES:])
            unfinished = keyed_args(np.flatnonzero((endings != 0) & ~is_failed))
            self._unfinished_args.update(unfinished)
            self.size += sum(len(args) + _OBJECT_BYTES for _, args in unfinished)

    def args(self) -> dict[tuple[int, int], bytes]:
        """The args of the unfinished and the last failed ranges, by their id and start."""
        return dict(self._failed_args) | self._unfinished_args

    def column(self, name: str) -> NDArray[Any]:
        """Returns a view of a column, which is valid until the next batch is added."""
        if name in _DTYPES:
            return self._columns[name][: self.count]
        column = np.broadcast_to(_DEFAULTS[name], self.count)
        if self._sparse[name]:
            column = column.copy() if _DEFAULTS[name] else np.zeros(self.count, column.dtype)
            for rows, values in self._sparse[name]:
                column[rows] = values
        return column

    def table(self) -> Table:
        return {name: self.column(name) for name in (*_DTYPES, *_DEFAULTS)}
