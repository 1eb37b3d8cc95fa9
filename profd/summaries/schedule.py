"""Works out what an owner's folder still needs, from its files' names and the compacted indexes.

Each trace has a summary beside it. Those of one hour are compacted when it is over, or sooner if
they are many or large. No other state is kept, so after a crash the next scan of the folder finds
the same work.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from profd.errors import Error
from profd.summaries.file import StoredSummary
from profd.trace import folder
from profd.trace.catalog import Input

MAX_COMPACTED = 128  # summaries that are made into one
_MAX_SHARE = 0.25  # of max_total_size, for the summaries that have yet to be compacted
_LATE_NS = 10 * 10**9  # how long after an hour its last trace may still be on its way

# By a compacted summary's path and inode, the names of those that it was made of.
_Covered = dict[tuple[Path, int], frozenset[str]]


class Backlog(NamedTuple):
    to_summarize: list[Path]  # traces, oldest first
    to_compact: list[list[Path]]


class Schedule:
    def __init__(self, is_skipped: Callable[[Path], bool]) -> None:
        """`is_skipped` tells the files to leave alone: they are being dealt with, or cannot be."""
        self._is_skipped = is_skipped
        self._covered: _Covered = {}

    def backlog(self, owner_folders: list[Path], max_total_size: int) -> Backlog:
        backlog = Backlog([], [])
        known, self._covered = self._covered, {}
        max_bytes = _MAX_SHARE * max_total_size / max(len(owner_folders), 1)
        for path in owner_folders:
            with contextlib.suppress(FileNotFoundError):  # retention has just been there
                self._add_backlog(path, max_bytes, known, backlog)
        return backlog

    def _add_backlog(self, path: Path, max_bytes: float, known: _Covered, backlog: Backlog) -> None:
        names = sorted(os.listdir(path))
        summaries = set(filter(folder.is_stored_summary, names))
        traces = (each for each in names if folder.is_finished_trace(each))
        missing = [path / each for each in traces if folder.summary_name(each) not in summaries]
        missing = [each for each in missing if not self._is_skipped(each)]
        backlog.to_summarize.extend(missing)

        compacted = {each for each in summaries if each.endswith(folder.COMPACTED)}
        waiting = summaries - compacted
        hours = set(map(_hour, waiting))
        for each in (path / name for name in compacted if _hour(name) in hours):
            key = each, each.stat().st_ino
            self._covered[key] = known[key] if key in known else _made_of(each)
            waiting -= self._covered[key]

        this_hour = folder.format_time(time.time_ns() - _LATE_NS)[: folder.HOUR_LENGTH]
        incomplete = {_hour(each.name) for each in missing}
        compacted_until = max(map(folder.end_of, compacted), default="")
        for hour, of_hour in itertools.groupby(sorted(waiting, key=folder.end_of), _hour):
            group = [path / name for name in of_hour if not self._is_skipped(path / name)]
            group = group[:MAX_COMPACTED]
            is_large = sum(each.stat().st_size for each in group) > max_bytes
            is_over = hour < this_hour and hour not in incomplete
            # Retention takes any summary within a compacted one's span for a part of it.
            is_late = any(folder.end_of(each.name) <= compacted_until for each in group)
            if len(group) == MAX_COMPACTED or (len(group) > 1 and (is_large or is_over)) or is_late:
                backlog.to_compact.append(group)


def _hour(name: str) -> str:
    return folder.end_of(name)[: folder.HOUR_LENGTH]


def _made_of(path: Path) -> frozenset[str]:
    """Returns the names of the summaries that a compacted one was made of.

    A damaged one covers nothing, so what is left of its summaries is compacted again.
    """
    try:
        summary = StoredSummary.of(Input.of_path(path))
        summary.read()
    except Error:
        return frozenset()
    return frozenset(folder.summary_name(each.name) for each in summary.index.traces)
