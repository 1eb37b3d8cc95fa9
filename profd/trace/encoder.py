"""Turns batches of events into the lines of one trace file.

This is the daemon's hot path. Ranges and counters are formatted a column at a time, and Python
touches only the rows that have flows or an unusual ending.
"""

import sys
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from profd.colors import default_color
from profd.events import Batch, Ending, Kind, Label, Process, TrackKind, json_members
from profd.gpu_names import GPU_RECORDS
from profd.stacks import Sample
from profd.trace import columns, schema
from profd.trace.code_table import CodeTable
from profd.trace.flame_chart import FlameChart
from profd.trace.flows import Flows, Slice
from profd.trace.format import Manifest, Presence, TimedExit
from profd.trace.schema import CHART_TID, TASK_CATEGORY
from profd.trace.tracebacks import Tracebacks

_LINE_END = b"}},\n"  # of the args, and of the event
# A mark's `s`. On any other track it is `t`.
_SCOPES = {TrackKind.PROCESS.value: b"p", TrackKind.GLOBAL.value: b"g"}
# chrome://tracing takes colours only by these names. Perfetto picks its own.
_VIEWER_COLORS = {
    "terrible": 0xB40000,
    "good": 0x007D00,
    "vsync_highlight_color": 0x0000FF,
    "bad": 0xB47D00,
    "yellow": 0xFFFF00,
    "olive": 0x646400,
    "rail_animation": 0xF44A3F,
    "rail_response": 0x4387FD,
    "thread_state_iowait": 0xFF8C00,
    "detailed_memory_dump": 0xB400B4,
    "background_memory_dump": 0x00B4B4,
    "generic_work": 0x7D7D7D,
    "black": 0x000000,
    "white": 0xFFFFFF,
}


class _LabelTexts(NamedTuple):
    """The JSON members that a label gives a line, each with a comma before it."""

    head: bytes
    args: bytes
    task_head: bytes  # for a range in a task: see TASK_CATEGORY
    task_args: bytes


def _viewer_color(color: int) -> str:
    """The name of the nearest colour that chrome://tracing has."""

    def distance(name: str) -> int:
        pairs = zip(_VIEWER_COLORS[name].to_bytes(3, "big"), color.to_bytes(3, "big"), strict=True)
        return sum((a - b) ** 2 for a, b in pairs)

    return min(_VIEWER_COLORS, key=distance)


@lru_cache(maxsize=4096)
def _label_texts(label: Label) -> _LabelTexts:
    head = {"name": label.name, "cat": label.category}
    color = label.color
    if color is None:
        color = default_color(label.op or label.name)
    else:
        head["cname"] = _viewer_color(color)
    args = {"color": f"#{color:06X}", "domain": label.domain, "op": label.op}
    args = {key: value for key, value in args.items() if value}
    task_args = args if label.category == TASK_CATEGORY else args | {"category": label.category}
    return _LabelTexts(*map(json_members, (head, args, head | {"cat": TASK_CATEGORY}, task_args)))


def metadata_line(name: str, pid: int, args: dict[str, object], **more: int) -> bytes:
    return msgspec.json.encode({"ph": "M", "name": name, "pid": pid, **more, "args": args}) + b",\n"


def process_lines(process: Process) -> bytes:
    """The metadata lines that name a process."""
    facts = {
        key: getattr(process, key) for key in ("host", "command", "job", "rank", "uuid", "gpus")
    }
    known = {key: value for key, value in facts.items() if value not in (None, "", ())}
    lines = metadata_line("process_name", process.pid, {"name": process.title, **known})
    if process.job:
        lines += metadata_line("process_labels", process.pid, {"labels": f"job {process.job}"})
    return lines


def _split_by(batch: Batch, field: str) -> list[tuple[int, Batch]]:
    """Splits a batch by the values of one field of its rows."""
    values = batch.rows[field]
    present = np.flatnonzero(np.bincount(values)).tolist()
    return [(value, batch[values == value] if len(present) > 1 else batch) for value in present]


def presence_of(batch: Batch, first: int, base: int) -> Presence:
    """Returns a batch's span and counts, for the manifest.

    `first` is the earliest time that the file shows. A fragment that continues is not counted.
    """
    rows = batch.rows
    has_ended = (rows["kind"] == Kind.RANGE.value) & (rows["ending"] != Ending.CONTINUES.value)
    on_gpu = [n for n, label in enumerate(batch.labels) if label.category in GPU_RECORDS]
    kernels = int(np.isin(rows["label"], on_gpu).sum()) if on_gpu else 0
    span = first - base, int(batch.ends().max()) - base
    return Presence(*span, int(np.count_nonzero(has_ended)), dict(batch.lost), kernels)


class Encoder:
    """Encodes for one file, and remembers the processes, threads, flows and stacks that it has."""

    def __init__(self, base: int) -> None:
        self.base = base
        self.flows = Flows()
        self.chart = FlameChart()
        self.code = CodeTable()
        self._tracebacks = Tracebacks(self.code)
        self._processes: dict[int, Process] = {}
        self._threads: dict[tuple[int, int], str] = {}

    @property
    def pending_count(self) -> int:
        """A measure of what is remembered. The recorder rotates the file if it grows too large."""
        return self.flows.ends + len(self.code) + 4 * len(self.chart) + len(self._tracebacks) // 4

    def reset_names(self) -> None:
        """Undoes what was encoded for a chunk that failed to reach the file."""
        self._processes.clear()
        self._threads.clear()
        self._tracebacks.forget()
        self.code.roll_back()

    def last_lines(self) -> list[bytes]:
        """The lines that can be written only when the file is finished."""
        lines, self.flows = [*self.flows.remaining(), self.chart.finish()], Flows()
        return lines

    def encode(self, batch: Batch, manifest: Manifest) -> list[bytes]:
        """Returns the batch's text, in parts, and notes the batch in the chunk's manifest."""
        first_kind = int(batch.rows["kind"][0])  # samples and exits have batches of their own
        if first_kind == Kind.SAMPLE:
            return self._samples(batch, manifest)
        if first_kind == Kind.EXIT:
            return self._exit(batch, manifest)
        batch, call_sites = self._tracebacks.add_to_args(batch)
        parts = [self._name_lines(batch, manifest), self.code.line(), call_sites]
        first = sys.maxsize
        for kind, of_kind in _split_by(batch, "kind"):
            if kind == Kind.RANGE:
                for track, on_track in _split_by(of_kind, "track"):
                    starts = self._visible_starts(on_track)
                    parts.append(self._ranges(on_track, starts, TrackKind(track)))
                    first = min(first, int(starts.min()))
            else:
                parts.append(self._marks(of_kind) if kind == Kind.MARK else self._counters(of_kind))
                first = min(first, int(of_kind.rows["start"].min()))
        manifest.note(batch.process.pid, presence_of(batch, first, self.base))
        return parts

    def _exit(self, batch: Batch, manifest: Manifest) -> list[bytes]:
        at = int(batch.rows["start"][0]) - self.base
        details = batch.details[batch.rows["details"][0]]
        assert details.exit is not None
        if details.job is None:
            manifest.exits[batch.process.pid] = TimedExit(at, details.exit)
        else:
            manifest.commands.append((details.job, TimedExit(at, details.exit)))
        manifest.note(batch.process.pid, Presence(at, at))
        return [self._name_lines(batch, manifest)]

    def _samples(self, batch: Batch, manifest: Manifest) -> list[bytes]:
        charts = {CHART_TID + tid: f"{name} stacks" for tid, name in batch.threads.items()}
        names = self._name_lines(replace(batch, threads=charts), manifest)
        pid, boundary, lines = batch.process.pid, max(batch.rotation_boundary - self.base, 0), []
        for at, weight, tid, task, state, stack in batch.samples():
            self.code.add(stack)
            sample = Sample(at - self.base, weight, tid, task, state, stack)
            lines.append(self.chart.add(pid, sample, boundary))
        times = batch.rows["start"] - self.base
        manifest.note(pid, Presence(int(times.min()), int(times.max())))
        return [names, self.code.line(), *lines]

    def _visible_starts(self, batch: Batch) -> NDArray[np.int64]:
        """Where each range begins in this file: at the rotation boundary, if it was open then.

        Each level of nesting begins 1 ns later, so that viewers nest them whatever the lines'
        order.
        """
        start, end = batch.rows["start"], batch.rows["end"]
        boundary = max(batch.rotation_boundary, self.base)
        edge = batch.rows["depth"].astype(np.int64) + boundary
        starts = np.where((end > boundary) & (start < edge), np.minimum(edge, end), start)
        return starts.clip(self.base)

    def _name_lines(self, batch: Batch, manifest: Manifest) -> bytes:
        """The lines for the batch's process and threads, unless the file has them already."""
        lines, pid = [], batch.process.pid
        if self._processes.get(pid) != batch.process:
            manifest.processes[pid] = self._processes[pid] = batch.process
            lines.append(process_lines(batch.process))
        for tid, name in batch.threads.items():
            if self._threads.get((pid, tid)) != name:
                self._threads[pid, tid] = name
                lines.append(metadata_line("thread_name", pid, {"name": name}, tid=tid))
        return b"".join(lines)

    def _ranges(self, batch: Batch, starts: NDArray[np.int64], track: TrackKind) -> bytes:
        """The lines of ranges on one kind of track: an X on a thread, else a b and an e."""
        rows, count = batch.rows, len(batch)
        texts = [_label_texts(label) for label in batch.labels]
        in_task = track == TrackKind.TASK
        names = [text.task_head if in_task else text.head for text in texts]
        phase = b"X" if track == TrackKind.THREAD else b"b"
        heads = columns.Texts([b'{"ph":"%b"%b,' % (phase, name) for name in names], rows["label"])
        args = [text.task_args if in_task else text.args for text in texts]
        thread = b'"pid":%d,"tid":' % batch.process.pid, columns.integers(rows["tid"])
        times_and_args = (
            *(b',"ts":', columns.microseconds(starts - self.base)),
            *(b',"dur":', columns.microseconds(rows["end"] - starts)),
            *(b',"args":{"id":', columns.integers(rows["id"]), *self._tails(batch, starts, args)),
        )
        if track == TrackKind.THREAD:
            self._bind_flows(batch, starts, heads, None)
            return columns.join(count, heads.part, *thread, *times_and_args)

        if in_task:
            track_ids = schema.task_track_id(rows["task"].astype(np.int64))
        else:
            track_ids = schema.own_track_id(rows["id"])
        self._bind_flows(batch, starts, heads, track_ids)
        where = b'"id2":{"local":"0x', columns.hexadecimal(track_ids), b'"},', *thread
        end_heads = columns.look_up((b'{"ph":"e"%b,' % name for name in names), rows["label"])
        end = b',"ts":', columns.microseconds(rows["end"] - self.base), b"},\n"
        return columns.join(count, heads.part, *where, *times_and_args, end_heads, *where, *end)

    def _tails(
        self, batch: Batch, starts: NDArray[np.int64], args: list[bytes]
    ) -> list[columns.Part | bytes]:
        """What follows the id in each range's args, to the end of its line."""
        rows = batch.rows
        heads = columns.Texts(args, rows["label"])
        earlier = starts - rows["start"]
        unusual, texts = np.flatnonzero(earlier | rows["ending"]), []
        fields = (rows[name][unusual].tolist() for name in ("label", "ending"))
        for before, label, ending in zip(earlier[unusual].tolist(), *fields, strict=True):
            fragment = b',"earlier":' + columns.format_microseconds(before) if before else b""
            texts.append(fragment + schema.ENDING_ARGS[ending] + args[label])
        heads.replace(unusual, texts)
        if len(batch.details) == 1:
            return [heads.part, _LINE_END]

        own = [each.args for each in batch.details]
        end: columns.Part | bytes = _LINE_END
        if schema.ERROR_TEXT in b"".join(own):
            has_error = np.array([schema.ERROR_TEXT in each for each in own])[rows["details"]]
            seems_failed = has_error & (rows["ending"] != Ending.FAILED)
            end = columns.look_up([_LINE_END, b"}%b},\n" % schema.NOT_FAILED], seems_failed)
        return [heads.part, columns.look_up(own, rows["details"]), end]

    def _bind_flows(
        self,
        batch: Batch,
        starts: NDArray[np.int64],
        heads: columns.Texts,
        track_ids: NDArray[np.int64] | None,
    ) -> None:
        """Adds the members for flows to the heads of the ranges that have flow keys."""
        if not [each for each in batch.details if each.flow_out or each.flow_in]:
            return
        has_flows = np.array([bool(each.flow_out or each.flow_in) for each in batch.details])
        rows, texts = batch.rows, []
        chosen = np.flatnonzero(has_flows[rows["details"]] & (rows["ending"] != Ending.CONTINUES))
        for index in chosen.tolist():
            row = rows[index]
            details, track = batch.details[row["details"]], b""
            if track_ids is not None:
                in_task = row["track"] == TrackKind.TASK
                category = TASK_CATEGORY if in_task else batch.labels[row["label"]].category
                members = msgspec.json.encode(category), track_ids[index]
                track = b'"cat":%b,"id2":{"local":"0x%x"},' % members
            span = int(starts[index]) - self.base, int(row["end"]) - self.base
            where = Slice(*span, batch.process.pid, int(row["tid"]), track)
            keys = details.flow_out, details.flow_in
            texts.append(heads[index] + self.flows.bind(where, batch.process.job, *keys))
        heads.replace(chosen, texts)

    def _counters(self, batch: Batch) -> bytes:
        rows, pid = batch.rows, batch.process.pid
        texts = [_counter_texts(label) for label in batch.labels]
        heads = (b'{"ph":"C"%b,"pid":%d,"ts":' % (head, pid) for head, _ in texts)
        values = msgspec.json.encode(rows["end"].view(np.float64).tolist())[1:-1] + b","
        return columns.join(
            len(rows),
            columns.look_up(heads, rows["label"]),
            columns.microseconds(rows["start"] - self.base),
            columns.look_up((b',"args":{%b:' % unit for _, unit in texts), rows["label"]),
            columns.look_up(values.replace(b".0,", b",").split(b","), np.arange(len(rows))),
            columns.look_up([b"}},\n", b'},"repeated":true},\n'], rows["ending"]),
        )

    def _marks(self, batch: Batch) -> bytes:
        pid, lines = batch.process.pid, []
        fields = batch.rows[["label", "details", "start", "tid", "track", "id"]].tolist()
        for label, details, at, tid, track, number in fields:
            texts, own = _label_texts(batch.labels[label]), batch.details[details].args
            args = b'"id":%d%b%b' % (number, texts.args, own) if number else own[1:]
            time = columns.format_microseconds(at - self.base)
            lines.append(
                b'{"ph":"i"%b,"s":"%b","pid":%d,"tid":%d,"ts":%b,"args":{%b}},\n'
                % (texts.head, _SCOPES.get(track, b"t"), pid, tid or pid, time, args)
            )
        return b"".join(lines)


@lru_cache(maxsize=4096)
def _counter_texts(label: Label) -> tuple[bytes, bytes]:
    """A counter's head and its series."""
    name = schema.counter_name(label)
    return json_members({"name": name, "cat": label.category}), msgspec.json.encode(label.unit)
