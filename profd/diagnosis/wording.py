"""The phrases and units that findings share. Times are in ns."""

from collections.abc import Sequence

from profd.summaries.names import is_step_like
from profd.summaries.reading.loops import Loop
from profd.text import count, local_time
from profd.units import about_duration

SECOND = 10**9
NO_LINE = "no sample shows the line"
NO_TRACE = "only its trace could show the line; a larger max_total_size keeps those longer"
_MAX_LISTED = 3


def took(ns: float) -> str:
    return about_duration(ns / SECOND)


def seconds(ns: float) -> float:
    """Converts ns to rounded seconds, for a finding's evidence."""
    return round(float(ns) / SECOND, 6)


def when(ns: int) -> str:
    return local_time(ns // SECOND)


def quoted(name: object) -> str:
    return f"`{name}`"


def nested(ranges: Sequence[str]) -> str:
    return " > ".join(map(quoted, ranges))


def iterations(loop: Loop) -> str:
    return "steps" if is_step_like(loop.name) else f"{quoted(loop.name)} ranges"


def change(before: float, after: float) -> str:
    """Returns text such as "35% longer" or "10.2 times as long"."""
    ratio = after / max(before, 1)
    if ratio >= 2:
        return f"{ratio:.1f} times as long"
    return f"{ratio - 1:.0%} longer" if ratio >= 1 else f"{1 - ratio:.0%} less time"


def listed(items: Sequence[str]) -> str:
    """Returns text such as "a, b, c and 5 more"."""
    if len(items) > _MAX_LISTED + 1:
        items = [*items[:_MAX_LISTED], f"{len(items) - _MAX_LISTED:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def and_others(others: int) -> str:
    return f" So did {count(others, 'other process', 'other processes')}." if others else ""
