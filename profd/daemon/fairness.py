"""Shares of the daemon's time and descriptors, so that no user can use up another's."""

import resource
from collections import Counter, defaultdict
from collections.abc import Callable

import anyio

from profd.errors import Error

MAX_CLIENTS_PER_USER = 2048
_MAX_CONNECTIONS_PER_USER = MAX_CLIENTS_PER_USER + 64
_OWN_DESCRIPTORS = 48  # files, the poller, metrics
_KEPT_FOR_REQUESTS = 16
_DESCRIPTORS_PER_CLIENT = 2  # beside its connection: a pidfd, and the memory
_LONGEST_REST = 0.1


class Quota:
    """Refuses early, while there are still descriptors for traces and for profctl."""

    def __init__(self) -> None:
        self.connections: Counter[int] = Counter()
        self.clients: Counter[int] = Counter()

    def _spare(self) -> tuple[int, int]:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        used = self.connections.total() + _DESCRIPTORS_PER_CLIENT * self.clients.total()
        return limit - _OWN_DESCRIPTORS - used, limit

    def add_connection(self, uid: int) -> None:
        spare, limit = self._spare()
        most = min(_MAX_CONNECTIONS_PER_USER, limit // 2)
        if self.connections[uid] >= most:
            raise Error(f"user {uid} has {most} connections to the daemon, which is the limit")
        if spare <= 0:
            raise _out_of_descriptors(limit)
        self.connections[uid] += 1

    def add_client(self, uid: int) -> None:
        spare, limit = self._spare()
        if self.clients[uid] >= MAX_CLIENTS_PER_USER:
            raise Error(f"user {uid} has {MAX_CLIENTS_PER_USER} clients, which is the limit")
        if spare <= _KEPT_FOR_REQUESTS:
            raise _out_of_descriptors(limit)
        self.clients[uid] += 1


def _out_of_descriptors(limit: int) -> Error:
    return Error(
        f"the daemon is near its limit of {limit} descriptors; raise LimitNOFILE or ulimit -n"
    )


class Turns:
    """The loop and the recorder share one GIL, so a connection that has used it rests as long.

    Rests queue up, user by user: together, busy connections get half of the time at most.
    """

    def __init__(self, recorder_is_busy: Callable[[], bool]) -> None:
        self._recorder_is_busy = recorder_is_busy
        self._everyone = anyio.Lock()
        self._users: defaultdict[int, anyio.Lock] = defaultdict(anyio.Lock)

    async def rest(self, uid: int, seconds: float) -> None:
        async with self._users[uid], self._everyone:
            await anyio.sleep(min(seconds, _LONGEST_REST) if self._recorder_is_busy() else 0)
