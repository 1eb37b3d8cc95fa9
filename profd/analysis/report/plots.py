"""The data for the report's plots, which page.html draws as SVG."""

import copy
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profd.diagnosis.job import Job
from profd.diagnosis.wording import iterations, took
from profd.summaries.reading.counters import PLOTTED
from profd.summaries.reading.loops import Loop
from profd.summaries.reading.summary import Summary
from profd.summaries.tables import Floats
from profd.trace.catalog import Catalog
from profd.units import about_size

WIDTH = 400  # of a plot, in SVG units
HEIGHT = 120
_MAX_LINES = 8  # in a plot
_MAX_ROWS = 128  # ranks in a heat map
_MAX_COLUMNS = 100  # of a heat map; past that, a column holds several steps
# These plots come first.
_ORDER = ("GPU utilization", "GPU memory_used", "GPU power", "GPU temperature", "GPU sm_clock")


class Series(NamedTuple):
    label: str
    x: Floats
    y: Floats  # NaN is a gap


@dataclass
class Plot:
    title: str
    lines: list[tuple[str, str]]  # a label and an SVG path
    more: int  # lines that are left out
    # The labels of the x axis, then of the y axis.
    left: str
    right: str
    middle: str
    top: str


@dataclass
class HeatMap:
    title: str
    first: int  # the numbers of its first and last steps
    last: int
    low: str  # the labels of its scale
    high: str
    rows: list[tuple[str, list[tuple[int, float, str]]]]  # each cell's column, heat and words
    columns: int


def _path(x: Floats, y: Floats) -> str:
    points = zip(x.tolist(), y.tolist(), strict=True)
    runs = itertools.groupby(points, lambda point: math.isnan(point[1]))
    drawn = ([f"{a:.1f},{b:.1f}" for a, b in run] for is_gap, run in runs if not is_gap)
    return "".join(f"M{run[0]}L{' '.join(run)}" for run in drawn)


def _plot(
    title: str,
    series: list[Series],
    x_text: Callable[[float], str],
    y_text: Callable[[float], str],
    top: float = 0,
) -> Plot:
    """Scales the series to the plot. Of too many, it keeps the lowest and the highest."""
    if more := max(len(series) - _MAX_LINES, 0):
        series = sorted(series, key=lambda each: float(np.nanmean(each.y)))
        series = series[: _MAX_LINES // 2] + series[-_MAX_LINES // 2 :]
    left, right = min(s.x[0] for s in series), max(s.x[-1] for s in series)
    top = max(top, *(float(np.nanmax(each.y)) for each in series)) or 1
    lines = [
        (label, _path((x - left) / (right - left or 1) * WIDTH, (1 - y / top) * HEIGHT))
        for label, x, y in series
    ]
    return Plot(title, lines, more, x_text(left), x_text(right), y_text(top / 2), y_text(top))


def _label(catalog: Catalog, pid: int) -> str:
    process = catalog.processes[pid]
    label = f"{process.title} ({catalog.own_pids[pid]})" if process.is_program else process.name
    return (
        f"{label} on {process.host}"
        if catalog.has_many_hosts and process.host not in label
        else label
    )


def _of_job(job: Job, text: str) -> str:
    return f"{text}, job {job.group}" if isinstance(job.group, str) else text


def _in_order(job: Job) -> list[tuple[int, Loop]]:
    """The main loop of each of the job's processes, by rank."""
    processes = job.catalog.processes
    loops = [(pid, loop) for pid, loop in job.loops.items() if loop.count > 1]
    return sorted(
        loops, key=lambda each: (processes[each[0]].rank is None, processes[each[0]].rank)
    )


def step_times(job: Job) -> Plot | None:
    """Plots the duration of each process's steps, if the job has any."""
    if not (loops := _in_order(job)):
        return None
    series = [
        Series(_label(job.catalog, pid), (b.keys << b.shift) * 1.0, b.longest) for pid, b in loops
    ]
    title = f"Duration of {iterations(loops[0][1])}"
    if shift := max(loop.shift for _, loop in loops):
        title += f", the longest of each {1 << shift:,}"
    return _plot(_of_job(job, title), series, lambda x: f"number {x:,.0f}", took)


def heat_map(job: Job) -> HeatMap | None:
    """Shows each rank's time in each step, less its waits for the others.

    With the waits, ranks that keep in step would all look alike. None if there is only one rank.
    """
    processes = job.catalog.processes
    loops = {pid: copy.copy(b) for pid, b in _in_order(job) if processes[pid].rank is not None}
    if len(loops) < 2:
        return None
    first = min(int(loop.keys[0]) << loop.shift for loop in loops.values())
    last = max(loop.last.number for loop in loops.values())
    shift = max(((last - first) // _MAX_COLUMNS).bit_length(), *(b.shift for b in loops.values()))
    work = {}
    for pid, loop in loops.items():
        loop.widen(shift - loop.shift)
        work[pid] = (loop.sums[:, 1] - loop.sums[:, 2]).clip(0) / loop.sums[:, 0]
    shown = set(sorted(work, key=lambda pid: -float(work[pid].mean()))[:_MAX_ROWS])
    median, high = np.quantile(np.concatenate(list(work.values())), [0.5, 0.99]).tolist()
    low, high = 0.8 * median, max(min(high, 3 * median), 1.3 * median, 1)

    def heat(ns: float) -> float:
        return round(min(max((ns - low) / (high - low), 0), 1), 2)

    rows = [
        (
            f"rank {processes[pid].rank}",
            [
                (key - (first >> shift), heat(ns), f"{key << shift}: {took(ns)}")
                for key, ns in zip(loop.keys.tolist(), work[pid].tolist(), strict=True)
            ],
        )
        for pid, loop in loops.items()
        if pid in shown
    ]
    title = "Each rank's time in each step, less its waits for the others"
    title += f": the {len(rows)} slowest of {len(loops):,}" * (len(rows) < len(loops))
    columns = (last >> shift) - (first >> shift) + 1
    return HeatMap(_of_job(job, title), first, last, took(low), took(high), rows, columns)


def _clock(ns: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(ns / 1e9))


def counters(summary: Summary, catalog: Catalog) -> list[Plot]:
    """Returns a plot for each counter, those of GPUs first."""
    groups: defaultdict[tuple[str, str], list[Series]] = defaultdict(list)
    used = {gpu for process in summary.processes.values() for gpu in process.gpus}
    for (pid, name), level in summary.levels.items():
        process = catalog.processes[pid]
        is_unrelated_gpu = (
            process.uuid and used and pid not in used and catalog.selection.names_programs
        )
        is_plotted = PLOTTED.fullmatch(name) and not is_unrelated_gpu
        if is_plotted and level.trend and level.trend.known.any():
            kind = "GPU" if process.uuid else "Process" if process.is_program else "Host"
            series = Series(
                _label(catalog, pid), level.trend.middles.astype(np.float64), level.trend.means
            )
            groups[f"{kind} {name}", level.unit].append(series)

    def plot(title: str, unit: str) -> Plot:
        words = about_size if unit == "bytes" else lambda value: f"{value:.0f} {unit}"
        return _plot(title, groups[title, unit], _clock, words, 100 * (unit == "%"))

    positions = {title: position for position, title in enumerate(_ORDER)}
    return [
        plot(*key) for key in sorted(groups, key=lambda k: (positions.get(k[0], len(positions)), k))
    ]
