"""Keeps the watcher's findings, for `status` and metrics.

Successive diagnoses find the same problems again. This module matches them up, so that each is
reported only when it is new, much worse or over.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from profd.daemon.peers import Owner
from profd.events import Process

Row = dict[str, Any]  # a finding, as `advise --format json` gives it

_MUCH_WORSE = 2  # a finding is reported again when its severity has grown by this factor
_RECURRENCE_S = 300  # a fault that comes and goes has ended when it stays away for this long
HANG_OVER_S = 5  # a hang has ended when it was last seen this long ago
_SAME_HANG_S = 1  # two hangs of a job whose starts are closer than this are the same one
_CRASH_ACTIVE_S = 600  # a crash counts as active for this long after it is reported
_SHOWN_S = 3600  # a finding that has ended is still listed for this long
_MAX_SHOWN = 50  # findings in one reply
_MAX_KEPT = 1000  # findings of one owner


class State(str, Enum):
    NEW = "new"
    WORSE = "worse"
    ENDED = "ended"


def is_about_process(facts: dict[str, Any], process: Process) -> bool:
    """Whether a finding's evidence names the process's job or, if it names no job, its pid."""
    return bool(process.job == facts["job"] if facts["job"] else process.pid == facts["pid"])


def _start_of_hang(row: Row, known: Iterable["Entry"]) -> float:
    """Returns a hang's start as it was first reported.

    A diagnosis of other files maps the clocks a little differently, and so gives another start.
    """
    job, start = row["evidence"]["job"], row["evidence"]["time"]
    starts = (each.began for each in known if each.check == "hang" and each.facts["job"] == job)
    return float(next((each for each in starts if abs(each - start) < _SAME_HANG_S), start))


def _key_of(row: Row, known: Iterable["Entry"]) -> tuple[object, ...]:
    """Returns what identifies a finding across diagnoses. The rank that it names can change."""
    check, facts = row["check"], row["evidence"]
    whose = facts["job"], facts["pid"] if check == "crash" or not facts["job"] else None
    if check == "hang":
        return check, *whose, _start_of_hang(row, known) if facts.get("ranges") else None
    if check == "blocked_loop":
        return check, *whose, row["where"].partition(" (")[0]
    return check, *whose, facts.get("phase"), facts.get("uuid")


def _severity(row: Row) -> float:
    """Returns a finding's main figure. That is never its cost, which grows merely with time."""
    facts = row["evidence"]
    if "after_s" in facts:
        return float(facts["after_s"])
    return float(facts.get("longest_s") or facts.get("duration_s") or facts.get("share") or 0)


def over_at(row: Row) -> float:
    """Returns the Unix time at which a finding ends unless it is seen again, or infinity."""
    facts = row["evidence"]
    if "stuck_s" in facts:
        return float(facts["time"] + facts["stuck_s"] + HANG_OVER_S)
    grace = 0 if "after_s" in facts else _RECURRENCE_S
    return float(facts.get("until") or math.inf) + grace


class Coverage(NamedTuple):
    """The time that one diagnosis covered, in Unix seconds."""

    since: float  # 0 if it covered the running jobs from their start
    until: float
    is_quick: bool = False


@dataclass(eq=False)
class Entry:
    """One finding, as it is followed from one diagnosis to the next."""

    owner: Owner
    row: Row
    state: State  # as it was last reported
    reported_at: float  # in Unix seconds
    began: float  # in Unix seconds
    severity: float  # when it was last reported
    is_ongoing: bool
    is_recent: bool  # only quick diagnoses found it; over a job's whole run it may not stand out
    id: int = field(default_factory=itertools.count(1).__next__)

    @property
    def check(self) -> str:
        return str(self.row["check"])

    @property
    def facts(self) -> dict[str, Any]:
        return dict(self.row["evidence"])

    @property
    def is_active(self) -> bool:
        if self.check == "crash":
            return time.time() < self.reported_at + _CRASH_ACTIVE_S
        return self.is_ongoing

    def describe(self) -> Row:
        return self.row | {
            "id": self.id,
            "state": self.state.value,
            "active": self.is_active,
            "reported_at": round(self.reported_at, 3),
            "uid": self.owner.uid,
        }

    def is_ended_by_absence_from(self, coverage: Coverage) -> bool:
        """Whether a diagnosis that did not find it shows that it is over."""
        if not self.is_ongoing or self.reported_at >= coverage.until:
            return False
        if self.row["evidence"].get("until"):
            return coverage.is_quick and over_at(self.row) <= coverage.until
        return coverage.since <= self.began and (coverage.is_quick or not self.is_recent)

    def end(self) -> "Entry":
        self.state, self.reported_at, self.is_ongoing = State.ENDED, time.time(), False
        return self


class Findings:
    """Owned by the event loop. Any thread may call `entries`."""

    def __init__(self) -> None:
        self.problem: str | None = None  # why the watcher's last diagnosis failed
        self.hook_problem: str | None = None
        self._owners: dict[Owner, dict[tuple[object, ...], Entry]] = {}

    def entries(self, viewer: Owner | None = None) -> list[Entry]:
        owners = self._owners.copy().items()
        return [e for owner, own in owners if viewer in (None, owner) for e in own.copy().values()]

    def describe(self, viewer: Owner | None) -> list[Row]:
        """Returns the findings for `status`: the active ones first, and then the latest."""
        since = time.time() - _SHOWN_S
        shown = [
            each for each in self.entries(viewer) if each.is_active or each.reported_at > since
        ]
        shown.sort(key=lambda each: (not each.is_active, -each.reported_at))
        return [each.describe() for each in shown[:_MAX_SHOWN]]

    def update(self, owner: Owner, rows: list[Row], coverage: Coverage) -> list[Entry]:
        """Takes all the findings of one diagnosis, and returns those that are to be reported."""
        known = self._owners.setdefault(owner, {})
        found = {_key_of(row, known.values()): row for row in reversed(rows)}  # the costliest wins
        absent = (entry for key, entry in known.items() if key not in found)
        to_report = [entry.end() for entry in absent if entry.is_ended_by_absence_from(coverage)]
        for key, row in reversed(found.items()):
            entry, facts = known.get(key), row["evidence"]
            is_ongoing = over_at(row) > coverage.until and row["check"] != "crash"
            last_seen = facts.get("until") or (coverage.until if is_ongoing else 0)
            if not entry or (not entry.is_ongoing and last_seen > entry.reported_at):
                began, severity = facts.get("time") or coverage.since, _severity(row)
                known[key] = Entry(
                    owner,
                    row,
                    State.NEW,
                    time.time(),
                    began,
                    severity,
                    is_ongoing,
                    coverage.is_quick,
                )
                to_report.append(known[key])
            elif entry.is_ongoing:
                entry.row, entry.is_recent = row, entry.is_recent and coverage.is_quick
                if not is_ongoing:
                    to_report.append(entry.end())
                elif _severity(row) >= _MUCH_WORSE * entry.severity > 0:
                    entry.state, entry.reported_at = State.WORSE, time.time()
                    entry.severity = _severity(row)
                    to_report.append(entry)
        for key in list(known)[:-_MAX_KEPT]:
            del known[key]
        return to_report

    def end_unless(self, is_running: Callable[[Entry], bool]) -> Iterator[Entry]:
        """Ends the findings of jobs that have ended, and forgets owners that have long gone."""
        for owner, known in list(self._owners.items()):
            yield from (e.end() for e in known.values() if e.is_ongoing and not is_running(e))
            since = time.time() - _SHOWN_S
            if not any(is_running(each) or each.reported_at > since for each in known.values()):
                del self._owners[owner]
