"""A server's latency over time, by route. Summaries have no args, so this reads the traces."""

from collections import defaultdict
from typing import Any

import numpy as np

from profd.analysis.report.timeline import Plot, times, values
from profd.diagnosis.job import Job
from profd.diagnosis.wording import SECOND, when
from profd.events import Batch, Ending, Kind
from profd.summaries.building.args import parse_args
from profd.summaries.servers import is_untimed
from profd.summaries.tables import Integers
from profd.text import count, printable
from profd.trace.batches import read_batches
from profd.trace.catalog import TraceFile
from profd.trace.loader import open_loader

_PERCENTILES = 50, 90, 99
_SERVER_ERRORS = range(500, 600)  # HTTP statuses
_MAX_ROUTES = 6  # routes that are plotted, those with the most total time first
_MAX_POINTS = 200
_MIN_REQUESTS = 30  # for each point, on average
# The newest traces are read, within these limits, so that a report takes seconds.
_MAX_FILES = 120
_MAX_RANGES = 2_000_000
_MAX_ROUTE_LENGTH = 100  # characters
_WHAT_IS_TIMED = (
    "A request is timed from when the application gets it, so a wait for a busy event loop before "
    "that is missing. Health checks and streamed responses are left out."
)


def _newest_files(job: Job, pids: set[int]) -> tuple[list[TraceFile], bool]:
    """Returns the processes' newest traces, and whether those are all that they had."""
    own = [file for file in job.catalog.files if not pids.isdisjoint(file.pids.values())]
    chosen: list[TraceFile] = []
    ranges = 0
    for file in reversed(own):
        ranges += sum(part.ranges for part in file.manifest.presence.values())
        if not file.has_detail or len(chosen) == _MAX_FILES or (chosen and ranges > _MAX_RANGES):
            break
        chosen.append(file)
    return chosen, len(chosen) == len(own)


def _route(args: dict[str, Any]) -> str:
    words = [str(args[key]) for key in ("method", "route") if "route" in args and key in args]
    return " ".join(words)[:_MAX_ROUTE_LENGTH]


def _add_requests(found: dict[str, list[Integers]], batch: Batch, name: str, shift: int) -> None:
    """Adds the batch's requests to their routes, as rows of starts, durations and failures."""
    rows = batch.rows[batch.rows["kind"] == Kind.RANGE]
    is_named = np.array([label.name == name for label in batch.labels], bool)[rows["label"]]
    rows = rows[is_named & np.isin(rows["ending"], (Ending.FINISHED, Ending.FAILED))]
    by_route: defaultdict[str, list[int]] = defaultdict(list)
    server_errors = []
    for details in np.unique(rows["details"]).tolist():
        if not is_untimed(text := batch.details[details].args):
            args = parse_args(text)
            by_route[_route(args)].append(details)
            if args.get("status") in _SERVER_ERRORS:
                server_errors.append(details)
    for route, own_details in by_route.items():
        own = rows[np.isin(rows["details"], own_details)]
        failed = (own["ending"] == Ending.FAILED) | np.isin(own["details"], server_errors)
        found[route].append(np.array([own["start"] + shift, own["end"] - own["start"], failed]))


def _plot(job: Job, route: str, starts: Integers, durations: Integers, failed: Integers) -> Plot:
    points = min(max(len(starts) // _MIN_REQUESTS, 1), _MAX_POINTS)
    first, length = starts.min(), np.ptp(starts) + 1
    edges = first + np.linspace(0, length, points + 1).astype(np.int64)
    order = starts.argsort()
    parts = np.split(durations[order], starts[order].searchsorted(edges[1:-1]))
    gap = [np.nan] * len(_PERCENTILES)
    rows = [np.percentile(p, _PERCENTILES, method="inverted_cdf") if len(p) else gap for p in parts]
    columns = np.array([*rows, rows[-1]]).T / SECOND
    title = f"Latency of {route or 'requests'}: {count(len(starts), 'request')}"
    return {
        "kind": "lines",
        "title": printable(f"{title}, {failed.sum():,} failed" if failed.any() else title),
        "unit": "s",
        "x": times(job, edges),
        "series": [
            {"label": f"p{percent}", "y": values(column)}
            for percent, column in zip(_PERCENTILES, columns, strict=True)
        ],
    }


def plots(job: Job) -> tuple[list[Plot], list[str]]:
    """Returns a plot for each of the busiest routes, and notes on what they leave out."""
    names = {pid: loop.name for pid, loop in job.loops.items() if loop.is_of_requests}
    if not names:
        return [], []
    files, are_all = _newest_files(job, set(names))
    found: defaultdict[str, list[Integers]] = defaultdict(list)
    with open_loader() as loader:
        for file in files:
            for batch in read_batches(loader, file):
                if name := names.get(file.pids[batch.process.pid]):
                    _add_requests(found, batch, name, file.shift)
    since, until = job.window
    joined = ((route, np.hstack(parts)) for route, parts in found.items())
    within = {route: x[:, (x[0] >= since) & (x[0] <= until)] for route, x in joined}
    routes = sorted((r for r in within if within[r].size), key=lambda r: -int(within[r][1].sum()))
    notes = [_WHAT_IS_TIMED]
    if not files:
        notes.append("There is no latency by route, since these traces have been deleted.")
    elif not are_all:
        notes.append(
            f"Latency by route is shown from {when(files[-1].span()[0])} on. For an earlier time "
            "whose traces are still kept, make a report with --since and --until."
        )
    if len(routes) > _MAX_ROUTES:
        notes.append(
            f"These are the {_MAX_ROUTES} routes with the most time, of {len(routes):,}. "
            "`profctl stats --by arg:route` has them all."
        )
    return [_plot(job, route, *within[route]) for route in routes[:_MAX_ROUTES]], notes
