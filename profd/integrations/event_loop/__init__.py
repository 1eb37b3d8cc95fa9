"""The asyncio integration, which docs/servers.md describes.

Every event loop gets a timer, heartbeat.py, which measures the loop's stalls, and has awaits.py
poll its tasks. `profctl run` calls `instrument` once the program has imported asyncio or uvloop.
Without `run`, the first range in a task calls it.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from profd.client import _hooks
from profd.integrations.event_loop.heartbeat import Heartbeat
from profd.integrations.imports import when_imported
from profd.integrations.patching import Feature

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_feature = Feature("monitor of the event loop", "asyncio")
_adopted: list[Heartbeat] = []  # of a loop that was already running when asyncio was patched


def _start(loop: asyncio.AbstractEventLoop) -> Heartbeat | None:
    if loop.is_running() or loop.is_closed():  # the program is about to get an error
        return None
    if _adopted and _adopted[0].loop is loop:
        _adopted.pop().stop()
    return Heartbeat(loop, _feature)


def run_forever(loop: asyncio.AbstractEventLoop, original: Callable[[Any], Any]) -> Any:
    """uvloop has no frames of its own, so an idle one's stack ends in this function."""
    heartbeat = _feature.attempt(_start, loop)
    try:
        return original(loop)
    finally:
        if heartbeat:
            _feature.attempt(heartbeat.stop)


@functools.cache
def _patch(loop_class: Any) -> None:
    loop_class.run_forever = functools.partialmethod(run_forever, loop_class.run_forever)


def _patch_uvloop(uvloop: Any) -> None:
    if hasattr(uvloop, "Loop"):  # else it is importing asyncio, and `instrument` is called again
        _patch(uvloop.Loop)


@functools.cache
def _patch_asyncio() -> None:
    _patch(asyncio.BaseEventLoop)
    if loop := asyncio._get_running_loop():
        _adopted.append(Heartbeat(loop, _feature))


def instrument() -> None:
    if _hooks.is_enabled():
        _feature.attempt(_patch_asyncio)
        when_imported("uvloop", _feature, _patch_uvloop)
