"""Says when a client has been silent for long enough that a diagnosis might call it a hang.

It errs on the side of looking: profd/diagnosis/checks/hangs.py decides. Times are monotonic ns.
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
# A hang's threshold lies between the first of these and the second, or for a name whose ranges
# are long, between those two multiples of its longest.
_THRESHOLDS = 5 * _SECOND, 60 * _SECOND
_FACTORS = 1.5, 10
_FIRST_LOOK = 5 * _SECOND  # after the earliest threshold; most silences end by themselves
_LOOK_PERIOD = 20 * _SECOND
_MARGIN = 3 * _SECOND  # after the latest threshold, for the last look
_ASLEEP_BELOW = 5  # percent of a core


class Silence(NamedTuple):
    since: int
    first_look: int
    last_look: int

    def is_due(self, now: int, looked_at: int) -> bool:
        if looked_at < self.first_look:
            return now >= self.first_look
        return looked_at < self.last_look and now >= min(looked_at + _LOOK_PERIOD, self.last_look)


def _silence(since: int, longest: int) -> Silence:
    first, last = (max(t, int(f * longest)) for t, f in zip(_THRESHOLDS, _FACTORS, strict=True))
    return Silence(since, since + first + _FIRST_LOOK, since + last + _MARGIN)


def _of_open_ranges(client: Client, progress: Progress) -> Iterator[Silence]:
    """One for the innermost range of each thread and of each task."""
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
    since: int
    patience: int = _THRESHOLDS[1] + _MARGIN


class Silences:
    """Owned by the event loop."""

    def __init__(self, progress: ProgressObserver) -> None:
        self._progress = progress
        self._sleeps: WeakKeyDictionary[Client, _Sleep] = WeakKeyDictionary()

    def active_at(self, client: Client, now: int) -> int:
        """When it last ended a range, or used the CPU. Call it every few seconds."""
        sleep = self._sleeps.setdefault(client, _Sleep(now))
        values = client.gauges.values().items()
        is_busy = any(label.name == evidence.CPU and cpu >= _ASLEEP_BELOW for label, cpu in values)
        active_at = now if is_busy else max(self._progress.of(client).last_at, sleep.since)
        if active_at > sleep.since + sleep.patience:  # it was only idle, as a server often is
            sleep.patience *= 2
        sleep.since = active_at
        return active_at

    def of(self, client: Client, now: int) -> list[Silence]:
        progress, asleep_since = self._progress.of(client), self.active_at(client, now)
        if silences := list(_of_open_ranges(client, progress)):
            return silences
        if progress.last_label and progress.last_label.domain == "NCCL":  # then it may be spinning
            return [_silence(progress.last_at, 0)]
        look = asleep_since + self._sleeps[client].patience
        return [Silence(asleep_since, look, look)]
