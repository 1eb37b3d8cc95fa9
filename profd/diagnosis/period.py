"""Some steps of one process, as one side of a comparison. All its times are ns for each step."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profd.diagnosis.job import MAX_DETAIL, Job
from profd.events import TrackKind
from profd.gpu_names import Work
from profd.stacks import Stack, ThreadState
from profd.summaries.building.options import Options
from profd.summaries.names import Name, is_step_like, loop_name
from profd.summaries.reading.loops import Iteration, Loop
from profd.summaries.reading.sampled_layers import Sampling, without_layers
from profd.summaries.reading.scopes import Scopes, by_name
from profd.summaries.reading.summary import Summary
from profd.summaries.tables import STEP_FIGURES, Integers, Window
from profd.summaries.timing import Timing

Weights = dict[Stack, float]


@dataclass
class Period:
    job: Job
    pid: int
    window: Window  # the part that is looked at closely
    steps: float  # in that window
    figures: dict[str, float]  # `training` and STEP_FIGURES
    is_one_step: bool = False
    is_all_time: bool = False  # then the summaries have its ranges, even with no traces
    track: int | None = None  # a task's
    tid: int = 0  # 0 for that of the process's main loop

    @classmethod
    def of_step(cls, job: Job, pid: int, step: Iteration) -> "Period":
        track = step.track if step.track_kind == TrackKind.TASK else None
        return cls(job, pid, (step.start, step.end), 1, step.figures, True, False, track, step.tid)

    @classmethod
    def of_blocks(cls, job: Job, pid: int, loop: Loop, rows: Integers) -> "Period":
        blocks = loop.blocks
        calls = blocks["calls"][rows].sum()
        figures = {
            name: float(blocks[name][rows].sum() / calls) for name in ("training", *STEP_FIGURES)
        }
        window = int(blocks["start"][rows[0]]), int(blocks["stop"][rows[-1]])
        recent = max(window[0], window[1] - MAX_DETAIL), window[1]
        if job.engine.has_detail([pid], recent):
            window = recent
        ends, counts = np.append(blocks["start"][0], blocks["stop"]), blocks["calls"].cumsum()
        first, last = np.interp(np.subtract(window, ends[0]), ends - ends[0], np.append(0, counts))
        return cls(job, pid, window, max(float(last - first), 1e-3), figures)

    @classmethod
    def of_time(cls, job: Job, pid: int, window: Window) -> "Period":
        """For a process with no loop. The whole window counts as one step."""
        figures = dict.fromkeys(STEP_FIGURES, 0.0) | {"training": window[1] - window[0]}
        return cls(job, pid, window, 1, figures)

    @property
    def time(self) -> float:
        return self.figures["training"]

    @property
    def thread(self) -> tuple[int, int]:
        return self.pid, self.tid or self.job.main_tid(self.pid)

    @property
    def loop(self) -> Loop | None:
        return self.job.summary.processes[self.pid].main_loop

    @property
    def is_on_gpu(self) -> bool:
        """Whether its figures are the GPU's, and say how long that ran dry."""
        return bool(self.job.summary.processes[self.pid].gpu_steps) and self.figures["dry"] >= 0

    @cached_property
    def has_trace(self) -> bool:
        return not self.is_all_time and self.job.engine.has_detail([self.pid], self.window)

    def _options(self, within: str | None = None) -> Options:
        tid, track = self.thread[1], self.track
        return Options(self.window, tid=tid, track=track, within=within, only_training=True)

    @cached_property
    def detail(self) -> Summary:
        if self.is_all_time:
            return self.job.engine.of_processes([self.pid])
        if self.is_one_step and not self.has_trace:
            return Summary()  # a summary's samples are too coarse for one step
        return self.job.summarize_window([self.pid], self._options())

    @property
    def sampling(self) -> Sampling:
        return self.detail.all_sampling

    @cached_property
    def ranges(self) -> dict[Name, Timing]:
        """The timings of the ranges within its steps, added up over the whole window."""
        return self._inner_ranges(self.detail.all_scopes)

    def ranges_without_layers(self, names: set[Name]) -> dict[Name, Timing]:
        """The same, as if the calls with these names never had their layers."""
        return self._inner_ranges(without_layers(self.detail.all_scopes, names))

    def _inner_ranges(self, scopes: Scopes) -> dict[Name, Timing]:
        """Adds up by name, without the step and the ranges around it, which explain nothing."""
        loop = self.loop.name if self.loop else None
        around = {
            path[: depth + 1]
            for path in scopes
            if loop_name(path[-1]) == loop or is_step_like(path[-1].name)
            for depth in range(len(path))
        }
        inner = (path for path in scopes if path not in around and path[0].work is not Work.GPU)
        return by_name({path: scopes[path] for path in inner})

    def samples(
        self, *states: ThreadState, within: str | None = None, of_others: bool = False
    ) -> Weights:
        """Returns the sampled time for each step, by stack, in any of these states.

        It is that of this period's thread or, with `of_others`, of the process's other threads.
        """
        detail = self.detail
        if within and self.has_trace:
            detail = self.job.engine.focus([self.pid], self._options(within))
        weights: defaultdict[Stack, float] = defaultdict(float)
        for sampled, weight in detail.samples.items():
            if (sampled.thread != self.thread) == of_others and sampled.state in (
                states or ThreadState
            ):
                weights[sampled.stack] += weight / self.steps
        return weights

    def mean_of(self, counter: str, pid: int | None = None) -> float | None:
        return self.job.mean_of(pid or self.pid, counter, self.window)
