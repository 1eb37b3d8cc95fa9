"""Histograms of the durations of ranges, by user and name, which metrics.py serves."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from profd.daemon.ingest.client import Client
from profd.events import Batch, Ending, Kind
from profd.gpu_names import CUDA_CALL, GPU_RECORDS

# The upper bounds of the buckets, in seconds.
BOUNDS = (1e-5, 1e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
MAX_NAMES_PER_USER = 200  # each name is a set of time series, which Prometheus must keep
OTHER = "(other)", ""  # the name and category under which further names are counted
_BOUNDS_NS = np.array([round(bound * 1e9) for bound in BOUNDS])
_BUCKETS = len(BOUNDS) + 1
_FORGET_AFTER = 600.0  # seconds; when there is no room, names unused for this long are dropped


@dataclass
class Histogram:
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(_BUCKETS, np.int64))
    seconds: float = 0
    used_at: float = 0


class Histograms:
    """A BatchObserver. Any thread may take a snapshot."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: defaultdict[int, dict[tuple[str, str], Histogram]] = defaultdict(dict)

    def observe(self, client: Client, batches: list[Batch]) -> None:
        for batch in batches:
            self._add_batch(client.owner.uid, batch)

    def _add_batch(self, uid: int, batch: Batch) -> None:
        rows = batch.rows
        has_ended = (rows["ending"] == Ending.FINISHED) | (rows["ending"] == Ending.FAILED)
        rows = rows[(rows["kind"] == Kind.RANGE) & has_ended]
        durations = rows["end"] - rows["start"]
        labels = rows["label"].astype(np.int64)
        cells = labels * _BUCKETS + np.searchsorted(_BOUNDS_NS, durations)
        counts = np.bincount(cells, minlength=len(batch.labels) * _BUCKETS).reshape(-1, _BUCKETS)
        seconds = np.bincount(labels, durations, len(batch.labels)) / 1e9
        now = time.monotonic()
        others = []
        with self._lock:
            known = self._users[uid]
            if len(known) > MAX_NAMES_PER_USER:
                for key in [k for k, h in known.items() if now - h.used_at > _FORGET_AFTER]:
                    del known[key]
            for index in np.unique(labels).tolist():
                key = batch.labels[index][:2]
                if key[1] in (*GPU_RECORDS, CUDA_CALL):  # one capture would use up all the names
                    continue
                if key in known or len(known) - (OTHER in known) < MAX_NAMES_PER_USER:
                    _add(known, key, counts[index], seconds[index], now)
                else:
                    others.append(index)
            if others:
                _add(known, OTHER, counts[others].sum(0), seconds[others].sum(), now)

    def snapshot(self) -> list[tuple[int, str, str, list[int], float]]:
        """Returns each histogram's uid, name, category, cumulative counts and total seconds."""
        with self._lock:
            return [
                (uid, name, category, each.counts.cumsum().tolist(), each.seconds)
                for uid, known in self._users.items()
                for (name, category), each in known.items()
            ]


def _add(
    known: dict[tuple[str, str], Histogram],
    key: tuple[str, str],
    counts: NDArray[np.int64],
    seconds: float,
    now: float,
) -> None:
    histogram = known.get(key) or known.setdefault(key, Histogram())
    histogram.counts += counts
    histogram.seconds += float(seconds)
    histogram.used_at = now
