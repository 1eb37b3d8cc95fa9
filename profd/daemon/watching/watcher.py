"""Decides when to diagnose each owner's jobs. Times are monotonic ns.

A quick diagnosis follows a death, a silence, a stall or a change in step time. Routine ones run as
often as their share of a core allows. diagnoser.py says what each kind reads.
"""

import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from profd import wall_clock
from profd.daemon.ingest.client import Client
from profd.daemon.observers.findings import HANG_OVER_S, Entry, over_at
from profd.daemon.observers.progress import ProgressObserver
from profd.daemon.peers import Owner
from profd.daemon.server.context import Context
from profd.daemon.watching.diagnoser import QUICK_WINDOW_S, Diagnoser
from profd.daemon.watching.hook import Hook
from profd.daemon.watching.reporter import Reporter, is_about
from profd.daemon.watching.silences import Silences
from profd.daemon.watching.trends import Trends
from profd.errors import Error
from profd.summaries.tables import Tables

log = logging.getLogger(__name__)

_SECOND = 10**9
_POLL_S = 1.0  # between checks of whether a diagnosis is due
_SILENCE_PERIOD = 5 * _SECOND  # between reads of the clients' open ranges
_SETTLING = _SECOND  # to wait after a death, since other processes of the job may die with it
_ROUTINE_SHARE = 0.002  # of a core, for the routine diagnoses of all owners together
_QUICK_RESERVE = 60 * _SECOND  # CPU time that one owner's quick diagnoses may use in a burst
_QUICK_SHARE = 0.05  # of a core, for one owner's quick diagnoses once that reserve is used up
_MAX_QUICK_DIAGNOSES = 4  # at the same time
_MAX_TRIES = 3  # of a quick diagnosis that fails
_FINISH_TIMEOUT_S = 8  # for a stopping daemon's last diagnosis; `profctl run` kills it after ten


@dataclass
class _Watched:
    """What the watcher keeps for one owner."""

    routine_at: int  # when its last routine diagnosis began, or else when its first client came
    trends: Trends = field(default_factory=Trends)
    died_at: int = 0  # when one of its processes last died
    flushed_at: int = 0  # when its file was last finished for a diagnosis
    wants_diagnosis: bool = False  # a quick one
    wants_flush: bool = False  # its file must be finished before that diagnosis
    is_diagnosing: bool = False  # a quick diagnosis is queued or running
    cpu_paid_at: int = 0  # when _QUICK_SHARE will have paid for its quick diagnoses so far
    # Findings that may be over: when to diagnose again, or None once that has been done.
    rechecks: dict[tuple[Entry, float], int | None] = field(default_factory=dict)


class Watcher:
    """Owned by the event loop. The thread that builds summaries calls `note_summary`."""

    def __init__(self, context: Context, progress: ProgressObserver, tasks: TaskGroup) -> None:
        self._context, self._progress, self._findings = context, progress, context.findings
        self._hook = Hook(context.findings, tasks)
        self._reporter = Reporter(context, self._hook)
        self._diagnoser = Diagnoser(context, progress, self._reporter)
        self._silences = Silences(progress)
        self._owners: dict[Owner, _Watched] = {}  # replaced, never changed
        self._summarized: deque[Owner] = deque(maxlen=1024)  # the owners with a new summary
        self._next_routine: int | None = 0  # None while a routine diagnosis runs
        self._next_silences = 0
        self._quick_limiter = anyio.CapacityLimiter(_MAX_QUICK_DIAGNOSES)
        self._scope = anyio.CancelScope()

    @property
    def _is_on(self) -> bool:
        config = self._context.settings.config
        return config.watch and config.continuous_dump

    def note_summary(self, trace: Path, tables: Tables) -> None:
        for owner, watched in self._owners.items():
            if self._is_on and owner.folder == trace.parent.name:
                if watched.trends.needs_diagnosis(tables):
                    watched.wants_diagnosis = True
                self._summarized.append(owner)

    async def run(self) -> None:
        with self._scope:
            async with anyio.create_task_group() as tasks:
                while True:
                    await anyio.sleep(_POLL_S)
                    with self._catch_errors():
                        if self._is_on and self._context.recorder.recording:
                            self._poll(tasks)
                        for entry in self._findings.end_unless(self._is_running):
                            self._reporter.log(entry)

    async def finish(self) -> None:
        """Stops the watcher.

        A private daemon stops with its job, so it first diagnoses any death in that job, and waits
        for the `on_finding` command.
        """
        has_hook = self._is_on and self._context.settings.config.on_finding
        if has_hook and self._context.recorder.storage.is_private:
            with anyio.move_on_after(_FINISH_TIMEOUT_S), self._catch_errors():
                self._update_owners()
                for owner, watched in self._owners.items():
                    while watched.is_diagnosing:
                        await anyio.sleep(_POLL_S / 20)
                    if watched.died_at > watched.flushed_at:
                        await self._run_quick(owner, watched)
                while self._hook.running:
                    await anyio.sleep(_POLL_S / 20)
        self._scope.cancel()

    @contextlib.contextmanager
    def _catch_errors(self) -> Iterator[None]:
        """Reports any exception in `status` and suppresses it, so that recording goes on."""
        try:
            yield
        except Exception as error:
            problem = f"the watcher's diagnosis failed: {error}"
            if not self._findings.problem:
                log.error("%s", problem, exc_info=not isinstance(error, Error))
            self._findings.problem = problem

    def _is_running(self, entry: Entry) -> bool:
        clients = self._context.registry.clients
        if entry.facts["pid"] is None:  # it is about a GPU or the host
            return self._is_on and any(each.owner == entry.owner for each in clients)
        return self._is_on and any(is_about(entry, each) for each in clients)

    def _update_owners(self) -> defaultdict[Owner, list[Client]]:
        """Watches the owners with a live client or a recent death. Returns their live clients."""
        now, clients = time.monotonic_ns(), defaultdict(list)
        for client in self._context.registry.clients:
            if client.ended_at is None:
                clients[client.owner].append(client)
        since = now - QUICK_WINDOW_S * _SECOND
        deaths = {each.owner: each.at for each in self._progress.deaths.copy() if each.at > since}
        self._owners = {o: self._owners.get(o) or _Watched(now) for o in {*clients, *deaths}}
        for owner, at in deaths.items():
            self._owners[owner].died_at = at
        return clients

    def _poll(self, tasks: TaskGroup) -> None:
        clients, now = self._update_owners(), time.monotonic_ns()
        if reads_silences := now >= self._next_silences:
            self._next_silences = now + _SILENCE_PERIOD
        for owner, watched in self._owners.items():
            # A stream of deaths never settles, and must not delay the diagnosis for ever.
            has_settled = now - watched.died_at > _SETTLING or watched.wants_flush
            if reads_silences and not watched.is_diagnosing:
                self._note_silences(owner, watched, clients[owner], now)
            if watched.died_at > watched.flushed_at:
                watched.wants_flush = True
                watched.wants_diagnosis |= has_settled
            is_affordable = watched.cpu_paid_at - now < _QUICK_RESERVE / _QUICK_SHARE
            if watched.wants_diagnosis and is_affordable and not watched.is_diagnosing:
                watched.is_diagnosing = True
                tasks.start_soon(self._run_quick, owner, watched)
        if owner_due := self._due_for_routine(clients, now):
            self._owners[owner_due].routine_at, self._next_routine = now, None
            tasks.start_soon(self._run_routine, owner_due)

    def _note_silences(
        self, owner: Owner, watched: _Watched, clients: list[Client], now: int
    ) -> None:
        """Asks for a diagnosis if a hang may have begun, or a finding may have ended."""
        ongoing = [each for each in self._findings.entries(owner) if each.is_ongoing]
        to_monotonic = -wall_clock.offset_ns()
        found_at = {e: e.reported_at * _SECOND + to_monotonic for e in ongoing if e.check == "hang"}
        still_stuck, is_due = set[Entry](), False
        for client in clients:
            hangs = [each for each in found_at if is_about(each, client)]
            known_until = max(map(found_at.__getitem__, hangs), default=0)
            for silence in self._silences.of(client, now):
                is_due |= silence.since > known_until and silence.is_due(now, watched.flushed_at)
                blamed = (each for each in hangs if each.facts["pid"] == client.process.pid)
                still_stuck.update(each for each in blamed if silence.since < found_at[each])
        earlier, watched.rechecks = watched.rechecks, {}
        for entry in ongoing:
            if entry in found_at and entry not in still_stuck:
                key, delay = (entry, 0.0), (HANG_OVER_S + 1) * _SECOND
            elif entry not in found_at and over_at(entry.row) < time.time():
                key, delay = (entry, over_at(entry.row)), _SECOND
            else:
                continue
            at = watched.rechecks[key] = earlier.get(key, now + delay)
            if at and at <= now:
                is_due, watched.rechecks[key] = True, None
        if is_due:
            watched.wants_diagnosis = watched.wants_flush = True

    async def _run_quick(self, owner: Owner, watched: _Watched) -> None:
        context = self._context
        async with self._quick_limiter:
            if watched.wants_flush:  # a file gets the ranges that are open only when it is finished
                watched.flushed_at, watched.wants_flush = time.monotonic_ns(), False
                with self._catch_errors(), contextlib.suppress(Error):  # `status` shows a full disk
                    await context.runner.call_and_publish(context.recorder.dump, owner)
            watched.wants_diagnosis = False
            for _ in range(_MAX_TRIES):  # what killed the job may kill the diagnosis too
                cpu = await self._diagnose(owner, is_quick=True)
                paid_at = max(watched.cpu_paid_at, time.monotonic_ns())
                watched.cpu_paid_at = paid_at + int(cpu / _QUICK_SHARE)
                if not self._findings.problem:
                    break
                await anyio.sleep(_POLL_S)
        watched.is_diagnosing = False

    def _due_for_routine(self, clients: dict[Owner, list[Client]], now: int) -> Owner | None:
        """Returns the owner to diagnose next, if the budget allows a routine diagnosis now.

        Of those that have a new summary and have been active since their last routine diagnosis,
        it is the one that has waited longest.
        """
        summarized = {self._summarized.popleft() for _ in range(len(self._summarized))}
        if self._next_routine is None or now < self._next_routine:
            return None
        min_interval = 0.75 * self._context.settings.config.dump_period * _SECOND
        due = {
            owner: watched.routine_at
            for owner, watched in self._owners.items()
            if owner in summarized and now - watched.routine_at >= min_interval
            if any(self._silences.active_at(c, now) > watched.routine_at for c in clients[owner])
        }
        return min(due, key=due.__getitem__, default=None)

    async def _run_routine(self, owner: Owner) -> None:
        cpu = await self._diagnose(owner, is_quick=False)
        self._next_routine = time.monotonic_ns() + int(cpu / _ROUTINE_SHARE)

    async def _diagnose(self, owner: Owner, is_quick: bool) -> float:
        """Runs a diagnosis, and returns its CPU time in ns, or its wall time if it failed."""
        began = time.monotonic_ns()
        with self._catch_errors():
            cpu_s = await self._diagnoser.diagnose(owner, is_quick)
            self._findings.problem = None
            return cpu_s * _SECOND
        return time.monotonic_ns() - began
