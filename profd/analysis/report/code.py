"""The data for the report's flame graph and annotated source."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from profd.gpu_names import Work
from profd.stacks import Frame, Source, ThreadState
from profd.summaries.reading.scopes import by_name
from profd.summaries.reading.summary import Summary
from profd.text import printable

_MIN_FLAME_SHARE = 0.0002  # of the time at work or idle; even a zoom would hardly show less
_MAX_NAME_LENGTH = 120  # characters of a box's name
_AT_WORK = "threads at work"
_IDLE = "idle threads"
MAX_LINE_LENGTH = 300  # characters of a line of source
_MAX_FILES = 20  # source files that are listed
_MAX_LINES = 60  # timed lines that are listed for each file, the longest first
_CONTEXT_LINES = 3  # before and after each line that took time

# The name, count and ms of the ranges that begin on a line, by its source's id and its number.
_Ranges = defaultdict[tuple[str, int], list[tuple[str, int, float]]]


@dataclass
class _Call:
    time: int = 0
    running: int = 0
    callees: defaultdict[str, "_Call"] = field(default_factory=lambda: defaultdict(_Call))


class Flame(NamedTuple):
    """One box of the flame graph, as flame_graph.js reads it."""

    name: str
    ms: float
    running: int  # percent of its time
    callees: list["Flame"]


class Line(NamedTuple):
    number: int
    text: str
    ms: float | None
    heat: float  # from 0 to 1, where 1 is the line that took longest
    ranges: list[tuple[str, int, float]]  # each one's name, count and ms


class Listing(NamedTuple):
    file: str
    parts: list[list[Line]]  # runs of consecutive lines
    has_changed: bool  # other versions of it ran too


def _is_plumbing(frame: Frame) -> bool:
    """Whether it would only clutter a flame graph: an import, or profd's wrapper of a call."""
    is_wrapper = frame.is_in_integration and frame.file_name == "patching.py"
    is_import = frame.file.startswith("<frozen importlib") or frame.file_name == "_profd_startup.py"
    return is_wrapper or is_import


def _flame(name: str, call: _Call, min_time: float) -> Flame:
    callees = sorted(call.callees.items(), key=lambda item: -item[1].time)
    return Flame(
        printable(name[:_MAX_NAME_LENGTH]),
        round(call.time / 1e6, 3),
        round(100 * call.running / max(call.time, 1)),
        [_flame(*each, min_time) for each in callees if each[1].time >= min_time],
    )


def _pruned(name: str, call: _Call, max_boxes: int) -> Flame:
    times, pending = [], [call]
    while pending:
        current = pending.pop()
        times.append(current.time)
        pending += current.callees.values()
    too_small = sorted(times)[-max_boxes] + 1 if len(times) > max_boxes else 0
    return _flame(name, call, max(too_small, _MIN_FLAME_SHARE * call.time))


def flame_graph(summary: Summary, max_boxes: int) -> Flame | None:
    """Returns the root, whose callees are the threads at work and then the idle ones."""
    if not summary.samples.total():
        return None
    root = _Call()
    for sampled, weight in summary.samples.items():
        frames = (f for f in sampled.stack.frames if not _is_plumbing(f))
        names = (
            f"{f.function} ({f.file_name})" if f.line is not None else f.function for f in frames
        )
        call = root
        for name in ("", _IDLE if sampled.is_idle else _AT_WORK, *names):
            call = call.callees[name]
            call.time += weight
            call.running += weight * (sampled.state is ThreadState.RUNNING)
    whole = root.callees[""]
    kinds = [name for name in (_AT_WORK, _IDLE) if name in whole.callees]
    callees = [_pruned(name, whole.callees[name], max_boxes // 2) for name in kinds]
    return _flame("all threads", whole, math.inf)._replace(callees=callees)


def _lines(
    source: Source, weights: Counter[int], ranges: _Ranges, max_weight: int
) -> list[list[Line]]:
    texts = source.text.removesuffix("\n").split("\n")
    around = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
    near = {line + step for line, _ in weights.most_common(_MAX_LINES) for step in around}
    parts: list[list[Line]] = []
    for number in sorted(near.intersection(range(1, len(texts) + 1))):
        if not parts or parts[-1][-1].number != number - 1:
            parts.append([])
        weight, text = weights[number], texts[number - 1][:MAX_LINE_LENGTH].expandtabs(4).rstrip()
        here = sorted(ranges[source.id, number], key=lambda each: -each[2])
        parts[-1].append(Line(number, text, weight / 1e6 or None, weight / max_weight, here))
    return parts


def listings(summary: Summary) -> list[Listing]:
    """Lists the source lines that have samples or ranges. A line's time includes its callees'.

    A file is listed once, however many processes ran it, under whichever paths.
    """
    times: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by the source's id
    files: dict[str, tuple[str, Source]] = {}
    ranges: _Ranges = defaultdict(list)
    for sampled, weight in summary.samples.items():
        frames = () if sampled.is_idle else sampled.stack.frames
        for file, line, source in dict.fromkeys(frame[1:] for frame in frames):
            if source and line:
                files.setdefault(source.id, (file, source))
                times[source.id][line] += weight
    for name, timing in by_name(summary.all_scopes).items():
        site = summary.call_sites.get(name.name)
        if site and site.source and site.line and name.work is not Work.GPU:
            files.setdefault(site.source.id, (site.file, site.source))
            times[site.source.id][site.line] += 0
            ranges[site.source.id, site.line].append((name.name, timing.count, timing.total / 1e6))

    versions: defaultdict[str, list[Source]] = defaultdict(list)  # by path, the longest run first
    for source_id in sorted(times, key=lambda each: -max(times[each].values())):
        file, source = files[source_id]
        versions[file].append(source)
    max_weight = max((max(each.values()) for each in times.values()), default=0) or 1
    return [
        Listing(file, _lines(source, times[source.id], ranges, max_weight), bool(others))
        for file, (source, *others) in list(versions.items())[:_MAX_FILES]
    ]
