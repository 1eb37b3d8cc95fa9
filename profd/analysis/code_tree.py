"""The rows of `stats --by code`: time by file, function and line, from samples and call sites."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from profd.gpu_names import Work
from profd.stacks import Frame, ThreadState
from profd.summaries.names import Name
from profd.summaries.reading.summary import Summary
from profd.summaries.timing import Timing

Location = tuple[Any, ...]  # (file,), (file, function) or (file, function, line)
# Other views have these, and rows of every view have the same keys.
_EMPTY_COLUMNS = ("min_ms", "max_ms", "mean_ms", "p50_ms", "p99_ms", "gpu_utilization", "energy_j")


@dataclass
class _Node:
    total: int = 0
    own: int = 0
    working: int = 0  # the part of `own` that is not a helper's wait
    running: int = 0
    runnable: int = 0
    source: str | None = None
    ranges: dict[Name, Timing] = field(default_factory=dict)


def _locations(frame: Frame) -> list[Location]:
    file = frame.file or "(unknown)"
    locations: list[Location] = [(file,), (file, frame.function)]
    return locations if frame.line is None else [*locations, (file, frame.function, frame.line)]


def _row(location: Location, node: _Node, has_samples: bool) -> dict[str, Any]:
    file, function, line = (*location, None, None)[:3]
    sampled = {"total_ms": node.total, "self_ms": node.own, "running_ms": node.running}
    sampled |= {"runnable_ms": node.runnable, "working_ms": node.working}
    timings = node.ranges.values()
    return {
        "name": f"{line}: {node.source or ''}".rstrip(": ") if len(location) == 3 else location[-1],
        "category": ("file", "function", "line")[len(location) - 1],
        "file": file,
        "function": function,
        "line": line,
        "source": node.source,
        **{key: round(ns / 1e6, 3) if has_samples else None for key, ns in sampled.items()},
        "ranges": sorted(map(str, node.ranges)),
        "count": sum(each.count for each in timings) or None,
        "ranges_ms": round(sum(each.total for each in timings) / 1e6, 6) if timings else None,
        **dict.fromkeys(_EMPTY_COLUMNS),
    }


def code_rows(summary: Summary, names: dict[Name, Timing]) -> dict[Location, dict[str, Any]]:
    """Returns a row for each location. Native code's time goes to the line that called it."""
    nodes: defaultdict[Location, _Node] = defaultdict(_Node)

    def visit(frame: Frame) -> list[Location]:
        locations = _locations(frame)
        node = [nodes[location] for location in locations][-1]
        if frame.source and frame.line:
            node.source = frame.source.line(frame.line)
        return locations

    for sampled, weight in summary.samples.items():
        frames = [each for each in sampled.stack.frames if each.line is not None]
        visited = [visit(frame) for frame in frames or sampled.stack.frames[-1:]]
        for location in {location for locations in visited for location in locations}:
            nodes[location].total += weight
            nodes[location].running += weight * (sampled.state is ThreadState.RUNNING)
            nodes[location].runnable += weight * (sampled.state is ThreadState.RUNNABLE)
        for location in visited[-1] if visited else ():
            nodes[location].own += weight
            nodes[location].working += weight * (not sampled.is_idle)
    for name, timing in names.items():
        if (site := summary.call_sites.get(name.name)) and name.work is not Work.GPU:
            nodes[visit(site)[-1]].ranges[name] = timing
    return {
        location: _row(location, node, bool(summary.samples)) for location, node in nodes.items()
    }
