"""Says whether a new summary is worth a diagnosis: its step time changed, or something stalled.

It errs on the side of asking for one, since profd/diagnosis decides whether there is a finding.
"""

import time
from dataclasses import dataclass

import numpy as np

from profd.summaries.tables import NOT_TRAINING, Floats, StepKind, Table, Tables

# A time has changed if it differs from its baseline by this factor.
_MIN_RATIO = 1.15  # for steps
_MIN_RATIO_OF_OTHERS = 1.5  # for other repeated ranges, such as requests

# A summary's steps are split into parts, and each part gives a median.
_PARTS = 6  # at most
_MIN_PART = 8  # rows of the table of steps

# A rise becomes the new baseline once it has passed both of these.
_MAX_TRIGGERS = 3  # diagnoses that it has asked for
_MIN_RISE_S = 20

_SPIKE_FACTOR = 3  # a step that takes this many times the baseline counts as a stall
_MIN_STALL = 0.4e9  # ns, of the largest spike plus all of the event loops' stalls
_MAX_BACKOFF_S = 600  # between the diagnoses that stalls ask for
_FORGET_AFTER_S = 3600  # a loop that takes no step for this long is forgotten


@dataclass
class _StepTime:
    """The step time of one loop of one process. Times other than `baseline` are in seconds."""

    baseline: float  # ns; the lowest median since the last lasting change
    seen_at: float = 0
    rose_at: float = 0  # when the current rise was first seen
    triggers: int = 0  # how many diagnoses the current rise has asked for
    has_risen: bool = False  # the baseline is that of a rise, which may yet end

    def has_changed(self, medians: Floats, ratio: float, now: float) -> bool:
        """Takes one summary's medians. Returns whether the time is high, or has just recovered."""
        baseline = self.baseline
        # A rise must last for two parts in a row, since a CPU's speed varies.
        pairs = np.minimum(medians[1:], medians[:-1]) if len(medians) > 2 else medians
        if self.has_risen and medians[-1] * ratio <= baseline:
            self.baseline, self.has_risen = float(medians[-1]), False
            return True
        if pairs.max() < ratio * min(baseline, medians[: pairs.argmax() + 1].min()):
            was_high, self.triggers = self.triggers > 0, 0
            self.baseline = min(baseline, float(medians.min()))
            return was_high
        self.baseline = min(baseline, float(medians[: pairs.argmax() + 1].min()))
        self.rose_at = self.rose_at if self.triggers else now
        self.triggers += 1
        if self.triggers >= _MAX_TRIGGERS and now - self.rose_at >= _MIN_RISE_S:
            self.baseline, self.triggers, self.has_risen = float(medians[-1]), 0, True
        return True


def _times_by_loop(steps: Table) -> dict[tuple[int, str, str], Floats]:
    """Returns each loop's mean step time in each of its rows, in order, by pid, kind and name."""
    times = (steps["duration"] - sum(steps[each] for each in NOT_TRAINING)) / steps["calls"].clip(1)
    rows: dict[tuple[int, str, str], list[int]] = {}
    order = np.argsort(steps["start"])
    keys = (steps[column][order].tolist() for column in ("process", "kind", "name", "calls"))
    for row, pid, kind, name, calls in zip(order.tolist(), *keys, strict=True):
        if calls:
            rows.setdefault((pid, kind, name), []).append(row)
    return {key: times[own] for key, own in rows.items()}


class Trends:
    """Follows the step times of one owner's processes. One thread at a time may use it."""

    def __init__(self) -> None:
        self._loops: dict[tuple[int, str, str], _StepTime] = {}
        self._backoff_s = 1.0
        self._stalled_at = self._backoff_until = 0.0

    def needs_diagnosis(self, tables: Tables) -> bool:
        now, has_changed, stalled = time.monotonic(), False, 0.0
        for key, times in (_times_by_loop(tables["steps"]) if "steps" in tables else {}).items():
            parts = np.array_split(times, min(max(len(times) // _MIN_PART, 1), _PARTS))
            medians = np.array([np.median(part) for part in parts])
            loop = self._loops.setdefault(key, _StepTime(float(medians[0])))
            ratio = _MIN_RATIO_OF_OTHERS if key[1] == StepKind.REPEATED.value else _MIN_RATIO
            has_changed |= loop.has_changed(medians, ratio, now)
            if times.max() >= _SPIKE_FACTOR * loop.baseline:
                stalled = max(stalled, times.max() - loop.baseline)
            loop.seen_at = now
        self._loops = {k: p for k, p in self._loops.items() if p.seen_at > now - _FORGET_AFTER_S}
        if stalls := tables.get("stalls"):
            stalled += float((stalls["stop"] - stalls["start"]).sum())
        return (stalled >= _MIN_STALL and self._may_diagnose_stalls(now)) or has_changed

    def _may_diagnose_stalls(self, now: float) -> bool:
        """Backs off exponentially, since some jobs stall all the time."""
        if now - self._stalled_at > _MAX_BACKOFF_S:
            self._backoff_s = 1
        self._stalled_at = now
        if now < self._backoff_until:
            return False
        self._backoff_s = min(4 * self._backoff_s, _MAX_BACKOFF_S)
        self._backoff_until = now + self._backoff_s
        return True
