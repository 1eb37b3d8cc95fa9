"""Relates the monotonic clock, on which events are timed, to the wall clock."""

import time

_READINGS = 5  # a thread is hardly ever interrupted in all of them


def offset_ns() -> int:
    """Returns what to add to a monotonic time, to get the time on the wall clock.

    A thread can lose its core or the GIL for milliseconds between reading one clock and the other.
    So this reads them several times, and uses the reading that took the least time.
    """
    readings = []
    for _ in range(_READINGS):
        before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        readings.append((after - before, wall - (before + after) // 2))
    return min(readings)[1]
