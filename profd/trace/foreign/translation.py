"""Turns the lines of another tool's trace into profd's events."""

import itertools
import re
from collections import Counter, defaultdict
from decimal import Decimal
from functools import cache
from hashlib import blake2b
from operator import itemgetter

import msgspec

from profd.events import (
    RESERVED_ARGS,
    STACK_ARGS,
    Details,
    Event,
    Kind,
    Label,
    TrackKind,
    counter_event,
    json_members,
    rename_args,
)
from profd.trace.foreign import dialects
from profd.trace.foreign.flows import Flow, FlowPoint, Thread, ThreadRanges, flows_through
from profd.trace.foreign.parsing import Document, Key, Line

_FIRST_MADE_UP_TID = 800_000_000  # above any of Linux's, and below those of profd's own tracks
_MAX_MICROSECONDS = 4 * 10**15  # a later time is in some other unit
_RESERVED = RESERVED_ARGS | STACK_ARGS
# Args with a reserved name must be renamed, and Perfetto shows a \u escape as it is written.
_NEEDS_REWRITING = re.compile(rb'"(?:%b)":|\\u' % "|".join(sorted(_RESERVED)).encode())


def _nanoseconds(microseconds: int | Decimal | None) -> int | None:
    """Returns None for what is no usable time."""
    if microseconds is None or not abs(float(microseconds)) < _MAX_MICROSECONDS:  # or NaN
        return None
    return round(microseconds * 1000)


def _details(line: Line) -> Details:
    text = msgspec.json.format(line.args, indent=-1)
    if not text.startswith(b"{") or _NEEDS_REWRITING.search(text):
        return Details(json_members(rename_args(line.decoded_args(), _RESERVED)))
    return Details(b"," + text[1:-1] if text != b"{}" else b"")


def _identify(document: Document, timed: list[tuple[int, int, Line]]) -> str:
    """A hash of the events and not of the text, since JAX writes one trace in two forms."""
    events = [
        (at, length, line.name, line.pid, line.ph == "C" and line.decoded_args())
        for at, length, line in timed
    ]
    whose = document.base_time_nanoseconds, document.host_name, document.distributed_info
    return blake2b(msgspec.json.encode([whose, events]), digest_size=8).hexdigest()


class Translation:
    """A document's events, with each begin matched to its end, and each flow to its ranges."""

    def __init__(self, document: Document) -> None:
        self.events: defaultdict[Key, list[Event]] = defaultdict(list)  # by process, by start
        self.unfinished: set[int] = set()  # the ids of ranges
        self.names: dict[Key, str] = {}
        self.threads: defaultdict[Key, dict[int, str]] = defaultdict(dict)
        self.skipped: Counter[str] = Counter()  # events, by what is wrong with them
        self._numbers = itertools.count(1)  # for the events' ids
        self._label = cache(Label)
        self._tids: dict[tuple[Key, Key], int] = {}
        self._tasks: dict[tuple[object, ...], int] = {}
        self._open: defaultdict[tuple[object, ...], list[Event]] = defaultdict(list)
        self._ranges: dict[int, Event] = {}  # by the id() of their lines
        self._points: list[FlowPoint] = []
        self._senders: dict[str, Event] = {}  # by their bind_id
        self._flows: list[Flow | None] = []

        lines = dialects.without_mxnet_duplicates(document.trace_events)
        dialects.rewrite_jax_steps(lines)
        lines, launches = dialects.rewrite_torch_profilers(lines)
        for line in lines:
            if line.ph == "M":
                self._add_name(line)
        timed = self._timed([line for line in lines if line.ph not in ("M", "")])
        self.id = _identify(document, timed)
        for at, length, line in timed:
            self._add_event(line, document.base_time_nanoseconds + at, length)
        self._end_open_ranges()
        self._flows += flows_through(self._points, self._separate_overlaps())
        for launch in launches:
            call, work = (self._ranges.get(id(line)) for line in launch)
            self._flows += [(call, work)] if call and work else []
        self._add_flow_keys()

    def _timed(self, lines: list[Line]) -> list[tuple[int, int, Line]]:
        """Returns each line with its time and length, in order of time."""
        timed = [
            (at, max(length, 0), line)
            for line in lines
            if (at := _nanoseconds(line.ts)) is not None
            and (length := 0 if line.dur is None else _nanoseconds(line.dur)) is not None
        ]
        if lines and not timed and lines[0].ts is not None:
            raise ValueError(f"its times must be microseconds, and one is {lines[0].ts:g}")
        self.skipped["with no usable time"] = len(lines) - len(timed)
        return sorted(timed, key=itemgetter(0))  # B and E of one instant keep their order

    def _tid(self, line: Line) -> int:
        """The line's thread id, or one that is made up if Perfetto could not show it."""
        if not (tid := self._tids.get((line.pid, line.tid))):
            text = str(line.tid)
            tid = int(text) if text.isdecimal() else 0
            if not 0 < tid < _FIRST_MADE_UP_TID:
                tid = _FIRST_MADE_UP_TID + len(self._tids)
                name = text if isinstance(line.tid, str) else f"thread {text}"
                self.threads[line.pid].setdefault(tid, name)
            self._tids[line.pid, line.tid] = tid
        return tid

    def _add_name(self, line: Line) -> None:
        args, known = line.decoded_args(), self.names.get(line.pid, "")
        if line.name == "thread_name" and args.get("name"):
            tid = self._tid(line)
            self.threads[line.pid][tid] = str(args["name"])
        elif line.name == "process_name":
            self.names[line.pid] = f"{args.get('name', '')} {known}".strip()
        elif line.name == "process_labels" and args.get("labels") != "CPU":
            self.names[line.pid] = f"{known} {args.get('labels', '')}".strip()

    def _add_event(self, line: Line, at: int, length: int) -> None:
        if line.ph == "X":
            self._add_range(line, at, length)
        elif line.ph in ("B", "b"):
            event = self._add_range(line, at, 0)
            if line.ph == "b":  # pairs with one id nest, as the ranges of a task do
                task = line.pid, line.cat, line.id, str(line.id2)
                event.track = TrackKind.TASK
                event.task = self._tasks.setdefault(task, len(self._tasks) + 1)
            self._open_like(line).append(event)
        elif line.ph in ("E", "e") and self._open_like(line):
            self._open_like(line).pop().end = at
        elif line.ph in ("E", "e"):
            self.skipped["with an end but no beginning"] += 1
        elif line.ph in ("i", "I"):
            self._add(Kind.MARK, line, at, at)
        elif line.ph == "C":
            self._add_counters(line, at)
        elif line.ph in ("s", "t", "f"):
            flow, thread = (
                (line.cat, line.name, line.id, str(line.id2)),
                (line.pid, self._tid(line)),
            )
            binds_to_next = line.ph == "f" and line.bp != "e"
            self._points.append(FlowPoint(line.ph, flow, thread, at, binds_to_next))

    def _open_like(self, line: Line) -> list[Event]:
        """The open ranges that an end like this line may close, the innermost last."""
        if line.ph in "BE":
            return self._open[line.pid, line.tid]
        return self._open[line.cat, line.id, str(line.id2), line.name]

    def _add(self, kind: Kind, line: Line, start: int, end: int) -> Event:
        label, number = self._label(line.name or "", line.cat or "range"), next(self._numbers)
        event = Event(
            kind, label, start, end, TrackKind.THREAD, _details(line), number, self._tid(line)
        )
        self.events[line.pid].append(event)
        return event

    def _add_range(self, line: Line, at: int, length: int) -> Event:
        event = self._ranges[id(line)] = self._add(Kind.RANGE, line, at, at + length)
        if line.flow_in and str(line.bind_id) in self._senders:
            self._flows.append((self._senders[str(line.bind_id)], event))
        if line.flow_out:
            self._senders[str(line.bind_id)] = event
        return event

    def _add_counters(self, line: Line, at: int) -> None:
        args = line.decoded_args()
        for series, value in args.items():
            name = line.name if len(args) == 1 else f"{line.name}.{series}"
            if isinstance(value, int | float):
                label = Label(name or series, line.cat or "counter")
                self.events[line.pid].append(counter_event(label, at, value))
            else:
                self.skipped["with a counter that is not a number"] += 1

    def _end_open_ranges(self) -> None:
        if still_open := list(itertools.chain.from_iterable(self._open.values())):
            events = itertools.chain.from_iterable(self.events.values())
            last = max(each.end if each.kind == Kind.RANGE else each.start for each in events)
            for event in still_open:
                event.end = last
                self.unfinished.add(event.id)

    def _separate_overlaps(self) -> defaultdict[Thread, ThreadRanges]:
        """Gives its own track to each range that does not nest, since Perfetto would drop it."""
        tracks: defaultdict[Thread, ThreadRanges] = defaultdict(ThreadRanges)
        for pid, events in self.events.items():
            ranges = (each for each in events if each.kind == Kind.RANGE)
            for event in sorted(ranges, key=lambda each: (each.start, -each.end)):
                track = tracks[pid, -event.task or event.tid]
                if not track.add(event):
                    event.track, event.task = TrackKind.OWN, 0
        return tracks

    def _add_flow_keys(self) -> None:
        """Adds the args `flow_out` and `flow_in`, from which `export` draws the flows."""
        flows = [flow for flow in self._flows if flow]
        self.skipped["of flows that end outside all ranges"] = len(self._flows) - len(flows)
        keys: defaultdict[tuple[int, str], set[str]] = defaultdict(set)
        for sender, receiver in flows:
            key = f"{self.id[:8]} {sender.id}"
            keys[sender.id, "flow_out"].add(key)
            keys[receiver.id, "flow_in"].add(key)
        events = {event.id: event for flow in flows for event in flow}
        for (number, direction), own in keys.items():
            event = events[number]
            event.details = Details(event.details.args + json_members({direction: sorted(own)}))
