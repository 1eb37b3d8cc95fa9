"""Builds the summary of one trace, whether the daemon is writing it or a reader has loaded it."""

from dataclasses import dataclass

import numpy as np
import numpy.ma  # else np.unique imports it, when the daemon may have no descriptor left

from profd.events import Batch, Kind
from profd.stacks import Stack
from profd.summaries.building import name_table
from profd.summaries.building.collected import CollectedRanges
from profd.summaries.building.counters import CollectedCounters, Counter, write_counters
from profd.summaries.building.gpu_use import Gpus
from profd.summaries.building.marks import CollectedMarks
from profd.summaries.building.name_table import NameTable
from profd.summaries.building.options import Options
from profd.summaries.building.phases import Phases, times_on_cpu, times_on_gpu
from profd.summaries.building.ranges import NO_ROWS, Ranges
from profd.summaries.building.samples import CollectedSamples
from profd.summaries.building.spans import write_spans
from profd.summaries.building.stalls import write_stalls
from profd.summaries.building.step_figures import StepFigures
from profd.summaries.building.steps import LoopWriter, find_loops
from profd.summaries.building.totals import write_totals
from profd.summaries.building.waits import Waits
from profd.summaries.file import Covered, Index
from profd.summaries.tables import StepKind, Tables, TableSet, take
from profd.trace.code_table import CodeTable

_NAME_BYTES = 500  # about what the NameTable needs for each name
_PROCESS_BYTES = 4000  # and what a process needs before its first event


@dataclass(frozen=True)
class BuiltSummary:
    """A summary that has not been written yet."""

    index: Index
    tables: Tables


class _Collected:
    """The events of one process."""

    def __init__(self, names: NameTable, options: Options) -> None:
        self.ranges = CollectedRanges(names, options)
        self.counters = CollectedCounters()
        self.marks = CollectedMarks(options.window, self.counters)
        self.samples = CollectedSamples(options)

    @property
    def size(self) -> int:
        return self.ranges.size + self.counters.size + self.samples.size

    def add(self, batch: Batch) -> None:
        kinds = batch.rows["kind"]
        if not kinds.any():
            self.ranges.add(batch)
            return
        present = np.flatnonzero(np.bincount(kinds)).tolist()
        by_kind = self.ranges, self.marks, self.counters, self.samples
        for kind in present:
            if kind != Kind.EXIT:  # the manifest has those
                by_kind[kind].add(batch[kinds == kind] if len(present) > 1 else batch)


class SummaryBuilder:
    """Give it every batch of one trace, and then call `finish`. One thread at a time may use it."""

    def __init__(self, options: Options | None = None) -> None:
        self._options = options or Options()
        self._names = NameTable()
        self._processes: dict[int, _Collected] = {}
        self._events_size = 0

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        overhead = len(self._names) * _NAME_BYTES + len(self._processes) * _PROCESS_BYTES
        return self._events_size + overhead

    def add(self, batch: Batch) -> None:
        if not len(batch):
            return
        if not (events := self._processes.get(batch.process.pid)):
            events = self._processes[batch.process.pid] = _Collected(self._names, self._options)
        before = events.size
        events.add(batch)
        self._events_size += events.size - before
        if len(self._names) > 2 * name_table.MAX_NAMES:
            self._drop_smallest_names()

    def _drop_smallest_names(self) -> None:
        totals = np.zeros(len(self._names))
        collected = [each.ranges for each in self._processes.values() if each.ranges.count]
        for ranges in collected:
            durations = (ranges.column("stop") - ranges.column("start")).astype(np.float64)
            np.add.at(totals, ranges.column("name"), durations)
        renumbered = self._names.keep_largest(totals, self._options.wanted)
        for ranges in collected:
            names = ranges.column("name")
            names[:] = renumbered.take(names)

    def finish(self, trace: Covered) -> BuiltSummary:
        """Returns the summary. The builder cannot be used after this."""
        if len(self._names) > name_table.MAX_NAMES + 1:
            self._drop_smallest_names()
        manifest, base, options = trace.manifest, trace.header.profd.monotonic_ns, self._options
        pids = [
            pid for pid in self._processes if pid in manifest.presence and pid in manifest.processes
        ]
        opened, end = base + trace.header.profd.opened_ns, base + manifest.span()[1]
        counters = {pid: self._processes[pid].counters.by_name(end) for pid in pids}
        gpus = Gpus(counters, manifest, base)
        has_dropped_names = self._names.has_dropped_names

        tables = TableSet()
        stacks = self._names.write(tables)
        for pid in pids:
            process, events = manifest.processes[pid], self._processes.pop(pid)
            has_dropped_names |= events.counters.has_dropped_names
            window = options.window if process.is_program else options.host_window
            write_counters(tables, pid, counters[pid], window)
            tables.add_rows(
                "gpus", [(pid, manifest.processes[gpu].uuid) for gpu in gpus.used_by(pid)]
            )
            events.ranges.collectives.write(tables, pid, process.rank)
            within = outside = NO_ROWS, NO_ROWS
            ranges = None
            if events.ranges.count:
                ranges = Ranges(events.ranges.table(), self._names, options, opened)
                within = ranges.time_of(ranges.named(options.within) if options.within else NO_ROWS)
                outside = ranges.left_out
                if len(ranges):
                    _write_ranges(tables, pid, events, ranges, counters[pid], gpus, options)
            stacks += events.samples.write(tables, pid, within if options.within else None, outside)
            stacks += events.marks.write(tables, pid)
            stacks += write_stalls(tables, pid, events.marks.stalls, events.samples, ranges)
        write_code(tables, stacks)

        built = tables.tables()
        if scopes := built.get("scopes"):
            built["scopes"] = take(
                scopes, np.sort(np.unique(scopes["scope"], return_index=True)[1])
            )
        grouped = built.get("step_histograms")
        has_grouped_steps = bool(grouped and (grouped["kind"] == StepKind.STEP.value).any())
        return BuiltSummary(Index([trace], has_dropped_names, has_grouped_steps), built)


def _write_ranges(
    tables: TableSet,
    pid: int,
    events: _Collected,
    ranges: Ranges,
    counters: dict[str, Counter],
    gpus: Gpus,
    options: Options,
) -> None:
    own_gpus, has_dry_time = gpus.of_process(pid), events.ranges.has_dry_time
    tables.add_table("scopes", ranges.scope_table)
    write_totals(tables, pid, ranges, own_gpus)
    write_spans(tables, pid, ranges, events.ranges.args())

    loops = find_loops(ranges)
    cpu_loops = [each for each in loops if each.kind is not StepKind.GPU]
    tids = [int(ranges.rows["tid"][each.rows[-1]]) for each in cpu_loops]
    main_tid = tids[0] if tids else pid
    waits = Waits(ranges, has_dry_time, main_tid)
    waits.write(tables, pid, set(tids))

    times = times_on_cpu(ranges, main_tid, waits.for_ranks)
    on_cpu = Phases(times)
    on_gpu = Phases(times_on_gpu(ranges, times)) if has_dry_time else on_cpu
    # What came before the first step may be start-up, so it has rows of its own.
    firsts = [each.rows[0] for each in cpu_loops if each.kind is not StepKind.REPEATED]
    edges = ranges.start.min(), *ranges.start[firsts], ranges.stop.max()
    on_gpu.write(tables, pid, sorted(map(int, edges)))

    figures = StepFigures(ranges, counters, events.marks.skips)
    writer = LoopWriter(pid, ranges, main_tid, on_cpu, on_gpu, figures, own_gpus)
    for loop in loops:
        writer.write(tables, loop, options.keeps_every_step)


def write_code(tables: TableSet, stacks: list[Stack]) -> None:
    """Fills the table `code`, with the line in which a trace would have these stacks."""
    code = CodeTable()
    for stack in stacks:
        code.add(stack)
    if line := code.line():
        tables.add_rows("code", [(line.decode(),)])
