"""Reads what is known of each process: its loops, its waits, and where it was at the end."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from profd.events import Ending, TrackKind
from profd.gpu_names import Work
from profd.stacks import Stack
from profd.summaries.merge import IS_FINISHED, Merge
from profd.summaries.names import STEPS, Scope, is_step_like
from profd.summaries.reading.loops import GPU_STEPS, Loop
from profd.summaries.reading.sampled_layers import plain_scope
from profd.summaries.reading.scopes import ScopeTree
from profd.summaries.tables import SpanRole, Window
from profd.trace.catalog import Catalog

_MIN_ITERATIONS = 8  # for a range that is not a step to be the main loop


@dataclass
class Wait:
    count: int = 0
    total: int = 0
    longest: int = 0

    @property
    def steady(self) -> int:
        """The total without the longest, which is start-up or a slow step."""
        return self.total - self.longest


class GpuTimes(NamedTuple):
    """What a process's CUDA events tell, in ns."""

    dry: int = 0
    dry_while_launching: int = 0  # within a model's forward or backward, or the optimizer
    backward: int = 0
    dry_in_backward: int = 0


class Launches(NamedTuple):
    """When a process launched NCCL's calls."""

    calls: int = 0
    first: int = 0
    last: int = 0
    longest_gap: int = 0


class LastSample(NamedTuple):
    at: int
    is_running: bool
    stack: Stack


class Mark(NamedTuple):
    """The last mark of one name, and how many there were."""

    at: int
    args: dict[str, Any]
    stack: Stack | None
    times: int


class Stall(NamedTuple):
    """A time in which an event loop was held up. See the table `stalls`."""

    stack: Stack | None
    other_stack: Stack | None
    pid: int
    tid: int
    start: int
    stop: int
    tasks: int
    delayed: int
    is_running: bool
    is_one_call: bool
    has_full_gc: bool
    is_startup: bool

    @property
    def duration(self) -> int:
        return self.stop - self.start


@dataclass
class Span:
    """One range: one that is open, unfinished or failed, or the last to finish."""

    pid: int
    id: int
    began: int  # even if that was before the window
    stop: int
    tid: int
    track: int
    track_kind: int  # a TrackKind
    is_unfinished: bool
    progress: int  # when something last began or ended in it
    path: Scope
    args: dict[str, Any]

    @property
    def key(self) -> tuple[int, int, int]:
        return self.pid, self.id, self.began

    @property
    def silence(self) -> int:
        return self.stop - self.progress

    @property
    def is_on_thread(self) -> bool:
        return self.track_kind == TrackKind.THREAD

    @property
    def work(self) -> Work:
        return self.path[-1].work

    @property
    def is_step(self) -> bool:
        return self.path[-1].category == "step"


@dataclass
class ProcessSummary:
    gpus: set[int] = field(default_factory=set)  # their pids on the joined timeline
    loops: dict[str, Loop] = field(default_factory=dict)
    phases: Counter[str] = field(default_factory=Counter)  # ns, from `startup_end` on
    startup_end: int | None = None  # None if it took no step, or the window began after its first
    for_data: dict[tuple[int, str], Wait] = field(default_factory=dict)  # by thread and name
    for_others: Wait = field(default_factory=Wait)
    gpu: GpuTimes = field(default_factory=GpuTimes)
    launches: Launches = field(default_factory=Launches)
    marks: dict[str, Mark] = field(default_factory=dict)  # profd's own
    last_samples: dict[int, LastSample] = field(default_factory=dict)  # by thread
    failures: list[Span] = field(default_factory=list)  # in the order in which they ended
    unended: list[Span] = field(default_factory=list)
    last_range: Span | None = None
    stalls: list[Stall] = field(default_factory=list)  # in order
    captures: list[Window] = field(default_factory=list)  # when its kernels were being captured
    attempt: int = 0  # how many processes had its rank before it
    collectives: int = 0
    entered: dict[str, int] = field(default_factory=dict)  # the last collective of each channel

    @property
    def gpu_steps(self) -> Loop | None:
        """Its steps as long as they lasted on the GPU, if that is known of most of them."""
        on_gpu, on_cpu = self.loops.get(GPU_STEPS), self.loops.get(STEPS)
        return on_gpu if on_gpu and on_cpu and 2 * on_gpu.count >= on_cpu.count else None

    @property
    def gpu_backlog(self) -> float:
        """How long its GPU may need for the steps that were launched, and not yet seen to end."""
        on_gpu, on_cpu = self.loops.get(GPU_STEPS), self.loops.get(STEPS)
        if not on_gpu or not on_cpu:
            return 0
        usual = on_gpu.timing.quantile(0.9) if on_gpu.timing.count else on_gpu.last.duration
        return max(on_cpu.last.number - on_gpu.last.number + 1, 1) * usual

    @property
    def main_loop(self) -> Loop | None:
        def merit(loop: Loop) -> tuple[bool, bool, float]:
            return loop.name == STEPS, is_step_like(loop.name), loop.timing.total

        on_cpu = (loop for key, loop in self.loops.items() if key != GPU_STEPS)
        regular = (each for each in on_cpu if each.count >= _MIN_ITERATIONS or each.name == STEPS)
        return self.gpu_steps or max(regular, key=merit, default=None)

    @property
    def steps(self) -> Loop | None:
        """Its main loop, if that is one of training steps."""
        loop = self.main_loop
        return loop if loop and is_step_like(loop.name) else None

    @property
    def first_step_at(self) -> int | None:
        """When its first step began, even if that has not ended."""
        starts = [span.began for span in self.unended if span.is_step]
        if steps := self.steps:
            starts.append(self.loops[steps.name].first.start)
        return min(starts, default=None)


Processes = defaultdict[int, ProcessSummary]


def add_work(merge: Merge, catalog: Catalog, processes: Processes) -> None:
    """Adds their GPUs, waits and collectives."""
    gpus = {process.uuid: pid for pid, process in catalog.processes.items() if process.uuid}
    for pid, uuid in merge.rows(merge.gpus):
        if uuid in gpus:
            processes[pid].gpus.add(gpus[uuid])
    for pid, for_ranks, tid, name, *figures in merge.rows(f"{merge.waits} ORDER BY ALL"):
        if for_ranks:
            processes[pid].for_others = Wait(*figures)
        else:
            processes[pid].for_data[tid, name] = Wait(*figures)
    for pid, *figures in merge.rows(merge.gpu_work):
        processes[pid].gpu = GpuTimes(*figures)
    for pid, *figures in merge.rows(merge.launches):
        processes[pid].launches = Launches(*figures)
    for pid, channel, sequence, _ in merge.rows(merge.channels):
        processes[pid].entered[channel] = sequence
    for pid, calls in merge.rows(
        f"SELECT process, sum(calls) FROM ({merge.collectives}) GROUP BY 1"
    ):
        processes[pid].collectives = calls


def add_phases(merge: Merge, catalog: Catalog, processes: Processes) -> None:
    """Adds the processes' start-up and phases. Their loops and spans must be known already."""
    for pid, process in processes.items():
        first = process.steps and process.steps.first
        is_first_of_all = first and first.track_kind == TrackKind.OWN and first.number <= 1
        if is_first_of_all or merge.windows.events[pid][0] <= catalog.presence[pid].first:
            process.startup_end = process.first_step_at
    firsts = [(pid, each.startup_end) for pid, each in processes.items() if each.startup_end]
    merge.register("first_steps", "process first_step", firsts)
    for pid, phase, total in merge.rows(f"""
        SELECT process, name, sum(total) FROM ({merge.phases}) LEFT JOIN first_steps USING (process)
        WHERE first_step IS NULL OR stop > first_step GROUP BY ALL"""):
        processes[pid].phases[phase] = total


def add_spans(merge: Merge, tree: ScopeTree, processes: Processes) -> None:
    rows = merge.rows(f"""
        SELECT role, scope, args, process, id, start, stop, tid, track, track_kind,
            ending = {Ending.UNFINISHED:d}, progress
        FROM ({merge.spans(f"NOT {IS_FINISHED}")}) ORDER BY stop, start DESC, id""")
    for role, scope, args, *fields in rows:
        span = Span(*fields, path=plain_scope(tree[scope]), args=msgspec.json.decode(args))  # type: ignore[misc]
        if role == SpanRole.LATEST:
            processes[span.pid].last_range = span
        elif role == SpanRole.FAILURE:
            processes[span.pid].failures.append(span)
        else:
            processes[span.pid].unended.append(span)
    for process in processes.values():
        process.unended.sort(key=lambda span: (span.began, span.id))
