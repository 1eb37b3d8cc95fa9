"""Reads each counter's figures over the window, and for some their course in time."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from profd import evidence
from profd.summaries.merge import Merge
from profd.summaries.tables import Floats, Integers, Window, runs
from profd.trace.database import literal

GPU_MEMORY = re.compile(r"cuda\d+_allocated|gpu\d+_memory")  # of a process
_PLOTTED = re.compile(
    f"utilization|memory_used|power|temperature|sm_clock|cpu|rss|{GPU_MEMORY.pattern}"
)
# Diagnosis compares these between two stretches of time.
_COMPARED = (
    *(evidence.CPU_THROTTLED, evidence.CPUS_ALLOWED, evidence.MAJOR_FAULTS, evidence.DISK_READ),
    *(evidence.PRIVATE_MEMORY, evidence.RUN_QUEUE_DELAY, evidence.IO_PRESSURE),
    evidence.LOOP_LAG,
)
_WITH_TREND = "|".join([_PLOTTED.pattern, *_COMPARED])


@dataclass
class Trend:
    """A counter's means over equal parts of its process's time."""

    edges: Integers
    known: Floats
    area: Floats

    @property
    def means(self) -> Floats:
        return self.area / np.where(self.known > 0, self.known, math.nan)

    def mean_over(self, window: Window) -> float:
        """Of the parts that touch the window; NaN if there was no reading."""
        chosen = (self.edges[1:] > window[0]) & (self.edges[:-1] < window[1])
        return float(self.area[chosen].sum() / (self.known[chosen].sum() or math.nan))

    @property
    def middles(self) -> Integers:
        middles: Integers = self.edges[:-1] + np.diff(self.edges) // 2
        return middles


@dataclass
class Level:
    unit: str
    count: int
    lowest: float
    highest: float
    last: float
    time: float
    area: float
    trend: Trend | None = None
    time_by_value: Counter[int] = field(default_factory=Counter)  # of a mask

    @property
    def mean(self) -> float:
        mean = self.area / self.time if self.time else self.last
        return min(max(mean, self.lowest), self.highest)  # whatever the rounding


Levels = dict[tuple[int, str], Level]  # by process and name


def read_levels(merge: Merge) -> Levels:
    rows = merge.rows(f"""
        SELECT process, name, min(unit), sum(readings), min(lowest), max(highest),
            arg_max(latest, (stop, start)), sum(known), fsum(area)
        {merge.counters} GROUP BY ALL ORDER BY process, name""")
    levels = {(pid, name): Level(*figures) for pid, name, *figures in rows}
    masks = merge.rows(f"""
        SELECT process, name, latest, sum(known) {merge.counters} WHERE unit = 'mask'
        GROUP BY ALL ORDER BY ALL""")
    for pid, name, value, time in masks:
        levels[pid, name].time_by_value[int(value)] = time
    return levels


def add_trends(merge: Merge, levels: Levels, lifetimes: dict[int, Window], points: int) -> None:
    """Gives some counters their means over `points` parts of each lifetime."""
    widths = {pid: max(last - first, 0) // points + 1 for pid, (first, last) in lifetimes.items()}
    merge.register(
        "lifetimes", "process origin width", [(p, lifetimes[p][0], w) for p, w in widths.items()]
    )
    table = merge.table(f"""
        SELECT process, name, point, fsum(known * share) AS known, fsum(area * share) AS area
        FROM (SELECT *,
                (least(stop - origin, (point + 1) * width)
                    - greatest(start - origin, point * width)) / (stop - start) AS share
            FROM (SELECT *, unnest(range(greatest((start - origin) // width, 0),
                    least((stop - origin) // width + 1, {points}))) AS point
                {merge.counters} JOIN lifetimes USING (process)
                WHERE stop > greatest(start, origin)
                    AND regexp_full_match(name, {literal(_WITH_TREND)})))
        GROUP BY ALL ORDER BY process, name, point""")
    for run in runs(table["process"], table["name"]):
        pid = int(table["process"][run.start])
        trend = Trend(
            lifetimes[pid][0] + widths[pid] * np.arange(points + 1), *np.zeros((2, points))
        )
        trend.known[table["point"][run]] = table["known"][run]
        trend.area[table["point"][run]] = table["area"][run]
        levels[pid, table["name"][run.start]].trend = trend
