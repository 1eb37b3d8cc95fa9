"""Processes that died: each first cause, with the deaths and waits that followed from it."""

import math
import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field

from profd import evidence
from profd.diagnosis.checks.memory import describe_rate, host_growth
from profd.diagnosis.deaths import BY_WATCHDOG, Death, death_of, outline
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.lines import Place, evidence_of, lines_of
from profd.diagnosis.stillness import Stillness, stillness_of
from profd.diagnosis.waits import LATELY, waits_for_another
from profd.diagnosis.wording import SECOND, and_others, listed, nested, seconds, took, when
from profd.events import ASKED_TO_END
from profd.summaries.building.marks import EXCEPTION, EXITED
from profd.text import count
from profd.units import about_size

_MAX_CAUSES = 3
_MAX_RANGES = 8  # the innermost, of those that it was in
_MAX_VICTIMS_TEXT = 100  # characters of how a victim died
# With these errors a launcher or a pool only passes on a worker's failure.
_LAUNCHERS_ERRORS = (
    *("ChildFailedError", "SignalException", "ProcessExitedException", "ProcessRaisedException"),
    *("BrokenProcessPool", "CalledProcessError"),
)
# The errors of a process whose peer has died or never connected.
_PEER_ERRORS = re.compile(
    r"DataLoader worker \(pid|/gloo/|connection closed by peer|pair closure|remote process exited|"
    r"collective operation timeout|communicator was aborted|Dist(Network|Backend|Store)Error",
    re.I,
)
# These errors mean the same, but only in a library that connects a job's own processes.
_CONNECTION_ERRORS = re.compile(r"EOFError|ConnectionRe(set|fused)Error|BrokenPipeError")
_CONNECTING_FILES = re.compile(r"/multiprocessing/|/torch/distributed/")


@dataclass
class _Incident:
    cause: Death
    alike: list[Death] = field(default_factory=list)
    victims: list[Death] = field(default_factory=list)


def waiting_parent(job: Job, pid: int) -> Stillness | None:
    """If this process ended badly and its parent has waited since, returns that parent's wait."""
    marks, end = job.summary.processes[pid].marks, job.lifetime(pid)[1]
    if (parent := job.parents.get(pid)) is None or not marks.keys() & {EXITED, EXCEPTION}:
        return None
    seen = job.summary.processes[parent].last_samples.get(job.main_tid(parent))
    if not seen or seen.at < end + LATELY or not waits_for_another(seen.stack):
        return None
    still = stillness_of(job, parent)
    return still if still and still.since < end + LATELY else None


def _is_launcher_error(death: Death) -> bool:
    return death.facts.get("error") in _LAUNCHERS_ERRORS


def _is_peer_error(death: Death) -> bool:
    is_connecting = death.stack and _CONNECTING_FILES.search(lines_of(death.stack)[-1].file)
    return bool(
        _PEER_ERRORS.search(death.how) or (is_connecting and _CONNECTION_ERRORS.search(death.how))
    )


def _launched(job: Job, pid: int, other: int) -> bool:
    """Whether `pid` launched `other`. Older traces name no parents, but a launcher has no rank."""
    ranks = [job.catalog.processes[each].rank for each in (pid, other)]
    return pid in job.ancestors(other) or (ranks[0] is None and ranks[1] is not None)


def _may_follow(job: Job, death: Death, deaths: list[Death]) -> bool:
    """Whether this death may be only a consequence of another process's."""
    if _is_launcher_error(death) or _is_peer_error(death):
        return True
    if death.how == BY_WATCHDOG:
        return any(each.at < death.at - LATELY for each in deaths)
    if death.facts.get("code") and any(_launched(job, death.pid, each.pid) for each in deaths):
        return True
    return (
        death.facts.get("signal") in ASKED_TO_END or death.facts.get("error") == "KeyboardInterrupt"
    )


def _is_plain_kill(death: Death) -> bool:
    return death.facts.get("signal") == signal.SIGKILL and not death.facts.get("out_of_memory")


def _noticed_at(death: Death) -> int:
    """Returns the time to order a death by. The daemon sees a kill later than its peers do."""
    number = death.facts.get("signal")
    return death.at - SECOND * bool(number and number not in ASKED_TO_END)


def _signature(death: Death) -> tuple[object, ...]:
    """Returns a key that is equal for the same error on the same line, ignoring numbers."""
    line = lines_of(death.stack)[-1][:3] if death.stack and not death.sampled_at else None
    return re.sub(r"[0-9]+", "", death.how) if "error" in death.facts else death.how, line


def _incidents(job: Job, deaths: list[Death]) -> list[_Incident]:
    first_at = min(map(_noticed_at, deaths))
    aborted_at = min((each.at for each in deaths if each.how == BY_WATCHDOG), default=math.inf)

    def follows(death: Death) -> bool:
        """A late SIGKILL counts too, since a launcher kills workers that do not end when asked."""
        is_late = _noticed_at(death) > first_at + SECOND or death.at >= aborted_at
        return (is_late and _is_plain_kill(death)) or _may_follow(job, death, deaths)

    incidents: list[_Incident] = []
    for death in sorted(
        deaths, key=lambda each: (follows(each), _is_launcher_error(each), _noticed_at(each))
    ):
        same = next(
            (each for each in incidents if _signature(each.cause) == _signature(death)), None
        )
        earlier = [
            each
            for each in incidents
            if job.ran_together(each.cause.pid, death.pid) and each.cause.at < death.at + LATELY
        ]
        if same:
            same.alike.append(death)
        elif earlier and follows(death):
            earlier[0].victims.append(death)
        else:
            incidents.append(_Incident(death))
    return sorted(incidents, key=lambda each: _noticed_at(each.cause))


def _describe_victims(job: Job, victims: list[Death]) -> str:
    by_end: dict[str, list[str]] = {}
    for death in sorted(victims, key=lambda each: each.at):
        how = f"ended with {death.facts['error']}" if _is_launcher_error(death) else death.how
        if len(how) > _MAX_VICTIMS_TEXT:
            how = f"ended with {death.facts.get('error')}"
        by_end.setdefault(how.rstrip("."), []).append(job.who(death.pid))
    parts = (f"{listed(names)}{' each' * (len(names) > 1)} {how}" for how, names in by_end.items())
    return f" As a result, {'; '.join(parts)}." if victims else ""


def _describe(job: Job, incident: _Incident, more: int) -> Finding:
    death, pid = incident.cause, incident.cause.pid
    ranges, memory = outline(death.spans[-_MAX_RANGES:]), job.last_of(pid, evidence.RSS)
    message = f"At {when(death.at)}, {job.who(pid)} {death.how.rstrip('.')}."
    message += f" It was in {nested(ranges)}." if ranges else ""
    if memory and death.facts.get("signal") == signal.SIGKILL:
        message += f" It had {about_size(memory)} of memory."
    suggestion, victims = death.suggestion, [each.pid for each in incident.victims]
    if _is_peer_error(death):
        suggestion = (
            "This error says only that another process went, or never came: look at that one."
        )
    if death.facts.get("out_of_memory") and (growth := host_growth(job, pid)):
        message += f" That had been growing by {describe_rate(job, growth)}."
        suggestion = (
            "A higher limit only puts this off. Look for what each step keeps, such as a list of "
            "tensors."
        )
    message += and_others(len(incident.alike)) + _describe_victims(job, incident.victims)
    cost = None
    if parent := waiting_parent(job, pid):
        cost = seconds(waited := parent.until - death.at)
        message += (
            f" Its parent, {job.who(parent.pid)}, has waited for it for {took(waited)} since, in "
            f"{Place.of(parent.stack)}."
        )
        victims.append(parent.pid)
    if more:
        message += f" The job had {count(more, 'more death')} of other kinds."
    return job.finding(
        "crash",
        pid,
        message,
        death.where(job),
        suggestion,
        time=seconds(death.at),
        ranges=ranges,
        stack=evidence_of(death.stack),
        rss_bytes=memory,
        victims=[job.catalog.own_pids[each] for each in dict.fromkeys(victims)],
        cost_s=cost,
        **death.facts,
    )


def crash(job: Job) -> Iterator[Finding]:
    pids = job.pids if job.group is not None else []
    found = (death_of(job, pid, even_if_handled=bool(waiting_parent(job, pid))) for pid in pids)
    if deaths := list(filter(None, found)):
        incidents = _incidents(job, deaths)
        for number, incident in enumerate(incidents[:_MAX_CAUSES], 1):
            yield _describe(job, incident, (len(incidents) - number) * (number == _MAX_CAUSES))
