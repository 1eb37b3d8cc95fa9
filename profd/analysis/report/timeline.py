"""The plots of one job, which share a time axis. timeline.js draws them.

Each is a dict with a `kind`, a `title` and a `unit`. Its `x` are seconds from the job's start, and
each of its `series` has a `label` and `y`, whose values hold from one x to the next.
"""

import math
import re
import time
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profd import evidence
from profd.analysis.report.findings import STACKED, ShownFinding
from profd.diagnosis.job import Job
from profd.diagnosis.wording import SECOND, iterations
from profd.summaries.reading.counters import GPU_MEMORY
from profd.summaries.reading.loops import Loop
from profd.summaries.tables import Floats, Integers
from profd.text import printable

Plot = dict[str, Any]

_POINTS = 300  # of a counter, and of a row of the heat map
_MAX_LINES = 8  # in a plot
_MAX_RANKS = 64  # in the heat map
_DIGITS = 4  # significant ones, of a value
# By whose counter it is and its name: the title of its plot, and whether that is shown at first.
_COUNTERS = {
    ("gpu", "utilization"): ("GPU utilization", True),
    ("gpu", "memory_used"): ("GPU memory", True),
    ("process", evidence.LOOP_LAG): ("Mean lag of the event loop", True),
    ("process", evidence.CPU): ("CPU of each process", True),
    ("process", evidence.RSS): ("Memory of each process", True),
    ("process", "gpu_memory"): ("GPU memory of each process", False),
    ("process", "allocated"): ("Memory of PyTorch's tensors on the GPU", False),
    ("process", evidence.RUN_QUEUE_DELAY): ("Time without a core", False),
    ("gpu", "power"): ("GPU power", False),
    ("gpu", "temperature"): ("GPU temperature", False),
    ("gpu", "sm_clock"): ("GPU clock", False),
    ("host", "cpu"): ("CPU of the host", False),
    ("host", "memory_used"): ("Memory of the host", False),
}


def values(numbers: NDArray[Any]) -> list[float | None]:
    """Rounds them, to keep the page small. NaN becomes a gap."""
    return [None if math.isnan(x) else float(f"{x:.{_DIGITS}g}") for x in numbers.tolist()]


def times(job: Job, ns: NDArray[Any]) -> list[float]:
    seconds: list[float] = ((ns - job.window[0]) / SECOND).round(4).tolist()
    return seconds


def _edges(job: Job) -> Integers:
    since, until = job.window
    return since + np.linspace(0, until - since, _POINTS + 1).astype(np.int64)


def _at(edges: Integers, starts: Integers, end: int, held: Floats) -> Floats:
    """The value that held in the middle of each interval, and once more for the last edge."""
    middles = edges[:-1] + np.diff(edges) // 2
    found = np.where(
        (middles >= starts[0]) & (middles < end),
        held[starts.searchsorted(middles, "right") - 1],
        np.nan,
    )
    return np.append(found, found[-1])


def _label(job: Job, pid: int) -> str:
    catalog = job.catalog
    process = catalog.processes[pid]
    label = process.name.partition(":")[0] if process.uuid else process.name
    if process.is_program:
        name = process.name if process.rank is None else f"rank {process.rank}"
        label = f"{name} (pid {catalog.own_pids[pid]})"
    is_ambiguous = catalog.has_many_hosts and process.host not in label
    return printable(f"{label} on {process.host}" if is_ambiguous else label)


def _loops(job: Job) -> dict[int, Loop]:
    """The main loop of each of the job's processes, by rank."""
    ranks = {pid: job.catalog.processes[pid].rank for pid in job.loops}
    pids = sorted(ranks, key=lambda pid: (ranks[pid] is None, ranks[pid], job.lifetime(pid)))
    return {pid: job.loops[pid] for pid in pids if len(job.loops[pid].blocks["start"])}


def _attempts_of_one_rank(job: Job, findings: list[ShownFinding]) -> list[int]:
    """Returns the process that the findings name, or else the first, and its rank's other attempts.

    Attempts follow one another, so a process that ran at the same time as a chosen one is none.
    """
    loops, processes = _loops(job), job.catalog.processes
    named = (each.finding.pid for each in findings if each.finding.pid in loops)
    first = next(named, next(iter(loops)))
    pids: list[int] = []
    for pid in sorted(loops, key=lambda pid: loops[pid].first.start):
        is_alike = pid == first or processes[pid].rank == processes[first].rank
        others = (loops[each] for each in {*pids, first} - {pid})
        if is_alike and all(
            loops[pid].end < x.first.start or x.end < loops[pid].first.start for x in others
        ):
            pids.append(pid)
    return pids


def _steps(job: Job, pids: list[int]) -> Plot:
    """Mean times by phase. A block may hold many steps, so its slowest is drawn as a dot too."""
    loops = [job.loops[pid] for pid in pids]
    x, columns = [], defaultdict(list)
    for loop in loops:
        blocks = loop.blocks
        x.append(np.append(blocks["start"], blocks["stop"].max()))
        phases = {} if loop.is_concurrent else {name: blocks[name] for name in STACKED}
        phases["other"] = (blocks["duration"] - sum(phases.values())).clip(0)
        slowest = np.full(len(blocks["start"]), np.nan)
        for step in () if loop.is_of_requests else loop.slowest:
            row = int(blocks["start"].searchsorted(step.start, "right")) - 1
            if blocks["calls"][row] > 1 and x[-1][0] <= step.start < x[-1][-1]:
                slowest[row] = np.fmax(slowest[row], step.duration)
        means = {name: phases.get(name, 0) / blocks["calls"] for name in (*STACKED, "other")}
        for name, column in (means | {"slowest": slowest, "number": blocks["number"]}).items():
            columns[name].append(np.append(column, np.nan))
    joined = {name: np.concatenate(parts) for name, parts in columns.items()}
    numbers, slowest = joined.pop("number"), joined.pop("slowest")
    series = [
        {"label": name, "y": values(ns / SECOND)} for name, ns in joined.items() if np.nansum(ns)
    ]
    what = "requests" if loops[0].is_of_requests else iterations(loops[0]).replace("`", "")
    return {
        "kind": "steps",
        "title": f"Time of {what}, in {_label(job, pids[0])}",
        "unit": "s",
        "x": times(job, np.concatenate(x)),
        "series": series,
        "slowest": values(slowest / SECOND),
        "numbers": [None if math.isnan(each) else int(each) for each in numbers.tolist()],
        "noun": "step" if iterations(loops[0]) == "steps" else "number",
    }


def _heat_map(job: Job) -> Plot | None:
    """Each rank's step time less its waits for the others, with which they would all look alike."""
    edges, rows = _edges(job), dict[int, Floats]()
    for pid, loop in _loops(job).items():
        if (rank := job.catalog.processes[pid].rank) is not None:
            blocks = loop.blocks
            work = (blocks["training"] - blocks["communication"]).clip(0) / blocks["calls"] / SECOND
            row = _at(edges, blocks["start"], blocks["stop"].max(), work)
            rows[rank] = np.fmax(rows.get(rank, row), row)
    rows = {rank: row for rank, row in rows.items() if not np.isnan(row).all()}
    if len(rows) < 2:
        return None
    shown = sorted(sorted(rows, key=lambda rank: -float(np.nanmean(rows[rank])))[:_MAX_RANKS])
    median, high = np.nanquantile(list(rows.values()), [0.5, 0.99]).tolist()
    title = "Each rank's step time, less its waits for the others"
    return {
        "kind": "ranks",
        "title": title + f": the {len(shown)} slowest of {len(rows):,}" * (len(shown) < len(rows)),
        "unit": "s",
        "x": times(job, edges),
        "series": [{"label": f"rank {rank}", "y": values(rows[rank])} for rank in shown],
        "scale": [0.8 * median, max(min(high, 3 * median), 1.3 * median, 1e-9)],
    }


def _measured(job: Job) -> dict[int, str]:
    """The job's processes, hosts and GPUs. If it is not known to use any, those of its hosts."""
    processes = job.catalog.processes
    hosts = {processes[pid].host for pid in job.pids}
    used = {gpu for _, process in job.processes for gpu in process.gpus}
    others = (p for p in processes.values() if not p.is_program and p.host in hosts)
    return dict.fromkeys(job.pids, "process") | {
        each.pid: "gpu" if each.uuid else "host"
        for each in others
        if not (each.uuid and used) or each.pid in used
    }


def _counters(job: Job) -> list[Plot]:
    edges, kinds = _edges(job), _measured(job)
    lines: defaultdict[tuple[str, str], list[tuple[str, Floats]]] = defaultdict(list)
    units = {}
    for (pid, name), level in job.summary.levels.items():
        name = re.sub(r"^cuda\d+_|\d+", "", name) if GPU_MEMORY.fullmatch(name) else name
        if (key := (kinds.get(pid, ""), name)) in _COUNTERS and (trend := level.trend):
            means = _at(edges, trend.edges[:-1], trend.edges[-1], trend.means)
            if not np.isnan(means).all():
                lines[key].append((_label(job, pid), means))
                units[key] = "ms" if name == evidence.LOOP_LAG else level.unit
    plots = []
    for key in filter(lines.__contains__, _COUNTERS):
        (title, is_main), shown = _COUNTERS[key], lines[key]
        if len(shown) > _MAX_LINES:
            title += f": the highest and the lowest of {len(shown):,}"
            shown = sorted(shown, key=lambda each: -float(np.nanmean(each[1])))
            shown = shown[: _MAX_LINES - 2] + shown[-2:]
        series = [{"label": label, "y": values(means)} for label, means in shown]
        plot = {"kind": "lines", "title": title, "unit": units[key], "is_extra": not is_main}
        plots.append(plot | {"x": times(job, edges), "series": series})
    return plots


def timeline_of(job: Job, findings: list[ShownFinding], latencies: list[Plot]) -> dict[str, Any]:
    start, end = (each / SECOND for each in job.window)
    steps = _steps(job, _attempts_of_one_rank(job, findings)) if _loops(job) else None
    spans = [
        {"number": each.number, "from": each.span[0] - start, "to": each.span[1] - start}
        for each in findings
        if each.span
    ]
    plots = filter(None, [*latencies, steps, _heat_map(job), *_counters(job)])
    return {
        "start": start,
        "utc_offset": time.localtime(start).tm_gmtoff,  # so that the plots agree with the text
        "length": max(end - start, 1e-3),
        "spans": spans,
        "plots": list(plots),
    }
