"""The data for the report's flame graph and annotated source."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from profd.gpu_names import Work
from profd.stacks import Frame, Source, ThreadState
from profd.summaries.reading.scopes import by_name
from profd.summaries.reading.summary import Summary

_MIN_FLAME_WIDTH = 0.001  # as a share of the whole; narrower boxes could not be seen
_IDLE = "idle helpers"  # this box comes last
_MAX_FILES = 20  # whose source is listed
_CONTEXT_LINES = 3  # before and after each line that took time


@dataclass
class _Call:
    time: int = 0
    running: int = 0
    callees: defaultdict[str, "_Call"] = field(default_factory=lambda: defaultdict(_Call))


class Flame(NamedTuple):
    """One box of the flame graph."""

    name: str
    depth: int
    left: float  # shares of the whole
    width: float
    ms: float
    running: float  # a share of its own time


class Line(NamedTuple):
    number: int
    text: str
    ms: float | None
    heat: float  # from 0 to 1, where 1 is the line that took longest
    ranges: list[tuple[str, int, float]]  # each one's name, count and ms


class Listing(NamedTuple):
    file: str
    parts: list[list[Line]]  # runs of consecutive lines


def _is_plumbing(frame: Frame) -> bool:
    """Whether it would only clutter a flame graph: an import, or profd's wrapper of a call."""
    is_wrapper = frame.is_in_integration and frame.file_name == "patching.py"
    return is_wrapper or frame.file.startswith("<frozen importlib")


def flame_graph(summary: Summary) -> list[Flame]:
    root = _Call()
    for sampled, weight in summary.samples.items():
        frames = (f for f in sampled.stack.frames if not _is_plumbing(f))
        names = (
            f"{f.function} ({f.file_name})" if f.line is not None else f.function for f in frames
        )
        call = root
        for name in ("all", _IDLE if sampled.is_idle else "at work", *names):
            call = call.callees[name]
            call.time += weight
            call.running += weight * (sampled.state is ThreadState.RUNNING)
    whole, flames, pending = summary.samples.total(), [], [(root, 0, 0)]
    while pending:
        caller, depth, left = pending.pop()
        for name, call in sorted(
            caller.callees.items(), key=lambda item: (item[0] == _IDLE, -item[1].time)
        ):
            if call.time >= _MIN_FLAME_WIDTH * whole:
                shares = left / whole, call.time / whole
                flames.append(
                    Flame(name, depth, *shares, call.time / 1e6, call.running / call.time)
                )
                pending.append((call, depth + 1, left))
                left += call.time
    return flames


def listings(summary: Summary) -> list[Listing]:
    """The source lines that have samples or ranges. A line's time includes that of its callees."""
    times: defaultdict[tuple[str, Source], Counter[int]] = defaultdict(Counter)
    ranges: defaultdict[tuple[Source, int], list[tuple[str, int, float]]] = defaultdict(list)
    for sampled, weight in summary.samples.items():
        for file, line, source in {frame[1:] for frame in sampled.stack.frames}:
            if source and line and not sampled.is_idle:
                times[file, source][line] += weight
    for name, timing in by_name(summary.all_scopes).items():
        site = summary.call_sites.get(name.name)
        if site and site.source and site.line and name.work is not Work.GPU:
            times[site.file, site.source][site.line] += 0
            ranges[site.source, site.line].append((name.name, timing.count, timing.total / 1e6))

    found, max_weight = [], max((max(each.values()) for each in times.values()), default=0) or 1
    for file, source in sorted(times, key=lambda key: -max(times[key].values()))[:_MAX_FILES]:
        weights, texts = times[file, source], source.text.removesuffix("\n").split("\n")
        near = {
            line + step for line in weights for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
        }
        parts: list[list[Line]] = []
        for number in sorted(near.intersection(range(1, len(texts) + 1))):
            if not parts or parts[-1][-1].number != number - 1:
                parts.append([])
            weight, text = weights[number], texts[number - 1][:300].expandtabs(4).rstrip()
            here = sorted(ranges[source, number], key=lambda each: -each[2])
            parts[-1].append(Line(number, text, weight / 1e6 or None, weight / max_weight, here))
        found.append(Listing(file, parts))
    return found
