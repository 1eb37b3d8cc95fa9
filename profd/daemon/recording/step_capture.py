"""`profctl start --steps`: holds each client at the end of a step, to rotate the files there.

It runs on the event loop. profd/daemon/ingest/client.py explains what holding a client means.
"""

import math
import time
from collections.abc import Callable
from pathlib import Path

import anyio

from profd.daemon.ingest.client import Client
from profd.daemon.recording.recorder import Capture, Recorder
from profd.daemon.recording.runner import RecorderRunner

_SEARCH_PERIOD = 0.2  # seconds between searches for a client that is in a step
_POLL_PERIOD = 0.05  # seconds between checks of whether the clients are held
_HOLD_TIMEOUT = 2.0  # seconds to wait for the other ranks, while the first one's ring fills up


async def wait_for_stepping_clients(candidates: Callable[[], list[Client]]) -> list[Client]:
    """Waits until some of the candidates are in a step, and returns those."""
    while not (found := [client for client in candidates() if client.is_in_a_step()]):
        await anyio.sleep(_SEARCH_PERIOD)
    return found


async def record_steps(
    runner: RecorderRunner, recorder: Recorder, capture: Capture, clients: list[Client], steps: int
) -> tuple[list[Path], int]:
    """Records whole steps into files of their own, and leaves the clients held.

    Returns the files, and the number of whole steps that every client has in them.
    """

    async def rotate_after(count: int) -> list[Path]:
        await runner.call(recorder.hold_after, clients, count)
        await wait_until_held_or_done(runner, clients)
        return await runner.call(recorder.take_files, capture)

    await rotate_after(1)  # the step that has already begun
    paths = await rotate_after(steps)
    missing = max(client.steps_left or 0 for client in clients)
    return paths, max(steps - missing, 0)


async def wait_until_held_or_done(
    runner: RecorderRunner, clients: list[Client], timeout: float = _HOLD_TIMEOUT
) -> None:
    """Waits until every client is held or done, or for `timeout` seconds after one is held."""
    deadline = math.inf
    while time.monotonic() < deadline and not all(c.is_held or c.is_done for c in clients):
        if any(client.is_held for client in clients):
            deadline = min(deadline, time.monotonic() + timeout)
        runner.wake()
        await anyio.sleep(_POLL_PERIOD)
