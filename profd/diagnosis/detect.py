"""The second stage: finds spikes and lasting changes in a loop's steps. It knows nothing of causes.

A step's time here leaves out evaluation, checkpoints and compilation, which are judged apart.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from profd.diagnosis.wording import SECOND
from profd.summaries.names import is_step_like
from profd.summaries.reading.loops import MIN_NORMAL_SHARE, Iteration, Loop
from profd.summaries.tables import Floats, Integers, Table, run_starts
from profd.summaries.timing import Timing

_SPIKE_FACTOR = 3  # times the usual step
_MIN_SPIKE = SECOND // 4  # beyond the usual step
_MIN_STEPS_FOR_A_SPIKE = 5
_SLOW_REQUEST_FACTOR = 4  # times the p95 of the normal ones
_MIN_SLOW_REQUEST = 0.4 * SECOND  # beyond that p95
_BUCKET_ERROR = 0.99  # a duration in a histogram is at least this share of its bucket's middle
_MIN_RECURRENCES = 3
_MIN_INEXACT_RECURRENCES = 5  # fewer would often look regular by chance
_MAX_IRREGULARITY = 0.25  # of the gaps between recurring spikes, as a share of their median

_MIN_RATIO = 1.15  # of a slowdown; this leaves room for error in measuring one of 20%
_STABLE_RATIO = 1.1  # to the best level, within which steps count as no slower
_MIN_STEPS = 8  # on each side of a slowdown
_MIN_SLOW_TIME = 2 * SECOND
_MIN_SIGMAS = 5  # high, since the best of many places to split is chosen
_GROUPS = 30  # at least, that a loop's steps are averaged in, if there are enough
_MAX_GROUP_STEPS = 16  # unless a block has more
_MIN_GROUPS = 3  # on each side; also the width of the running median that removes spikes
_TREND_ENDS = 5  # a trend is measured from its first fifth to its last
_OUTLIER_FACTOR = 2  # a group that is this many times its side's median holds a spike


def best_stretch(gains: Floats) -> slice:
    """Returns the stretch with the greatest sum, which is empty if none is positive."""
    sums = np.append(0, gains.cumsum())
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return slice(stop - int(sums[: stop + 1][::-1].argmin()), stop)


def excess_of(step: Iteration) -> float:
    """Its time beyond a usual step's. Collections are left out, since only their total matters."""
    return step.figures["training"] - step.figures["gc"] - step.usual


class Tail(NamedTuple):
    """The slow ones among a server's requests. Times are ns."""

    shortest: float
    normal: float  # the median of the others
    calls: int
    cost: float


def slow_tail(timing: Timing) -> Tail | None:
    """Finds the largest group of requests that all took far longer than the p95 of the rest.

    The slow ones are no part of that p95, so more of them cannot hide one another.
    """
    durations, faster = timing.durations(), 0
    for index, (duration, calls) in enumerate(durations):
        is_enough = faster >= max(MIN_NORMAL_SHARE * timing.count, _MIN_STEPS_FOR_A_SPIKE - 1)
        if is_enough and duration >= _MIN_SLOW_REQUEST:
            high = timing.nth(math.ceil(0.95 * faster))
            if duration >= max(_SLOW_REQUEST_FACTOR * high, high + _MIN_SLOW_REQUEST):
                normal = timing.nth((faster + 1) // 2)
                cost = sum((each - normal) * n for each, n in durations[index:])
                return Tail(_BUCKET_ERROR * duration, normal, timing.count - faster, cost)
        faster += calls
    return None


def spikes(loop: Loop) -> list[Iteration]:
    """Returns the steps that took far longer than those around them, in order."""
    timing = loop.timing
    if timing.count < _MIN_STEPS_FOR_A_SPIKE:
        return []
    if loop.is_of_requests:
        tail = slow_tail(timing)
        slow = (each for each in loop.slowest if tail and each.duration >= tail.shortest)
        return [each._replace(usual=tail.normal) for each in slow if tail]
    # Where durations may vary by nature, only the far tail counts.
    high = (
        timing.quantile(0.75) if is_step_like(loop.name) else timing.nth(int(0.95 * timing.count))
    )
    return [
        step
        for step in loop.slowest
        if excess_of(step) >= max(_SPIKE_FACTOR * max(high, step.usual) - step.usual, _MIN_SPIKE)
    ]


def period_of(steps: list[Iteration]) -> int | None:
    """Returns the number of steps after which they recur, if that is regular."""
    if len(steps) < _MIN_RECURRENCES:
        return None
    gaps = np.diff([step.number for step in steps])
    if (divisor := math.gcd(*gaps.tolist())) > 1 and gaps.min() == divisor:
        return divisor
    if len(steps) < _MIN_INEXACT_RECURRENCES:
        return None
    median = float(np.median(gaps))  # as for work that is done every so many minutes
    is_regular = np.quantile(np.abs(gaps - median), 0.75) <= _MAX_IRREGULARITY * median
    return round(median) if is_regular and median > 1 else None


@dataclass(frozen=True)
class Slowdown:
    """`good`, `bad` and `onset` are rows of the loop's blocks."""

    good: Integers
    bad: Integers  # for a trend, its end
    onset: int
    last: int  # the last slow row
    is_gradual: bool
    has_ended: bool
    cost: float  # ns


def is_long_enough(loop: Loop) -> bool:
    """Whether it has the steps for both sides of a slowdown."""
    return loop.timing.count >= 2 * _MIN_STEPS


def slowdowns(loop: Loop) -> Iterator[Slowdown]:
    """Yields the most costly slowdown, and then any other within its two sides."""
    if not is_long_enough(loop):
        return
    series = _Series(loop.blocks)
    if not (split := series.find_split(0, len(series))):
        return
    origin, middle, end = split
    inner = series.find_split(middle, end), series.find_split(origin, middle)
    for each in filter(None, (split, *inner)):
        if slowdown := series.measure(*each):
            yield slowdown


def _running_median(values: Floats, width: int) -> Floats:
    padded = np.pad(values, width // 2, "reflect")
    medians: Floats = np.median(sliding_window_view(padded, width), axis=1)
    return medians


def _best_step(values: Floats) -> tuple[int, float]:
    """Fits two levels. Returns where the second begins, and the correlation of the fit."""
    x = np.arange(len(values))
    return _best_fit(values, (x >= x[1:, None]).astype(np.float64), first=1)


def _best_ramp(values: Floats) -> tuple[int, float]:
    """The same for a level that turns into a straight rise."""
    x = np.arange(len(values))
    return _best_fit(values, np.maximum(x - x[:-1, None], 0).astype(np.float64), first=0)


def _best_fit(values: Floats, shapes: Floats, first: int) -> tuple[int, float]:
    shapes, values = shapes - shapes.mean(axis=1, keepdims=True), values - values.mean()
    fits = shapes @ values / np.sqrt((shapes**2).sum(axis=1) * max((values**2).sum(), 1))
    return first + int(fits.argmax()), float(fits.max())


class _Series:
    """A loop's mean step time in consecutive groups of its blocks. Indexes are of the groups."""

    def __init__(self, blocks: Table) -> None:
        self._calls, self._times = calls, times = blocks["calls"], blocks["training"]
        steps = min(max(int(calls.sum()) // _GROUPS, 1), _MAX_GROUP_STEPS)
        sizes = np.maximum(calls / steps, times * _GROUPS / max(times.sum(), 1))
        starts = run_starts((sizes.cumsum() - sizes + 1e-6).astype(np.int64))
        self._edges = np.append(starts, len(calls))
        self._steps = np.add.reduceat(calls, starts)
        self._means = np.add.reduceat(times, starts) / self._steps
        self._levels = _running_median(self._means, _MIN_GROUPS)

    def __len__(self) -> int:
        return len(self._means)

    def find_split(self, first: int, stop: int) -> tuple[int, int, int] | None:
        """Returns where the best stable period begins, the rise after it, and that rise's end."""
        if stop - first < 2 * _MIN_GROUPS:
            return None
        levels = _running_median(self._levels[first:stop], 2 * _MIN_GROUPS - 1)
        limits = _STABLE_RATIO * np.minimum.accumulate(levels)
        slow = best_stretch((levels - limits) * self._steps[first:stop])
        if not slow.start or slow.start == slow.stop:
            return None
        best = int(levels[: slow.start].argmin())
        origin = first + int(np.flatnonzero(levels[:best] > limits[best]).max(initial=-1)) + 1
        end = first + slow.stop
        return origin, origin + _best_step(self._levels[origin:end])[0], end

    def measure(self, origin: int, middle: int, end: int) -> Slowdown | None:
        """Returns None unless the change is large, sure and lasting."""
        levels = self._levels[origin:end]
        hinge, ramp_fit = _best_ramp(levels)
        is_gradual = ramp_fit > _best_step(levels)[1]
        good, bad = slice(origin, middle), slice(middle, end)
        if is_gradual:
            length = max((len(levels) - hinge) // _TREND_ENDS, _MIN_GROUPS)
            good, bad = slice(origin, origin + max(hinge, length)), slice(end - length, end)
        if not self._is_clear(good, bad):
            return None
        before, after = (float(np.median(self._means[side])) for side in (good, bad))
        first, stop = int(self._edges[origin]), int(self._edges[end])
        calls = self._calls[first:stop]
        means = self._times[first:stop] / calls
        onset = int(self._edges[origin + hinge])
        if not is_gradual:
            gains = calls * (means.clip(before, after) - (before + after) / 2)
            onset = stop - 1 - int(gains[::-1].cumsum().argmax())
        time = float(self._times[onset:stop].sum())
        if time < _MIN_SLOW_TIME or self._calls[onset:stop].sum() < _MIN_STEPS:
            return None
        good_rows, bad_rows = self._rows_of(good, before), self._rows_of(bad, after)
        if not is_gradual:
            good_rows, bad_rows = good_rows[good_rows < onset], bad_rows[bad_rows >= onset]
        if self._calls[good_rows].sum() < _MIN_STEPS or not len(bad_rows):
            return None
        cost = max(time - before * float(self._calls[onset:stop].sum()), 0)
        has_ended = len(self) - end >= _MIN_GROUPS
        return Slowdown(good_rows, bad_rows, onset, stop - 1, is_gradual, has_ended, cost)

    def _is_clear(self, good: slice, bad: slice) -> bool:
        before, after = self._means[good], self._means[bad]
        if min(len(before), len(after)) < _MIN_GROUPS or good.stop > bad.start:
            return False
        low, high = np.median(before), np.median(after)
        # Steps that were as slow before, and for longer, were only fast for a while.
        was_slow = self._levels[: good.start] >= (low + high) / 2
        if self._steps[: good.start][was_slow].sum() > self._steps[good].sum():
            return False
        # Differences of neighbours show the noise whatever the trend. Of logs, as it scales.
        noise = np.median(np.abs(np.diff(np.log(self._means[good.start : bad.stop].clip(1)))))
        error = 1.3 * noise * math.sqrt(1 / len(before) + 1 / len(after))  # that of a median
        return bool(
            high >= _MIN_RATIO * max(low, 1) and math.log(high / max(low, 1)) >= _MIN_SIGMAS * error
        )

    def _rows_of(self, side: slice, level: float) -> Integers:
        """The blocks of those groups, but for any that hold a spike."""
        groups = np.repeat(np.arange(len(self)), np.diff(self._edges))
        is_chosen = (groups >= side.start) & (groups < side.stop)
        return np.flatnonzero(is_chosen & (self._means[groups] <= _OUTLIER_FACTOR * level))
