"""Finds the two ranges that each of another tool's flows joins, by Perfetto's rules."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from profd.events import Event
from profd.gpu_names import GPU_RECORDS

Thread = tuple[object, int]  # a pid as the file has it, and a tid
Flow = tuple[Event, Event]  # its sender and its receiver


class FlowPoint(NamedTuple):
    """An event of the phase `s`, `t` or `f`: a flow starts, passes or finishes there."""

    phase: str
    flow: tuple[object, ...]  # what the points of one flow have in common
    thread: Thread
    at: int
    binds_to_next: bool  # to the next range that begins, and not to the one that is open


class ThreadRanges:
    """The ranges of one thread, which nest."""

    def __init__(self) -> None:
        self._ranges: list[Event] = []
        self._starts: list[int] = []
        self._parents: list[int] = []  # indices, or -1

    def _innermost(self, index: int, until: int) -> int:
        """Of this range and those around it, the first that lasts at least until then."""
        while index >= 0 and self._ranges[index].end < until:
            index = self._parents[index]
        return index

    def add(self, event: Event) -> bool:
        """Adds a range that begins no earlier than the others, unless it overlaps one of them."""
        parent = self._innermost(len(self._ranges) - 1, event.start + 1)
        outer = self._ranges[parent] if parent >= 0 else None
        if outer and (outer.end < event.end or outer.label.category in GPU_RECORDS):
            return False
        self._ranges.append(event)
        self._starts.append(event.start)
        self._parents.append(parent)
        return True

    def range_of(self, point: FlowPoint) -> Event | None:
        if point.binds_to_next:
            index = bisect_left(self._starts, point.at)
        else:
            index = self._innermost(bisect_right(self._starts, point.at) - 1, point.at)
        return self._ranges[index] if 0 <= index < len(self._ranges) else None


def flows_through(
    points: Iterable[FlowPoint], threads: defaultdict[Thread, ThreadRanges]
) -> Iterator[Flow | None]:
    """The points are in order of time. Yields None for a flow with an end outside all ranges."""
    senders: dict[tuple[object, ...], Event | None] = {}
    for point in points:
        here = threads[point.thread].range_of(point)
        if point.phase != "s" and point.flow in senders:
            sender = senders[point.flow]
            yield (sender, here) if sender and here else None
        if point.phase == "f":
            senders.pop(point.flow, None)
        else:
            senders[point.flow] = here
