"""Adds up samples by thread and stack, for `export --format folded` and `speedscope`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import msgspec

from profd.errors import Error
from profd.events import Process
from profd.stacks import Frame
from profd.trace.catalog import Catalog
from profd.trace.format import VERSION
from profd.trace.reader import open_reader
from profd.trace.schema import CHART_TID

# These end the stack of a sample that was off the CPU, by its state.
_ENDS = {"waiting": (Frame("(waiting)"),), "runnable": (Frame("(runnable)"),)}
_THREAD_NAMES = "SELECT pid, tid, args->>'name' FROM events WHERE ph = 'M' AND name = 'thread_name'"
_WEIGHTS = """
SELECT pid, tid, args->>'stack_id', args->>'state', sum((args->>'weight')::BIGINT)
FROM events WHERE ph = 'P' GROUP BY ALL ORDER BY min(start)
"""

# Microseconds by stack, for each process and thread. Threads of one name count as one.
Profiles = dict[tuple[Process, str], Counter[tuple[Frame, ...]]]


def add_up(catalog: Catalog, on_file: Callable[[], None]) -> Profiles:
    """Reads all the samples. Raises Error if there are none."""
    profiles: Profiles = defaultdict(Counter)
    shared: dict[Frame, Frame] = {}
    with open_reader(catalog) as reader:
        for _ in reader.parts():
            rows = reader.database.execute(_THREAD_NAMES).fetchall()
            names = {
                (pid, tid - CHART_TID): name.removesuffix(" stacks") for pid, tid, name in rows
            }
            for pid, tid, key, state, weight in reader.database.execute(_WEIGHTS).fetchall():
                if stack := reader.stacks.get(key):
                    plain = (frame._replace(source=None) for frame in stack.frames)
                    frames = (*(shared.setdefault(f, f) for f in plain), *_ENDS.get(state, ()))
                    thread = catalog.processes[pid], names.get((pid, tid), "thread")
                    profiles[thread][frames] += weight
            on_file()
    if not profiles:
        raise Error("these traces hold no samples; `profctl status` says whether the sampler works")
    return profiles


def folded(profiles: Profiles) -> Iterator[bytes]:
    """Yields a line for each stack: its frames between semicolons, then its milliseconds."""
    totals: Counter[str] = Counter()
    for (process, thread), stacks in profiles.items():
        for frames, weight in stacks.items():
            names = (process.title, thread, *map(str, frames))
            totals[";".join(" ".join(name.replace(";", ",").split()) for name in names)] += weight
    for stack, weight in sorted(totals.items()):
        yield f"{stack} {max(round(weight / 1000), 1)}\n".encode()


def speedscope(profiles: Profiles) -> Iterator[bytes]:
    """Yields speedscope's JSON, with a profile for each thread."""
    numbers: dict[Frame, int] = {}
    written = [
        {
            "type": "sampled",
            "name": f"{process.title} (pid {process.pid}): {thread}",
            "unit": "microseconds",
            "startValue": 0,
            "endValue": stacks.total(),
            "samples": [[numbers.setdefault(f, len(numbers)) for f in stack] for stack in stacks],
            "weights": list(stacks.values()),
        }
        for (process, thread), stacks in sorted(profiles.items(), key=_busiest_first)
    ]
    frames = [_speedscope_frame(frame) for frame in numbers]
    yield msgspec.json.encode(
        {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "exporter": f"profd@{VERSION}",
            "shared": {"frames": frames},
            "profiles": written,
        }
    )


def _busiest_first(profile: tuple[object, Counter[tuple[Frame, ...]]]) -> int:
    return -sum(weight for frames, weight in profile[1].items() if frames[-1:] != _ENDS["waiting"])


def _speedscope_frame(frame: Frame) -> dict[str, object]:
    facts = {"name": frame.function, "file": frame.file, "line": frame.line}
    return {key: value for key, value in facts.items() if value}
