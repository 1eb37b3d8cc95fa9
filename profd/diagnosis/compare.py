"""The third stage: compares bad steps with good ones, and ranks the differences by their time.

The good ones may be earlier steps, another rank's or another run's. All times are ns for each step.
"""

import statistics
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from profd import evidence
from profd.diagnosis.contention import time_without_a_core
from profd.diagnosis.job import Compared, Finding
from profd.diagnosis.lines import Place, dominant_line, is_own
from profd.diagnosis.period import Period
from profd.diagnosis.wording import SECOND, quoted, took
from profd.stacks import ThreadState
from profd.summaries.names import Name, is_communication
from profd.summaries.tables import NOT_TRAINING, PHASES
from profd.summaries.timing import Timing
from profd.text import count

MIN_SHARE = 0.3  # of the excess, for a difference to be named as its cause
MAJOR_SHARE = 0.5  # the same, for a cause that is followed further or has a check of its own
_MIN_SHARE_WITH_CHILDREN = 0.6  # for a range's whole time rather than its own
_MIN_LISTED_SHARE = 0.1
_MIN_INPUT_RATIO = 1.1
_MAX_CLOCK_RATIO = 0.95
_MIN_NAMES_FOR_A_SPEED = 4  # of ranges, whose median change is taken for the machine's
_STANDS_OUT = 1.3  # times the machine's change, for one part of a step to have changed by itself
_MORE_CALLS = 1.5  # times as many, to be mentioned
_MIN_NEW_LINE_TIME = SECOND // 2  # in all, so that it is not sampling noise
_MAX_MACHINE_CHANGE = 2  # how much slower a CPU can get by itself, by its clock or a shared core
_MIN_THREAD_GAIN = 0.25  # of a core, that another thread began to use


class Kind(Enum):
    CONTENTION = "contention"
    INPUTS = "inputs"
    CLOCK = "clock"
    GPU = "gpu"
    THREAD = "thread"
    PHASE = "phase"
    RANGE = "range"
    LINE = "line"


@dataclass(frozen=True)
class Difference:
    kind: Kind
    name: str
    explains: float
    text: str  # a sentence with no full stop
    place: Place | None = None


def _grew(what: str, bad: float, good: float) -> str:
    return f"{what} {took(bad)}, against {took(good) if good >= 1 else 'none'}"


@dataclass
class Comparison:
    bad: Period
    good: Period
    excess: float  # the time to be explained

    def shown_in(self, finding: Finding, bad_label: str, good_label: str) -> Finding:
        """Returns the finding with both sides, for the report to draw."""
        sides = Compared(bad_label, self.bad.figures), Compared(good_label, self.good.figures)
        return replace(finding, compared=sides)

    def gain(self, figure: str) -> float:
        return self.bad.figures[figure] - self.good.figures[figure]

    @cached_property
    def differences(self) -> list[Difference]:
        """The differences, largest first. They may overlap, as a line lies within a range."""
        found = [self._inputs(), self._clock(), *self._phases()]
        if self.is_gpu_bound:  # then the CPU's ranges show only where it was held back
            found.append(self._gpu())
        else:
            found += self._contention(), self._other_thread(), self.range, self.line
        large = (
            each for each in found if each and each.explains >= _MIN_LISTED_SHARE * self.excess
        )
        return sorted(large, key=lambda each: -each.explains)

    def find(
        self, kind: Kind, name: str | None = None, share: float = MIN_SHARE
    ) -> Difference | None:
        """Returns the largest such difference, if it explains this share of the excess."""
        alike = (
            each for each in self.differences if each.kind is kind and name in (None, each.name)
        )
        return next((each for each in alike if each.explains >= share * self.excess), None)

    @property
    def is_gpu_bound(self) -> bool:
        """Whether the GPU had work all through the extra time."""
        is_known = self.bad.is_on_gpu and self.good.is_on_gpu
        return is_known and self.gain("dry") < MIN_SHARE * self.excess

    def _phases(self) -> list[Difference]:
        def times(period: Period) -> dict[str, float]:
            known = {name: period.figures[name] for name in PHASES if name not in NOT_TRAINING}
            return known | {"other": max(period.time - sum(known.values()), 0)}

        bad, good = times(self.bad), times(self.good)
        return [
            Difference(
                Kind.PHASE,
                name,
                bad[name] - good[name],
                _grew(f"Its phase {quoted(name)} took", bad[name], good[name]),
            )
            for name in bad
        ]

    def _computing(self, period: Period) -> float:
        figures = period.figures
        if period.is_on_gpu:
            return max(period.time - figures["dry"] - figures["communication"], 0)
        return figures["forward"] + figures["backward"] or period.time

    def _gpu(self) -> Difference:
        bad, good = self._computing(self.bad), self._computing(self.good)
        return Difference(Kind.GPU, "compute", bad - good, _grew("Its GPU computed for", bad, good))

    def _inputs(self) -> Difference | None:
        units = {"flops": "FLOPs", "tokens": "tokens", evidence.INPUT_TOKENS: "tokens"}
        units |= {evidence.INPUT_SIZE: "elements", "samples": "samples"}
        for column, unit in units.items():
            bad, good = self.bad.figures[column], self.good.figures[column]
            if good and bad >= _MIN_INPUT_RATIO * good:
                # Attention's cost grows with the square of the length.
                before, after = self._computing(self.good), self._computing(self.bad)
                explains = min(before * ((bad / good) ** 2 - 1), after - before)
                text = f"Its inputs had {bad:,.0f} {unit} a step, against {good:,.0f}"
                return Difference(Kind.INPUTS, unit, explains, text)
        return None

    def _clock(self) -> Difference | None:
        def clock(period: Period) -> float | None:
            gpus = period.job.summary.processes[period.pid].gpus
            return min(
                filter(None, (period.mean_of("sm_clock", gpu) for gpu in gpus)), default=None
            )

        bad, good = clock(self.bad), clock(self.good)
        if not bad or not good or bad > _MAX_CLOCK_RATIO * good:
            return None
        if self.bad.is_on_gpu and not self.is_gpu_bound:
            return None  # a GPU that runs dry lowers its own clock
        text = f"Its GPU's clock was {bad:,.0f} MHz, against {good:,.0f}"
        return Difference(
            Kind.CLOCK, "sm_clock", self._computing(self.bad) * (1 - bad / good), text
        )

    def _contention(self) -> Difference:
        def waited(period: Period) -> float:
            by_samples = sum(period.samples(ThreadState.RUNNABLE).values())
            if period.is_one_step:  # the counters are too coarse for that
                return by_samples
            figures = period.figures
            by_counters = time_without_a_core(
                period.time, figures["cpu_time"], figures["run_queue"]
            )
            return max(by_samples, by_counters)

        bad, good = waited(self.bad), waited(self.good)
        text = _grew("It was ready to run, but had no core, for", bad, good)
        return Difference(Kind.CONTENTION, evidence.RUN_QUEUE_DELAY, bad - good, text)

    def _other_thread(self) -> Difference | None:
        """Finds another thread that began to run Python, and so may hold the GIL."""
        bad, good = (
            each.samples(ThreadState.RUNNING, of_others=True) for each in (self.bad, self.good)
        )
        scale = self.bad.time / max(self.good.time, 1)  # a steady share of a core is no change
        found = dominant_line(bad, {stack: weight * scale for stack, weight in good.items()})
        if not found or found[1] < _MIN_THREAD_GAIN * self.bad.time:
            return None
        if not any(map(is_own, found[0].frames)):
            return None
        waiting = [
            sum(each.samples(ThreadState.WAITING).values()) for each in (self.bad, self.good)
        ]
        text = f"Another of its threads, which may hold the GIL, ran for {took(found[1])} more"
        return Difference(
            Kind.THREAD, "thread", min(found[1], waiting[0] - waiting[1]), text, found[0]
        )

    @cached_property
    def _ranges(self) -> tuple[dict[Name, Timing], dict[Name, Timing]]:
        """The ranges of both sides, without the layers that one side never recorded."""
        names = self.bad.sampling.never_recorded | self.good.sampling.never_recorded
        return self.bad.ranges_without_layers(names), self.good.ranges_without_layers(names)

    @property
    def may_be_the_layers(self) -> bool:
        """Whether the bad steps may be slower only since more of them had their layers recorded."""
        cost = self.bad.job.sampling.step_cost
        return bool(cost) and self.excess <= cost * (
            self.bad.sampling.share - self.good.sampling.share
        )

    @cached_property
    def _timings(self) -> dict[Name, tuple[Timing, Timing]]:
        bad, good = self._ranges
        return {name: (timing, good.get(name, Timing())) for name, timing in bad.items()}

    @cached_property
    def machine_change(self) -> float | None:
        """The factor by which most ranges got slower, if there are enough to tell."""
        ratios = [
            bad.own / bad.count / (good.own / good.count)
            for bad, good in self._timings.values()
            if good.own
        ]
        return statistics.median(ratios) if len(ratios) >= _MIN_NAMES_FOR_A_SPEED else None

    def _beyond_machine(self, bad: float, good: float) -> float:
        """The part of a change that the machine's speed does not explain, if it stands out."""
        speed = max(self.machine_change or 1, 1)
        # A slower machine slows some work more than other, so the margin grows with its change.
        limit = _STANDS_OUT * speed**2 if self.machine_change else _MAX_MACHINE_CHANGE
        return bad - speed * good if bad >= limit * good else 0

    @cached_property
    def _range_name(self) -> Name | None:
        if not self.good.detail.scopes:  # its trace is gone
            return None
        speed = max(self.machine_change or 1, 1)
        own, whole = {}, {}
        for name, (bad, good) in self._timings.items():
            own[name] = bad.own / self.bad.steps - speed * good.own / self.good.steps
            whole[name] = bad.total / self.bad.steps - speed * good.total / self.good.steps
        if causes := [name for name in own if own[name] >= MIN_SHARE * self.excess]:
            # A collective overlaps the range that waits for it, and says more.
            return max(causes, key=lambda name: own[name] * (1.2 if is_communication(name) else 1))
        causes = [name for name in whole if whole[name] >= _MIN_SHARE_WITH_CHILDREN * self.excess]
        return max(causes, key=whole.__getitem__, default=None)

    def _range_times(self, name: Name) -> tuple[float, float]:
        bad, good = self._timings[name]
        return bad.total / self.bad.steps, good.total / self.good.steps

    @cached_property
    def range(self) -> Difference | None:
        if not (name := self._range_name):
            return None
        bad, good = self._range_times(name)
        calls, usual_calls = (
            round(timing.count / period.steps)
            for timing, period in zip(self._timings[name], (self.bad, self.good), strict=True)
        )
        text = f"It spent {took(bad)} in {quoted(name)}, against {took(good) if good else 'none'}"
        if calls > _MORE_CALLS * usual_calls > 0:
            text = (
                f"It spent {took(bad)} in {count(calls, 'call')} of {quoted(name)}, against "
                f"{took(good)} in {usual_calls:,}"
            )
        return Difference(Kind.RANGE, name.name, bad - good, text)

    @cached_property
    def line(self) -> Difference | None:
        if not self.good.samples() and not self.good.is_one_step:
            return None
        # By chance a line of another range could lead, so only the named one's samples count.
        within = self.range.name if self.range and self.good.has_trace else None
        bad, good = self.bad.samples(within=within), self.good.samples(within=within)
        running = self.good.samples(ThreadState.RUNNING) if not within else {}
        slower = max(self.machine_change or 1, 1) - 1
        expected = {
            stack: weight + slower * running.get(stack, 0) for stack, weight in good.items()
        }
        if not (found := dominant_line(bad, expected)):
            return None
        place, explains = found
        if within and self.range:  # its samples may be too few to measure it, but they place it
            explains = self.range.explains * min(explains / sum(bad.values()) / MIN_SHARE, 1)
        text = f"It spent about {took(min(explains, self.excess))} more in {quoted(place.function)}"
        return Difference(Kind.LINE, place.function, min(explains, self.excess), text, place)

    @property
    def may_be_the_machine(self) -> bool:
        """Whether it all looks like a CPU that got slower by itself, as shared ones often do."""
        has_gpu = self.bad.is_on_gpu or self.bad.job.summary.processes[self.bad.pid].gpus
        was_dry = self.good.is_on_gpu and self.good.figures["dry"] >= self.good.time / 2
        is_paced_by_gpu = has_gpu and (self.is_gpu_bound or not was_dry)
        if is_paced_by_gpu or self.bad.time >= _MAX_MACHINE_CHANGE * self.good.time:
            return False
        line = self.find(Kind.LINE)
        if (
            line
            and line.place
            and line.place.is_new
            and line.explains * self.bad.steps >= _MIN_NEW_LINE_TIME
        ):
            return False
        if any(self.find(kind) for kind in (Kind.CONTENTION, Kind.INPUTS, Kind.CLOCK, Kind.THREAD)):
            return False
        if self.gain("cpu_time") < self.excess / 2:  # most of the extra time is waiting
            return False
        parts = [self._range_times(name) for name in self._timings]
        parts += [(self.bad.figures["gc"], self.good.figures["gc"]), self._outside_ranges()]
        return all(self._beyond_machine(*each) < MIN_SHARE * self.excess for each in parts)

    def _outside_ranges(self) -> tuple[float, float]:
        bad, good = (
            max(each.time - sum(timing.own for timing in ranges.values()) / each.steps, 0)
            for each, ranges in zip((self.bad, self.good), self._ranges, strict=True)
        )
        return bad, good
