"""Works out how each job ended, for `profctl list`, from its processes' exits."""

import math
import signal
from collections import defaultdict
from enum import Enum

from profd.events import CRASH_SIGNALS, Exit, Vanished
from profd.trace.abandoned import is_abandoned
from profd.trace.catalog import Catalog

_MAX_SHUTDOWN_NS = 120 * 10**9  # from the death that ends a job, to the end of its launcher
_SAME_TIME_NS = 10**9  # the daemon can notice two exits this much out of order
# The codes with which shells and launchers report that something was told to end.
_CODES_OF_KILLS = {128 + each for each in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}
_ERRORS_OF_KILLS = {"KeyboardInterrupt", "SignalException"}  # the second is torchrun's


class Outcome(Enum):
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"
    VANISHED = "vanished"


def outcome_of(exit: Exit | None) -> Outcome:
    """Returns the outcome of one process."""
    if exit is None:
        return Outcome.RUNNING
    if exit.vanished:
        return Outcome.VANISHED
    if exit.signal:
        return Outcome.FAILED if exit.signal in CRASH_SIGNALS else Outcome.KILLED
    if exit.is_abrupt or exit.code in _CODES_OF_KILLS or exit.error in _ERRORS_OF_KILLS:
        return Outcome.KILLED
    return Outcome.FAILED if exit.code else Outcome.FINISHED


class Outcomes:
    """The outcomes of a catalog's processes and jobs."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def exit_of(self, pid: int) -> Exit | None:
        """Returns how a process ended, or None if it was still running where the traces end."""
        catalog = self._catalog
        if pid in catalog.exits:
            return catalog.exits[pid]
        file = catalog.last_files[pid]
        if file.header.profd.has_exits:
            return Exit(vanished=Vanished.DAEMON_KILLED) if is_abandoned(file) else None
        if exit := file.read_exits_in_marks().get(catalog.own_pids[pid]):
            return exit
        if is_abandoned(file):
            return Exit(vanished=Vanished.DAEMON_KILLED)
        return None if file.is_partial else Exit()

    def of_job(self, pids: list[int]) -> Outcome:
        """A job that ran several commands in turn, or was requeued, has the last one's outcome."""
        exits = {pid: self.exit_of(pid) for pid in pids}
        ends = {pid: self._catalog.presence[pid].last if exits[pid] else math.inf for pid in pids}
        # A connection such as `profctl mark`'s says nothing of how the job went.
        with_status = [pid for pid in pids if exits[pid] != Exit()]
        attempt = self._last_attempt(with_status or pids, ends)
        by_processes = self._of_processes({pid: exits[pid] for pid in attempt}, ends)
        if by_processes in (Outcome.RUNNING, Outcome.VANISHED):
            return by_processes

        # Under `profctl run` the command's own exit says whether the job ended well.
        began = min(self._catalog.presence[pid].first for pid in attempt)
        commands = self._catalog.commands.get(self._catalog.processes[pids[0]].job or "", [])
        by_commands = {outcome_of(each.how) for each in commands if each.at >= began}
        if by_commands == {Outcome.FINISHED}:
            return Outcome.FINISHED
        if by_commands and by_processes is Outcome.FINISHED:
            return Outcome.FAILED if Outcome.FAILED in by_commands else Outcome.KILLED
        return by_processes

    def _of_processes(self, exits: dict[int, Exit | None], ends: dict[int, float]) -> Outcome:
        outcomes = {pid: outcome_of(exit) for pid, exit in exits.items()}
        leaders = self._leaders(outcomes, ends)
        job_end = max(ends[pid] for pid in leaders)
        if job_end == math.inf:
            return Outcome.RUNNING
        causes = [pid for pid in leaders if outcomes[pid] is not Outcome.FINISHED]
        if not causes:
            return Outcome.FINISHED
        # A launcher fails however its workers ended, so a worker that failed or got SIGKILL
        # shortly before may be the real cause. Workers that it asked to end are not.
        sudden = {pid for pid, exit in exits.items() if exit and exit.signal == signal.SIGKILL}
        causes += [
            pid
            for pid in exits
            if (outcomes[pid] is Outcome.FAILED or pid in sudden)
            and job_end - ends[pid] < _MAX_SHUTDOWN_NS
        ]
        return outcomes[min(causes, key=lambda p: ends[p] - (_SAME_TIME_NS if p in sudden else 0))]

    def _last_attempt(self, pids: list[int], ends: dict[int, float]) -> list[int]:
        """Returns the processes since the last time at which none was running."""
        attempt: list[int] = []
        attempt_end = -math.inf
        for pid in sorted(pids, key=lambda pid: self._catalog.presence[pid].first):
            if self._catalog.presence[pid].first > attempt_end:
                attempt = []
            attempt.append(pid)
            attempt_end = max(attempt_end, ends[pid])
        return attempt

    def _leaders(self, outcomes: dict[int, Outcome], ends: dict[int, float]) -> set[int]:
        """Leaves out the helpers, whose failure their parent may have handled.

        A helper starts after, and ends before, a process on its host that has its rank or none.
        """
        processes, own_pids = self._catalog.processes, self._catalog.own_pids
        latest_end: defaultdict[tuple[str, int | None], float] = defaultdict(lambda: -math.inf)
        leaders = set()

        def birth(pid: int) -> tuple[float, int]:
            """A brief child may end before the daemon has read when it began."""
            unknown = math.inf if processes[pid].parent in outcomes else 0
            return processes[pid].started or unknown, own_pids[pid]

        for pid in sorted(outcomes, key=birth):
            host, rank = processes[pid].host, processes[pid].rank
            # One that is killed as its parent ends can take a while to go, and the daemon may
            # notice a child's exit after its parent's.
            may_be_late = outcomes[pid] is Outcome.KILLED or processes[pid].parent in outcomes
            slack = _SAME_TIME_NS if may_be_late else _SAME_TIME_NS // 10
            if ends[pid] - slack > max(latest_end[host, rank], latest_end[host, None]):
                leaders.add(pid)
            latest_end[host, rank] = max(latest_end[host, rank], ends[pid])
        return leaders
