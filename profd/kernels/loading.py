"""Reads the kernels in the selected traces, with the ranges and samples around them."""

import logging
from collections import defaultdict
from dataclasses import replace
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from profd.events import Batch, Ending, Kind
from profd.gpu_names import CUDA_CALLS, GPU_RECORDS
from profd.kernels.profile import Args, Profile, profiles_in
from profd.stacks import Sample
from profd.summaries.building.collected import CollectedRanges
from profd.summaries.building.name_table import NameTable
from profd.summaries.building.options import ALL_TIME, Options
from profd.summaries.building.ranges import Ranges
from profd.summaries.engine import QueryEngine
from profd.summaries.tables import Window, run_starts, take
from profd.text import count
from profd.trace.batches import read_batches
from profd.trace.catalog import Catalog, TraceFile
from profd.trace.loader import Loader, open_loader

log = logging.getLogger(__name__)

MAX_KERNELS = 2_000_000  # in one command, which takes about a minute and 1 GB for them
_decode_args = msgspec.json.Decoder(Args).decode
_loaded: WeakKeyDictionary[QueryEngine, list[Profile]] = WeakKeyDictionary()


class _Collected:
    """One process's events, on the joined timeline."""

    def __init__(self) -> None:
        self.args: dict[int, Args] = {}  # of its kernels and CUDA calls, by their ids
        self.samples: list[Sample] = []
        self._read: set[str] = set()  # the ids of traces
        self._waits: set[Window] = set()  # from a launch until the trace with its kernel began
        self._names = NameTable()
        self._ranges = CollectedRanges(self._names, Options())

    def add(self, batch: Batch, file: TraceFile) -> None:
        kinds, shift = batch.rows["kind"], file.shift
        self._read.add(file.id)
        if kinds[0] == Kind.SAMPLE:
            self.samples += (each._replace(at=each.at + shift) for each in batch.samples())
        if not len(ranges := replace(batch[kinds == Kind.RANGE], rotation_boundary=0)):
            return
        ranges.rows["start"] += shift
        ranges.rows["end"] += shift
        self._ranges.add(ranges)
        has_args = np.array([each.category in GPU_RECORDS + CUDA_CALLS for each in batch.labels])
        rows = ranges.rows[has_args[ranges.rows["label"]]]
        if len(rows):
            self._waits.add((int(rows["start"].min()), file.opened))
        for number, details in rows[["id", "details"]].tolist():
            try:
                self.args[number] = _decode_args(b"{%b}" % batch.details[details].args[1:])
            except ValueError:
                log.warning(
                    "left out a kernel or a call whose device, stream or the like is no number"
                )

    def lacks_launchers_in(self, file: TraceFile, own_pid: int) -> bool:
        """Whether an unread trace may have the ranges that launched these kernels.

        Kernels are written when their capture ends, which may be several traces after it began.
        """
        last = file.presence(own_pid).last
        is_between = (launched < last and file.opened < until for launched, until in self._waits)
        return file.id not in self._read and any(is_between)

    def ranges(self) -> Ranges:
        """Returns the nested ranges. Of a range in several traces, the last fragment is kept."""
        rows = self._ranges.table()
        order = np.lexsort((-rows["stop"], rows["ending"] == Ending.CONTINUES, rows["id"]))
        kept = np.sort(order[run_starts(rows["id"][order])])
        return Ranges(take(rows, kept), self._names, Options(), opened=ALL_TIME[0])


def _kernels_in(file: TraceFile) -> int:
    return sum(file.manifest.presence[pid].kernels for pid in file.pids)


def has_kernels(catalog: Catalog) -> bool:
    return any(file.has_detail and _kernels_in(file) for file in catalog.files)


def _latest_with_kernels(catalog: Catalog) -> list[TraceFile]:
    chosen, total, left_out = [], 0, 0
    for file in filter(_kernels_in, reversed(catalog.files)):
        if not file.has_detail:
            log.warning("the traces of an earlier capture have been deleted, and its kernels too")
        elif total < MAX_KERNELS:
            chosen.append(file)
            total += _kernels_in(file)
        else:
            left_out += _kernels_in(file)
    if left_out:
        log.warning("left out %s; --until or --rank picks others", count(left_out, "older kernel"))
    return chosen


def _read(
    loader: Loader, file: TraceFile, pids: dict[int, int], into: dict[int, _Collected]
) -> None:
    for batch in read_batches(loader, replace(file, pids=pids)) if pids else ():
        into[pids[batch.process.pid]].add(batch, file)


def _load(engine: QueryEngine) -> list[Profile]:
    catalog = engine.catalog
    if not (files := _latest_with_kernels(catalog)):
        return []
    found: defaultdict[int, _Collected] = defaultdict(_Collected)
    with open_loader() as loader:
        for file in files:
            pids = {own: pid for own, pid in file.pids.items() if file.presence(own).kernels}
            _read(loader, file, pids, found)
        for file in (each for each in catalog.files if each.has_detail):
            pids = {
                own: pid
                for own, pid in file.pids.items()
                if pid in found and found[pid].lacks_launchers_in(file, own)
            }
            _read(loader, file, pids, found)
    profiles = [
        profile
        for pid, each in found.items()
        for profile in profiles_in(
            pid, each.ranges(), each.args, each.samples, engine.windows.events[pid]
        )
    ]
    return sorted(profiles, key=lambda each: (catalog.processes[each.pid].rank or 0, each.window))


def profiles_of(engine: QueryEngine) -> list[Profile]:
    """Returns the captures by rank and then by time. They are read once for each engine."""
    if engine not in _loaded:
        _loaded[engine] = _load(engine)
    return _loaded[engine]
