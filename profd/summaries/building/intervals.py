"""Arithmetic on sets of time intervals, each given as a column of starts and one of stops."""

import numpy as np

from profd.summaries.tables import Integers, Mask

Intervals = tuple[Integers, Integers]


def union(starts: Integers, stops: Integers) -> Intervals:
    """Returns the same time, as intervals that are in order and do not overlap."""
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    starts[1:] = np.maximum(starts[1:], reach[:-1])
    return starts, reach


def overlap(starts: Integers, stops: Integers, others: Intervals) -> Integers:
    """Returns how much of each interval lies in `others`, which `union` has made."""
    begins, ends = others
    before = np.append(0, (ends - begins).cumsum())
    next_begins = np.append(begins, np.iinfo(np.int64).max)

    def covered_until(times: Integers) -> Integers:
        ended = np.searchsorted(ends, times, "right")
        covered: Integers = before[ended] + (times - np.minimum(next_begins[ended], times))
        return covered

    return covered_until(stops) - covered_until(starts)


def intersection(one: Intervals, other: Intervals) -> Intervals:
    """Returns the time that is in both, which `union` has made."""
    edges = np.concatenate([one[1], other[1], one[0], other[0]])
    order = np.argsort(edges, kind="stable")  # of equal edges, the stops come first
    depths = np.where(order < len(edges) // 2, -1, 1).cumsum()
    begins = np.flatnonzero(depths == 2)
    return edges[order][begins], edges[order][begins + 1]


def holds(intervals: Intervals, times: Integers) -> Mask:
    """Returns whether each time is in one of the intervals, which `union` has made."""
    found: Mask = intervals[0].searchsorted(times, "right") > intervals[1].searchsorted(times)
    return found
