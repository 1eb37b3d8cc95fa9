"""One asyncio server's requests in a window, read from its traces: their args and their awaits."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from profd.diagnosis.job import MAX_DETAIL, Job
from profd.diagnosis.lines import Place
from profd.diagnosis.wording import SECOND
from profd.events import Batch, Ending, Kind, TrackKind
from profd.evidence import AWAITING
from profd.stacks import Sample, Stack
from profd.summaries.building.args import own_args_as_json, parse_args, whole_number
from profd.summaries.reading.processes import Span
from profd.summaries.servers import callback_in, is_untimed
from profd.summaries.tables import Window
from profd.trace.schema import task_of_track

_NEARBY = SECOND // 10  # requests that begin this close together came at once
_MIN_ARG_SHARE = 0.5  # of the slow requests, that have an arg which tells them apart
_ARG_FACTOR = 4  # times its share of the normal ones

Weights = Counter[Stack]


class Request(NamedTuple):
    start: int
    stop: int
    task: int
    members: bytes  # of its args

    @property
    def duration(self) -> int:
        return self.stop - self.start

    @property
    def args(self) -> dict[str, Any]:
        return msgspec.json.decode(own_args_as_json(self.members), type=dict[str, Any])


class Traffic:
    """One server's requests, awaits and samples in a window, in ns on the joined timeline."""

    def __init__(self, job: Job, pid: int, tid: int, name: str, window: Window) -> None:
        """`tid` runs the event loop, and `name` is that of the requests' ranges."""
        self.job, self.pid, self.tid, self.window = job, pid, tid, window
        self.requests: list[Request] = []  # those that overlap the window, by their start
        self._awaits: defaultdict[int, list[tuple[int, Stack]]] = defaultdict(list)  # by task
        self._samples: list[Sample] = []
        for file, batches in job.engine.events_of([pid], window):
            for batch in batches:
                self._add(batch, file.shift, name)
        self.requests.sort()
        for marks in self._awaits.values():
            marks.sort(key=lambda mark: mark[0])

    def _add(self, batch: Batch, shift: int, name: str) -> None:
        """Takes a batch of one kind of event."""
        rows, (since, until) = batch.rows, self.window
        kind = rows["kind"][0]
        if kind == Kind.SAMPLE:
            self._samples += (each._replace(at=each.at + shift) for each in batch.samples())
        elif kind == Kind.MARK:
            is_await = np.array([label[:2] == AWAITING for label in batch.labels])[rows["label"]]
            for at, index in rows[is_await][["start", "details"]].tolist():
                if stack := batch.details[index].stack:
                    task = whole_number(parse_args(batch.details[index].args).get("task"))
                    self._awaits[task].append((at + shift, stack))
        elif kind == Kind.RANGE:
            is_named = np.array([label.name == name for label in batch.labels])[rows["label"]]
            rows = rows[is_named & (rows["track"] == TrackKind.TASK)]
            rows = rows[np.isin(rows["ending"], (Ending.FINISHED, Ending.FAILED))]
            rows = rows[(rows["end"] > since - shift) & (rows["start"] < until - shift)]
            self.requests += (
                Request(start + shift, stop + shift, task, members)
                for start, stop, task, index in rows[["start", "end", "task", "details"]].tolist()
                if not is_untimed(members := batch.details[index].args)
            )

    @property
    def length(self) -> int:
        return max(self.window[1] - self.window[0], 1)

    @cached_property
    def _starts(self) -> list[int]:
        return [each.start for each in self.requests]

    @cached_property
    def arrivals(self) -> int:
        return max(len(self.requests) - bisect_left(self._starts, self.window[0]), 1)

    @property
    def rate(self) -> float:
        """Requests a second."""
        return self.arrivals * SECOND / self.length

    @cached_property
    def in_flight(self) -> float:
        """The mean number of requests at once."""
        since, until = self.window
        return sum(min(r.stop, until) - max(r.start, since) for r in self.requests) / self.length

    def crowding(self, requests: Iterable[Request]) -> float:
        """The mean number of requests that began near each of these, itself included."""
        starts = self._starts
        counts = [
            bisect_right(starts, each.start + _NEARBY) - bisect_left(starts, each.start - _NEARBY)
            for each in requests
        ]
        return float(np.mean(counts)) if counts else 1

    @property
    def even_crowding(self) -> float:
        """What `crowding` would be if the requests came at an even rate."""
        return 1 + 2 * _NEARBY * self.arrivals / self.length

    def last_await(self, task: int, since: int) -> Stack | None:
        marks = self._awaits.get(task)
        return marks[-1][1] if marks and marks[-1][0] >= since else None

    def awaits_of(self, requests: list[Request]) -> Weights:
        """Shares out the mean duration of these requests among the places where they waited."""
        times: Weights = Counter()
        for start, stop, task, _ in requests:
            marks = self._awaits.get(task, [])
            first, last = (bisect_left(marks, at, key=lambda mark: mark[0]) for at in (start, stop))
            edges = [start, *(at for at, _ in marks[first + 1 : last]), stop]
            for (_, stack), began, ended in zip(marks[first:last], edges, edges[1:], strict=False):
                times[stack] += ended - began
        scale = sum(each.duration for each in requests) / max(len(requests) * times.total(), 1)
        return Counter({stack: round(time * scale) for stack, time in times.items()})

    def samples(self, test: Callable[[Sample], object], window: Window | None = None) -> Weights:
        """Adds up the time of the samples that pass, by stack."""
        since, until = window or self.window
        times: Weights = Counter()
        for each in self._samples:
            if (time := min(each.at, until) - max(each.at - each.weight, since)) > 0 and test(each):
                times[each.stack] += time
        return times

    def threads(self, test: Callable[[Sample], object]) -> set[int]:
        since, until = self.window
        within = (s for s in self._samples if s.at > since and s.at - s.weight < until)
        return {each.tid for each in within if test(each)}

    def callbacks(self, test: Callable[[Sample], object] = bool) -> Weights:
        """As `samples`, for the time in which the event loop was busy."""
        times: Weights = Counter()
        for stack, time in self.samples(lambda each: each.tid == self.tid and test(each)).items():
            if callback := callback_in(stack):
                times[callback] += time
        return times


def awaited_by(job: Job, spans: list[Span], first: Span) -> list[Stack]:
    """Where some stuck tasks of one process wait: a stack for each line, and `first`'s first."""
    window = first.stop - MAX_DETAIL, first.stop
    traffic = Traffic(job, first.pid, first.tid, "", window)
    by_line: dict[str, Stack] = {}
    for span in first, *spans:
        if stack := traffic.last_await(task_of_track(span.track), span.began):
            by_line.setdefault(str(Place.of(stack)), stack)
    return list(by_line.values())


def distinguishing_args(
    slow: list[Request], normal: list[Request], example: Request
) -> dict[str, object]:
    """Returns the example's args that most slow requests share, and few normal ones do."""

    def shares(requests: list[Request]) -> dict[str, float]:
        counts: Counter[str] = Counter()
        for members, times in Counter(each.members for each in requests).items():
            args = example._replace(members=members).args
            counts.update({key: times for key, value in own.items() if args.get(key) == value})
        return {key: counts[key] / max(len(requests), 1) for key in own}

    own = example.args
    among_slow, among_normal = shares(slow), shares(normal)
    return {
        key: value
        for key, value in own.items()
        if among_slow[key] >= _MIN_ARG_SHARE and among_slow[key] >= _ARG_FACTOR * among_normal[key]
    }
