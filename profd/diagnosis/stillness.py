"""Tells from samples since when a thread has been in one place, and whether that is in its loop."""

import ast
import contextlib
import re
from typing import NamedTuple

from profd.diagnosis.job import Job, weights_of
from profd.diagnosis.lines import is_own, lines_of
from profd.stacks import NOT_SAMPLED, TORN, Frame, Stack
from profd.summaries.reading.processes import LastSample
from profd.summaries.reading.summary import Sampled

_LOOPS = ast.For, ast.AsyncFor, ast.While
_TRAINING_FILES = ("torch/autograd/", "torch/optim/")
_RESTING = re.compile(r"\b(sleep|input)\(")  # in a line of source
_POLLING_LINES = 2  # between a loop's sleep and its test


class Stillness(NamedTuple):
    pid: int
    stack: Stack  # the thread's last
    since: int
    until: int


def _key(frames: list[Frame]) -> list[tuple[str, str, int | None]]:
    return [frame[:3] for frame in frames]


def _loops_around(frame: Frame) -> set[int]:
    """The first lines of the loops that hold this line."""
    found: set[int] = set()
    if frame.source and frame.line:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            for node in ast.walk(ast.parse(frame.source.text)):
                if isinstance(node, _LOOPS) and node.lineno <= frame.line <= (node.end_lineno or 0):
                    found.add(node.lineno)
    return found


def _is_the_same_place(last: list[Frame], other: list[Frame]) -> bool:
    """Compares two stacks, allowing a polling loop to move between its sleep and its test."""
    depth = len(last) - 1
    if len(other) <= depth or _key(last[:depth]) != _key(other[:depth]):
        return False
    frame, its = last[depth], other[depth]
    return frame[:2] == its[:2] and abs((frame.line or 0) - (its.line or 0)) <= _POLLING_LINES


def stillness_of(job: Job, pid: int, tid: int | None = None) -> Stillness | None:
    """Returns since when a thread has had its last stack, or None if it has no sample."""
    thread = pid, tid or job.main_tid(pid)
    if not (seen := job.summary.processes[pid].last_samples.get(thread[1])):
        return None
    last, since = lines_of(seen.stack), job.lifetime(pid)[0]
    for sampled, at in job.samples_of(pid).last_seen.items():
        frames = sampled.stack.frames
        is_placed = frames[0] != NOT_SAMPLED and frames[-1] != TORN and sampled.stack.innermost_line
        if (
            sampled.thread == thread
            and is_placed
            and not _is_the_same_place(last, lines_of(sampled.stack))
        ):
            since = max(since, at)
    return Stillness(pid, seen.stack, min(since, seen.at), seen.at)


def is_resting(seen: LastSample) -> bool:
    """Whether it is in a sleep or a prompt of its own."""
    return not seen.is_running and bool(_RESTING.search(lines_of(seen.stack)[-1].text))


def is_in_training_loop(job: Job, stack: Stack) -> bool:
    """Whether the source shows that it is in the same loop as the job's backward and optimizer."""

    def is_training(sampled: Sampled) -> bool:
        files = (frame.file for frame in sampled.stack.frames)
        return sampled.group == job.group and any(
            part in file for file in files for part in _TRAINING_FILES
        )

    own = [frame for frame in stack.frames if is_own(frame)]
    for other, _ in weights_of(job.summary, is_training).most_common(4):
        for frame, its in zip(own, filter(is_own, other.frames), strict=False):
            if frame[:2] == its[:2] and _loops_around(frame) & _loops_around(its):
                return True
            if frame[:3] != its[:3]:
                break
    return False
