"""Says whether a new summary is worth a diagnosis: its steps changed pace, or something stalled.

It errs on the side of looking: profd/diagnosis decides.
"""

import time
from dataclasses import dataclass

import numpy as np

from profd.summaries.tables import NOT_TRAINING, Floats, StepKind, Table, Tables

_MIN_RATIO = 1.15  # of the time of steps
_MIN_RATIO_OF_OTHERS = 1.5  # of the time of other repeated ranges, such as requests
_PARTS = 6  # of one summary, each of which gives a median
_MIN_PART = 8  # steps
_MAX_LOOKS = 3  # at one rise, after which it is the new level
_MIN_RISE_S = 20  # and for at least this long
_SPIKE_FACTOR = 3
_MIN_STALL = 0.4e9  # ns, of a spike or of all of an event loop's stalls
_MAX_BACKOFF_S = 600  # between looks at stalls
_FORGET_AFTER_S = 3600


@dataclass
class _Pace:
    """That of one loop of one process. Its level is in ns, and other times in seconds."""

    level: float
    seen_at: float = 0
    rose_at: float = 0
    looks: int = 0
    has_risen: bool = False

    def has_changed(self, medians: Floats, ratio: float, now: float) -> bool:
        level = self.level
        # Two parts in a row, since a CPU's speed wavers.
        pairs = np.minimum(medians[1:], medians[:-1]) if len(medians) > 2 else medians
        if self.has_risen and medians[-1] * ratio <= level:
            self.level, self.has_risen = float(medians[-1]), False
            return True
        if pairs.max() < ratio * min(level, medians[: pairs.argmax() + 1].min()):
            was_high, self.looks = self.looks > 0, 0
            self.level = min(level, float(medians.min()))
            return was_high
        self.level = min(level, float(medians[: pairs.argmax() + 1].min()))
        self.rose_at = self.rose_at if self.looks else now
        self.looks += 1
        if self.looks >= _MAX_LOOKS and now - self.rose_at >= _MIN_RISE_S:
            self.level, self.looks, self.has_risen = float(medians[-1]), 0, True
        return True


def _times_by_loop(steps: Table) -> dict[tuple[int, str, str], Floats]:
    """Each loop's mean time in each of its rows, in order."""
    times = (steps["duration"] - sum(steps[each] for each in NOT_TRAINING)) / steps["calls"].clip(1)
    rows: dict[tuple[int, str, str], list[int]] = {}
    order = np.argsort(steps["start"])
    keys = (steps[column][order].tolist() for column in ("process", "kind", "name", "calls"))
    for row, pid, kind, name, calls in zip(order.tolist(), *keys, strict=True):
        if calls:
            rows.setdefault((pid, kind, name), []).append(row)
    return {key: times[own] for key, own in rows.items()}


class Trends:
    """Those of one owner's processes. One thread at a time may use it."""

    def __init__(self) -> None:
        self._paces: dict[tuple[int, str, str], _Pace] = {}
        self._backoff_s = 1.0
        self._stalled_at = self._next_look_at_stalls = 0.0

    def is_worth_a_look(self, tables: Tables) -> bool:
        now, has_changed, stalled = time.monotonic(), False, 0.0
        for key, times in (_times_by_loop(tables["steps"]) if "steps" in tables else {}).items():
            parts = np.array_split(times, min(max(len(times) // _MIN_PART, 1), _PARTS))
            medians = np.array([np.median(part) for part in parts])
            pace = self._paces.setdefault(key, _Pace(float(medians[0])))
            ratio = _MIN_RATIO_OF_OTHERS if key[1] == StepKind.REPEATED.value else _MIN_RATIO
            has_changed |= pace.has_changed(medians, ratio, now)
            if times.max() >= _SPIKE_FACTOR * pace.level:
                stalled = max(stalled, times.max() - pace.level)
            pace.seen_at = now
        self._paces = {k: p for k, p in self._paces.items() if p.seen_at > now - _FORGET_AFTER_S}
        if stalls := tables.get("stalls"):
            stalled += float((stalls["stop"] - stalls["start"]).sum())
        return (stalled >= _MIN_STALL and self._may_look_at_stalls(now)) or has_changed

    def _may_look_at_stalls(self, now: float) -> bool:
        """Some jobs stall all the time, and those get ever fewer looks."""
        if now - self._stalled_at > _MAX_BACKOFF_S:
            self._backoff_s = 1
        self._stalled_at = now
        if now < self._next_look_at_stalls:
            return False
        self._backoff_s = min(4 * self._backoff_s, _MAX_BACKOFF_S)
        self._next_look_at_stalls = now + self._backoff_s
        return True
