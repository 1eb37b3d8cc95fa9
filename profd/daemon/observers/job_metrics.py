"""The metrics about jobs: their steps, progress, deaths and findings, with a cap on labels."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric

from profd.daemon.ingest.client import Client
from profd.daemon.observers.findings import Findings
from profd.daemon.observers.progress import Progress, ProgressObserver
from profd.events import Process

MAX_RANKS_PER_USER = 64  # pairs of job and rank; each is a set of time series
OTHER = "(other)"  # the job label of the pairs that are past that limit
_MAX_JOB_LENGTH = 64  # characters
_DEATHS_KEPT = 3600 * 10**9  # ns for which an ended job's deaths are served after its last one
# Prometheus has its own label `job`, and would rename ours.
_LABELS = ["uid", "job_id", "rank"]

_Key = tuple[str, str, str]


class JobMetrics:
    """One thread at a time may call `collect`."""

    def __init__(
        self,
        clients: Callable[[], Sequence[Client]],
        progress: ProgressObserver,
        findings: Findings,
    ) -> None:
        self._clients, self._progress, self._findings = clients, progress, findings
        self._admitted: set[_Key] = set()
        self._deaths: dict[_Key, tuple[int, int]] = {}  # their number, and the time of the last
        self._counted_until = 0

    def _key(self, uid: int, job: str | None, rank: int | None) -> _Key:
        """Returns the values of the labels, with the job OTHER if the user has too many."""
        key = str(uid), (job or "")[:_MAX_JOB_LENGTH], "" if rank is None else str(rank)
        if key not in self._admitted:
            if sum(each[0] == key[0] for each in self._admitted) >= MAX_RANKS_PER_USER:
                return key[0], OTHER, ""
            self._admitted.add(key)
        return key

    def _key_of(self, uid: int, process: Process) -> _Key:
        return self._key(uid, process.job, process.rank)

    def collect(self) -> Iterator[Metric]:
        now = time.monotonic_ns()
        groups: defaultdict[_Key, list[Client]] = defaultdict(list)
        for client in self._clients():
            if client.ended_at is None:
                groups[self._key_of(client.owner.uid, client.process)].append(client)
        yield from self._of_progress(groups, now)
        yield self._of_deaths(groups, now)
        findings, keys = self._of_findings()
        yield findings
        self._admitted &= {*groups, *self._deaths, *keys}

    def _of_progress(self, groups: dict[_Key, list[Client]], now: int) -> Iterator[Metric]:
        steps = CounterMetricFamily("profd_steps", "Finished steps", labels=_LABELS)
        total = CounterMetricFamily("profd_step_seconds", "Their time in all", labels=_LABELS)
        last, silence, oldest = (
            GaugeMetricFamily(f"profd_{name}_seconds", meaning, labels=_LABELS)
            for name, meaning in (
                ("last_step", "The duration of the last step"),
                ("since_progress", "The time since a range or a step last ended"),
                ("oldest_open_range", "The age of the oldest range that is open, or 0"),
            )
        )
        for key, clients in groups.items():
            progress: list[Progress] = list(map(self._progress.of, clients))
            if (trainer := max(progress, key=lambda each: each.steps)).steps and key[1] != OTHER:
                steps.add_metric(key, trainer.steps)
                total.add_metric(key, trainer.step_time / 1e9)
                last.add_metric(key, trainer.last_step / 1e9)
            if moved := max(each.last_at for each in progress):
                silence.add_metric(key, max(now - moved, 0) / 1e9)
            began = min(each.open_ranges().rows["start"].min(initial=now) for each in clients)
            oldest.add_metric(key, (now - int(began)) / 1e9)
        yield from (steps, total, last, silence, oldest)

    def _of_deaths(self, groups: dict[_Key, list[Client]], now: int) -> Metric:
        """Counts deaths. A running job starts at 0, so that Prometheus sees its first as a rise."""
        for at, owner, process in self._progress.deaths.copy():
            if at > self._counted_until:
                key, self._counted_until = self._key_of(owner.uid, process), at
                self._deaths[key] = self._deaths.get(key, (0, 0))[0] + 1, at
        self._deaths = {
            key: each
            for key, each in self._deaths.items()
            if key in groups or each[1] > now - _DEATHS_KEPT
        }
        family = CounterMetricFamily("profd_deaths", "Processes that ended badly", labels=_LABELS)
        for key in sorted({*groups, *self._deaths}):
            family.add_metric(key, self._deaths.get(key, (0, 0))[0])
        return family

    def _of_findings(self) -> tuple[Metric, set[_Key]]:
        counts = Counter(
            (self._key(each.owner.uid, each.facts["job"], each.facts["rank"]), each.check)
            for each in self._findings.entries()
            if each.is_active
        )
        meaning = "The watcher's findings that have not ended"
        family = GaugeMetricFamily("profd_active_findings", meaning, labels=[*_LABELS, "check"])
        for (key, check), number in counts.items():
            family.add_metric([*key, check], number)
        return family, {key for key, _ in counts}
