"""Show where every thread of every client is now, even one that is deadlocked or stopped.

Threads with the same stack are shown together, the rarest first. Below an event loop's stack
is what its tasks with open ranges await.

examples:
  profctl stacks --job 4711
  profctl stacks --pid 1234 --json
"""

import argparse
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from profd import control, protocol
from profd.cli.terminal import note
from profd.stacks import Frame
from profd.text import count, printable
from profd.units import about_duration

_MAX_LISTED = 8  # names in a list, or lines of ranges for one stack
_MAX_LIBRARY_FRAMES = 4  # of a task that runs none of the user's code
_MAX_RANGES = 12  # on one line; those in the middle are left out

Thread = dict[str, Any]  # one entry of the daemon's reply
Frames = tuple[Frame, ...]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=int, help="only this client")
    parser.add_argument("--job", help="only this job's clients")
    parser.add_argument("--json", action="store_true", help="print each thread, as JSON")


def _list_of(items: Iterable[object], limit: int = _MAX_LISTED) -> str:
    """Joins the distinct items with commas, and counts those past the limit."""
    distinct = list(dict.fromkeys(map(str, items)))
    more = f" and {len(distinct) - limit:,} more" if len(distinct) > limit else ""
    return ", ".join(distinct[:limit]) + more


def _describe_processes(threads: list[Thread]) -> str:
    pids = {thread["pid"] for thread in threads}
    ranks = sorted({thread["rank"] for thread in threads} - {None})
    parts = [_list_of(thread["name"] for thread in threads)]
    parts += [f"rank{'s' * (len(ranks) > 1)} {_list_of(ranks, 16)}"] if ranks else []
    parts += [f"(pid{'s' * (len(pids) > 1)} {_list_of(sorted(pids), 4)})"]
    return " ".join(parts)


def _by_task(thread: Thread) -> Iterator[Thread]:
    """Splits a thread into one entry for each task, since different tasks' ranges do not nest."""
    tasks = thread.get("range_tasks") or [0] * len(thread["ranges"])
    for task in dict.fromkeys(filter(None, tasks)) or [0]:
        own = [index for index, each in enumerate(tasks) if each in (0, task)]
        lists = {key: [thread[key][index] for index in own] for key in ("ranges", "range_ages_s")}
        is_whole = len(own) == len(tasks)
        yield thread | lists | {"task": task} | ({} if is_whole else {"open_count": len(own)})


def _range_lines(threads: list[Thread]) -> Iterator[str]:
    """Yields a line for each distinct list of open ranges, with each range's greatest age."""
    alike: defaultdict[tuple[str, ...], list[Thread]] = defaultdict(list)
    for thread in itertools.chain.from_iterable(map(_by_task, threads)):
        alike[tuple(thread["ranges"])].append(thread)
    for names, group in sorted(alike.items(), key=lambda item: len(item[1]))[:_MAX_LISTED]:
        ages = map(max, zip(*(thread["range_ages_s"] for thread in group), strict=True))
        shown = []
        for name, run in itertools.groupby(zip(names, ages, strict=True), lambda pair: pair[0]):
            (_, age), *others = run
            repeats = f" x{len(others) + 1}" if others else ""
            shown.append(f"{name}{repeats} ({about_duration(age)})")
        if len(shown) > _MAX_RANGES or group[0]["open_count"] > len(names):
            half = min(_MAX_RANGES, len(shown)) // 2
            shown[half : len(shown) - half or None] = [f"… {group[0]['open_count']:,} in all …"]
        if names:
            tasks = sum(bool(each["task"]) for each in group)
            line = f"in {' > '.join(shown)}"
            if tasks:
                line = f"{count(tasks, 'task')} {line}"
            yield line + (
                f": {_describe_processes(group)}" if len(alike) > 1 and len(threads) > 1 else ""
            )
    if any(any(t.get("range_tasks", ())) and t["open_count"] > len(t["ranges"]) for t in threads):
        yield f"and more: {sum(t['open_count'] for t in threads):,} ranges are open in all"


def _await_lines(threads: list[Thread]) -> Iterator[str]:
    """Yields the stack of each place at which tasks wait, the rarest first."""
    alike: defaultdict[Frames, list[str]] = defaultdict(list)
    for thread in threads:
        innermost = dict(zip(thread.get("range_tasks", ()), thread["ranges"], strict=False))
        for each in thread.get("awaits", ()):  # an older daemon has none
            frames = tuple(Frame(**frame) for frame in each["frames"])
            alike[frames].append(innermost[each["task"]])
    for frames, names in sorted(alike.items(), key=lambda item: len(item[1]))[:_MAX_LISTED]:
        verb = "awaits" if len(names) == 1 else "await"
        yield f"{count(len(names), 'task')} in {_list_of(names)} {verb} at:"
        # The server's and the framework's outer frames are the same in every task.
        own = (depth for depth, frame in enumerate(frames) if not frame.is_in_library)
        first = next(own, max(len(frames) - _MAX_LIBRARY_FRAMES, 0))
        yield from (f"  {line}" for line in _frame_lines(frames[first:], ()))
    if len(alike) > _MAX_LISTED:
        yield f"and tasks at {len(alike) - _MAX_LISTED:,} more places; --json has them"


def _frame_lines(frames: Frames, usual: Frames) -> Iterator[str]:
    """Yields a stack, with recursion folded, and points out where it leaves the usual stack."""
    pairs = enumerate(itertools.zip_longest(frames, usual))
    first_difference = next((depth for depth, (a, b) in pairs if a != b), None) if usual else None
    depth = 0
    for frame, run in itertools.groupby(frames):
        times = len(list(run))
        differs = first_difference is not None and depth <= first_difference < depth + times
        repeats = f"  [{times} times]" if times > 1 else ""
        pointer = "  <- differs from the others here" if differs else ""
        yield f"{frame}{repeats}{pointer}"
        depth += times


def _is_main(threads: list[Thread]) -> bool:
    return any(thread["tid"] == thread["pid"] for thread in threads)


def _usual_stack(groups: dict[Frames, list[Thread]], threads: list[Thread]) -> Frames:
    """Returns the commonest stack among the main threads of the same program and job.

    It is empty unless `threads` are main threads too, and are in the minority.
    """

    def peers(frames: Frames) -> int:
        return sum(
            (each["tid"], each["name"], each["job"])
            == (each["pid"], threads[0]["name"], threads[0]["job"])
            for each in groups[frames]
        )

    usual = max(groups, key=peers)
    return usual if _is_main(threads) and peers(usual) > len(threads) else ()


def _lines(threads: list[Thread]) -> Iterator[str]:
    groups: defaultdict[Frames, list[Thread]] = defaultdict(list)
    for thread in threads:
        groups[tuple(Frame(**frame) for frame in thread["frames"])].append(thread)

    def order(frames: Frames) -> tuple[bool, bool, int]:
        is_python = any(frame.line is not None for frame in frames)
        return not _is_main(groups[frames]), not is_python, len(groups[frames])

    for frames in sorted(groups, key=order):
        alike = groups[frames]
        names = _list_of((thread["thread"] or thread["tid"] for thread in alike), 4)
        states = _list_of(thread["state"] for thread in alike)
        yield ""
        yield f"{count(len(alike), 'thread')} of {_describe_processes(alike)}: {names}; {states}"
        yield from (f"  {line}" for line in _range_lines(alike))
        yield from (f"    {line}" for line in _frame_lines(frames, _usual_stack(groups, alike)))
        problems = dict.fromkeys(filter(None, (thread["problem"] for thread in alike)))
        yield from (f"    no Python stack: {problem}" for problem in problems)
        if not frames and not problems:
            yield "    not in Python"
        yield from (f"  {line}" for line in _await_lines(alike))


def run(arguments: argparse.Namespace) -> None:
    with control.Daemon() as daemon:
        threads = daemon.ask(protocol.Stacks(pid=arguments.pid, job=arguments.job))["stacks"]
    if arguments.json:
        print(json.dumps(threads, indent=2))
    elif not threads:
        note("you have no clients; `profctl run -- CMD` makes one of a Python program")
    else:
        print("\n".join(map(printable, itertools.islice(_lines(threads), 1, None))))
