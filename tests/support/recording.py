"""Writes a daemon's folder from events whose times a test chooses, with no daemon and no waiting.

It uses the daemon's own encoder, summary builder and summary writer.
"""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import profd
from profd.events import (
    Details,
    Ending,
    Event,
    Kind,
    Label,
    Process,
    TrackKind,
    batch_of,
    batch_of_samples,
    counter_event,
    json_members,
)
from profd.summaries import writer
from profd.summaries.building.builder import SummaryBuilder
from profd.summaries.file import Covered
from profd.summaries.jobs import Compact, Store
from profd.trace import database, folder
from profd.trace.encoder import Encoder
from profd.trace.format import Header, Manifest
from profd.trace.writer import TraceWriter

MS = 10**6  # in ns
SECOND = 10**9
BASE = 1_780_000_000 * SECOND  # the wall time of time 0
_ids = itertools.count(1)


def program(pid=100, rank=None, job="job"):
    return Process(pid, "train.py", "node", "python train.py", job, rank, started=1)


def time_text(at):
    """A time of the recording, for `since` or `until`."""
    return "{}.{:09d}".format(*divmod(BASE + at, SECOND))


@dataclass(eq=False)
class Range:
    process: Process
    name: str
    start: int
    end: int
    category: str = "range"
    track: TrackKind = TrackKind.THREAD
    tid: int = 0  # 0 for the main thread
    task: int = 0
    args: dict = field(default_factory=dict)
    parent: "Range | None" = None
    ending: Ending = Ending.FINISHED
    id: int = field(default_factory=lambda: next(_ids))
    domain: str = ""

    @property
    def scope(self):
        return (*self.parent.scope, self.name) if self.parent else (self.name,)

    def event(self):
        label = Label(self.name, self.category, self.domain)
        return Event(
            *(Kind.RANGE, label, self.start, self.end, self.track),
            *(Details(json_members(self.args)), self.id, self.tid or self.process.pid, self.task),
            len(self.scope) - 1,
        )


def step(process, number, start, end):
    return Range(process, "step", start, end, "step", TrackKind.OWN, args={"step": number})


@dataclass
class Recording:
    """Add events to its lists, and call `write`.

    `origins` gives each trace in turn its wall time at time 0, its host name and its boot id.
    """

    root: Path
    ranges: list = field(default_factory=list)
    readings: list = field(default_factory=list)  # each is a process, a name, a time and a value
    samples: list = field(default_factory=list)  # each is a process and a Sample
    events: list = field(default_factory=list)  # each is a process, and a mark or an exit
    traces: list = field(default_factory=list)
    origins: Iterator = field(default_factory=lambda: itertools.repeat((BASE, "node", "boot")))

    @property
    def owner_folder(self):
        return self.root / "node-daemon" / "uid-0"

    def write(self, boundaries, seen_open=()):
        """Rotates at each boundary. The last is the end. Each trace gets its summary.

        The ranges in `seen_open` ended just before a boundary, but were read only after it.
        """
        self.owner_folder.mkdir(parents=True, exist_ok=True)
        with database.connect(None, max_threads=1) as connection:
            for since, until in itertools.pairwise([0, *boundaries]):
                if batches := self._batches(since, until, seen_open):
                    self._write_trace(batches, since, connection)
        return self

    def _batches(self, since, until, seen_open):
        def read_at(each):
            return each.end + 2 if each in seen_open else each.end

        batches = []
        for process in dict.fromkeys(each.process for each in self.ranges):
            own = [each for each in self.ranges if each.process == process]
            ended = sorted((r for r in own if since < read_at(r) <= until), key=lambda r: r.end)
            batch = batch_of(process, [each.event() for each in ended])
            batch.rows["ending"] = [each.ending for each in ended]
            still_open = batch_of(
                process, [r.event() for r in own if r.start <= until < read_at(r)]
            )
            batches += batch, still_open.ended(until, Ending.CONTINUES)
        for process in dict.fromkeys(process for process, _ in self.samples):
            own = [each for p, each in self.samples if p == process and since < each.at <= until]
            batches.append(batch_of_samples(process, own, {}))
        for process in dict.fromkeys(process for process, _ in self.events):
            own = [each for p, each in self.events if p == process and since < each.start <= until]
            batches.append(batch_of(process, own))
        for process, name in dict.fromkeys(each[:2] for each in self.readings):
            own = [each[2:] for each in self.readings if each[:2] == (process, name)]
            repeated = [(since, value) for at, value in own if at <= since][-1:]
            new = [(at, value) for at, value in own if since < at <= until]
            label = Label(name, "counter")
            batches.append(batch_of(process, [counter_event(label, *r) for r in repeated + new]))
            batches[-1].rows["ending"][: len(repeated)] = Ending.CONTINUES
        return [replace(batch, rotation_boundary=since) for batch in batches if len(batch)]

    def _write_trace(self, batches, opened, connection):
        header = Header.new(*next(self.origins), opened_ns=opened + 1, has_exits=True)
        draft = self.owner_folder / folder.partial_name("profile", header.profd.id)
        trace, encoder, builder = TraceWriter(draft, header, True), Encoder(0), SummaryBuilder()
        for batch in batches:
            manifest = Manifest()
            trace.append(encoder.encode(batch, manifest), manifest)
            builder.add(batch)
        trace.finish(path := folder.final_path(trace))
        self.traces.append(path)
        summary = builder.finish(Covered(path.name, header, trace.manifest))
        job = Store(summary, summary_of(path), os.stat(path).st_mtime)
        assert writer.do(job, connection, self.owner_folder.parent).written

    def compact(self, traces=None):
        """Returns the path of the one summary that it makes of these traces' summaries."""
        job = Compact([summary_of(each) for each in traces or self.traces])
        return writer.do(job, None, self.owner_folder.parent).written

    def delete(self, traces=None):
        """Deletes traces with their own summaries, as the daemon does once those are compacted."""
        for trace in traces or self.traces:
            trace.unlink()
            summary_of(trace).unlink(missing_ok=True)

    def load(self, since=None, until=None, **filters):
        edges = {"since": since, "until": until}
        given = {name: time_text(at) for name, at in edges.items() if at is not None}
        return profd.load(self.root, **given, **filters)


def summary_of(trace):
    return Path(folder.summary_name(str(trace)))


def steady_job(root, seconds=4, **more):
    """A step every 100 ms, each with 60 ms of `work`, in a trace for each second."""
    recording, process = Recording(root, **more), program()
    for number in range(seconds * 10):
        start = number * 100 * MS
        recording.ranges.append(step(process, number, start + MS, start + 99 * MS))
        recording.ranges.append(Range(process, "work", start + 10 * MS, start + 70 * MS))
    return recording.write(range(SECOND, (seconds + 1) * SECOND, SECOND))


def counts(traces):
    return {row["name"]: row["count"] for row in traces.stats()}
