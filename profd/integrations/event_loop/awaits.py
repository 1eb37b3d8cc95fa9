"""Finds where a waiting task is. No thread's stack shows that, so the sampler cannot."""

import asyncio
import sys
from types import CoroutineType, FrameType, GeneratorType
from typing import Any

from profd.client import _native

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MAX_TASKS = 8  # in a chain of tasks, each of which waits for the next
_CALL_NEXT = "starlette/middleware/base.py"  # runs the rest of a request in a task of its own


def _frames_of(task: "asyncio.Task[Any]") -> list[FrameType]:
    """Outermost first. It inspects only built-in types, so none of the program's code runs."""
    frames: list[FrameType] = []
    awaited: object = task.get_coro()
    while True:
        if type(awaited) is CoroutineType:
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif type(awaited) is GeneratorType:
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        else:
            return frames
        frames += [frame] if frame else []


def _started_with_anyio(task: "asyncio.Task[Any]") -> list[Any]:
    """The other tasks of the task group that it is in. anyio has no public way to ask."""
    states = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {})
    scope = getattr(states.get(task), "cancel_scope", None)
    inner = (getattr(each, "_host_task", None) for each in getattr(scope, "_child_scopes", ()))
    return [each for each in (*getattr(scope, "_tasks", ()), *inner) if each is not task]


def _awaited_task(task: "asyncio.Task[Any]", frames: list[FrameType]) -> "asyncio.Task[Any] | None":
    future = getattr(task, "_fut_waiter", None)
    candidates = getattr(future, "_children", [future])  # gather() has several
    if any(frame.f_code.co_filename.endswith(_CALL_NEXT) for frame in frames[-4:]):
        candidates = _started_with_anyio(task)
    return next((t for t in candidates if isinstance(t, asyncio.Task) and not t.done()), None)


def poll_tasks(now: int) -> None:
    """Marks where a few of this thread's tasks wait, following any task that they await."""
    for reference in _native.tasks_to_look_at():
        if not (task := reference()):
            continue
        frames = _frames_of(task)
        inner: asyncio.Task[Any] | None = task
        for _ in range(_MAX_TASKS):
            if not inner or not (inner := _awaited_task(inner, frames)):
                break
            frames += _frames_of(inner)
        _native.mark_await(task, frames, now)
