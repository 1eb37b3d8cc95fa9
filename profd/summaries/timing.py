"""The durations of many calls, in a form that adds up: totals and a histogram. Times are ns."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from profd.summaries.tables import Integers

_GROWTH = 1.02  # of a bucket's bounds, so that its middle is within 1% of all that it holds
_BUCKETS_PER_LOG = 1 / math.log(_GROWTH)
BUCKET_BITS = 12  # enough for any duration
_MIN_COVERAGE = 0.9  # the share of a range's time with readings, for its GPU figures to be given


def bucket_in_sql(duration: str) -> str:
    return f"floor(ln(greatest({duration}, 1)) * '{_BUCKETS_PER_LOG!r}'::DOUBLE)::BIGINT"


def buckets_of(durations: Integers) -> NDArray[np.int32]:
    logs = durations.astype(np.float64)
    np.maximum(logs, 1, out=logs)
    np.log(logs, out=logs)
    logs *= _BUCKETS_PER_LOG
    return logs.astype(np.int32)


@dataclass(slots=True)
class GpuUse:
    """The GPU counters' readings over some ranges. Its fields are the columns `gpu_…`."""

    time: float = 0  # in processes whose GPUs are known
    observed: float = 0  # with a reading of utilization
    busy: float = 0  # that time, weighted by the reading
    metered: float = 0  # with a reading of energy or power
    microjoules: float = 0
    resolution: float = 0
    is_shared: bool = False

    def add(self, other: "GpuUse") -> None:
        self.time += other.time
        self.observed += other.observed
        self.busy += other.busy
        self.metered += other.metered
        self.microjoules += other.microjoules
        self.resolution = max(self.resolution, other.resolution)
        self.is_shared |= other.is_shared

    def times(self, factor: float) -> "GpuUse":
        sums = self.time, self.observed, self.busy, self.metered, self.microjoules
        time, observed, busy, metered, microjoules = (factor * each for each in sums)
        return GpuUse(time, observed, busy, metered, microjoules, self.resolution, self.is_shared)

    @property
    def utilization(self) -> float | None:
        is_known = self.observed > _MIN_COVERAGE * self.time
        return 100 * self.busy / self.observed if is_known else None

    @property
    def energy(self) -> float | None:
        """In joules."""
        return self.microjoules / 1e6 if self.metered > _MIN_COVERAGE * self.time else None


@dataclass(slots=True)
class Timing:
    count: int = 0
    total: float = 0
    in_children: float = 0
    shortest: float = math.inf
    longest: float = 0
    buckets: Counter[int] = field(default_factory=Counter)
    parameters: int | None = None
    gpu: GpuUse = field(default_factory=GpuUse)
    # Of `count`, the calls that layer_period left out. The sums hold estimates for them.
    estimated: int = 0

    @classmethod
    def of(cls, durations: Integers) -> "Timing":
        if not len(durations):
            return cls()
        buckets = Counter(buckets_of(durations).tolist())
        extremes = int(durations.min()), int(durations.max())
        return cls(len(durations), int(durations.sum()), 0, *extremes, buckets)

    def add(self, other: "Timing") -> None:
        self.count += other.count
        self.estimated += other.estimated
        self.total += other.total
        self.in_children += other.in_children
        self.shortest = min(self.shortest, other.shortest)
        self.longest = max(self.longest, other.longest)
        self.buckets.update(other.buckets)
        self.parameters = other.parameters if self.parameters is None else self.parameters
        self.gpu.add(other.gpu)

    def add_histogram(self, buckets: dict[int, int], total: int) -> None:
        """Adds calls of which nothing more is known. The longest call must have been added."""
        self.count += sum(buckets.values())
        self.total += total
        self.shortest = min([self.shortest, *(_GROWTH**bucket for bucket in buckets)])
        self.buckets.update(buckets)

    @property
    def recorded(self) -> int:
        """The calls that the histogram and the extremes are of."""
        return self.count - self.estimated

    @property
    def own(self) -> float:
        """Its self time."""
        return max(self.total - self.in_children, 0)

    @property
    def mean(self) -> float:
        return self.total / self.count

    def durations(self) -> list[tuple[float, int]]:
        """The middle of each bucket, with its calls, shortest first."""
        return [(_GROWTH ** (bucket + 0.5), n) for bucket, n in sorted(self.buckets.items())]

    def count_above(self, duration: float) -> int:
        return sum(n for bucket, n in self.buckets.items() if _GROWTH**bucket > duration)

    def nth(self, rank: int) -> float:
        """The duration that is this far from the shortest, which is number 1."""
        if not 1 < rank < self.recorded:
            return self.longest if rank > 1 else self.shortest
        for bucket in sorted(self.buckets):
            if (rank := rank - self.buckets[bucket]) <= 0:
                break
        return min(max(_GROWTH ** (bucket + 0.5), self.shortest), self.longest)

    def quantile(self, share: float) -> float:
        return self.nth(math.ceil(round(share * self.recorded, 6)))
