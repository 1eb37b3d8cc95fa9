"""Says when a client has been silent for long enough that a diagnosis might call it a hang.

A *silence* is a time in which a thread or task ends no range. This module errs on the side of
asking for a diagnosis, since profd/diagnosis/checks/hangs.py decides. Times are monotonic ns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from profd import evidence
from profd.daemon.ingest.client import Client
from profd.daemon.observers.progress import Progress, ProgressObserver
from profd.events import TrackKind

_SECOND = 10**9
# The lowest and highest threshold that the diagnosis may use for a hang. For a name whose ranges
# are long, they are instead these factors times its longest range.
_THRESHOLDS = 5 * _SECOND, 60 * _SECOND
_FACTORS = 1.5, 10

_FIRST_CHECK_DELAY = 5 * _SECOND  # after the lowest threshold; most silences end by themselves
_CHECK_PERIOD = 20 * _SECOND  # between the diagnoses of one silence
_MARGIN = 3 * _SECOND  # between the highest threshold and the last check
_ASLEEP_BELOW = 5  # percent of a core; a process that uses less counts as asleep


class Silence(NamedTuple):
    """When a silence began, and between which times it is worth diagnosing."""

    since: int
    first_check: int
    last_check: int

    def is_due(self, now: int, checked_at: int) -> bool:
        if checked_at < self.first_check:
            return now >= self.first_check
        return checked_at < self.last_check and now >= min(
            checked_at + _CHECK_PERIOD, self.last_check
        )


def _silence(since: int, longest: int) -> Silence:
    first, last = (max(t, int(f * longest)) for t, f in zip(_THRESHOLDS, _FACTORS, strict=True))
    return Silence(since, since + first + _FIRST_CHECK_DELAY, since + last + _MARGIN)


def _of_open_ranges(client: Client, progress: Progress) -> Iterator[Silence]:
    """Yields a silence for the innermost open range of each thread and of each task."""
    ranges = client.open_ranges()
    innermost = {}
    for start, tid, task, track, label in sorted(
        ranges.rows[["start", "tid", "task", "track", "label"]].tolist()
    ):
        innermost[tid, task if track == TrackKind.TASK else 0] = start, ranges.labels[label].name
    for (tid, task), (start, name) in innermost.items():
        since = start if task else max(start, progress.by_thread.get(tid, 0))
        yield _silence(since, progress.longest.get(name, 0))


@dataclass
class _Sleep:
    """Since when a client has been asleep, and how long it may sleep before it is checked."""

    since: int
    timeout: int = _THRESHOLDS[1] + _MARGIN


class Silences:
    """Owned by the event loop."""

    def __init__(self, progress: ProgressObserver) -> None:
        self._progress = progress
        self._sleeps: WeakKeyDictionary[Client, _Sleep] = WeakKeyDictionary()

    def active_at(self, client: Client, now: int) -> int:
        """Returns when a client last ended a range or used the CPU. Call it every few seconds."""
        sleep = self._sleeps.setdefault(client, _Sleep(now))
        values = client.gauges.values().items()
        is_busy = any(label.name == evidence.CPU and cpu >= _ASLEEP_BELOW for label, cpu in values)
        active_at = now if is_busy else max(self._progress.of(client).last_at, sleep.since)
        if active_at > sleep.since + sleep.timeout:  # it was only idle, as a server often is
            sleep.timeout *= 2
        sleep.since = active_at
        return active_at

    def of(self, client: Client, now: int) -> list[Silence]:
        """Returns a client's silences. With no range open, it has one for the whole process."""
        progress, asleep_since = self._progress.of(client), self.active_at(client, now)
        if silences := list(_of_open_ranges(client, progress)):
            return silences
        # A process that waits for NCCL can spin, so its use of the CPU is no sign of progress.
        if progress.last_label and progress.last_label.domain == "NCCL":
            return [_silence(progress.last_at, 0)]
        check_at = asleep_since + self._sleeps[client].timeout
        return [Silence(asleep_since, check_at, check_at)]
