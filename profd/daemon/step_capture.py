"""`start --steps`: holding each program's events back at the end of a step, to cut files there."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio

from profd.daemon.client import STEP, Client

if TYPE_CHECKING:
    from profd.daemon.service import Service

_POLL = 0.05
_LONGEST_HOLD = 2.0  # for the other ranks; meanwhile the first one's ring is filling


def _is_in_a_step(client: Client) -> bool:
    batch = client.open_ranges()
    return any(batch.labels[label][:2] == STEP for label in set(batch.rows["label"].tolist()))


async def find_stepping(candidates: Callable[[], list[Client]]) -> list[Client]:
    while not (found := list(filter(_is_in_a_step, candidates()))):
        await anyio.sleep(4 * _POLL)
    return found


async def wait_until_held(service: "Service", clients: list[Client]) -> None:
    """Or until they have ended."""
    deadline = math.inf
    while time.monotonic() < deadline and not all(c.is_held or c.is_done for c in clients):
        if any(client.is_held for client in clients):
            deadline = min(deadline, time.monotonic() + _LONGEST_HOLD)
        service.wake()
        await anyio.sleep(_POLL)
