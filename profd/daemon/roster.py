"""The daemon's clients: admits them, watches for their end, and lets them go."""

import contextlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import anyio
import psutil
from anyio.abc import TaskGroup

from profd.daemon import layout, peers
from profd.daemon.client import Client
from profd.daemon.frame_client import FrameClient
from profd.daemon.known_rings import KnownRing, State
from profd.daemon.layout import Word
from profd.daemon.peers import Access, Peer
from profd.daemon.ring import CorruptRing, Ring
from profd.daemon.ring_client import RingClient
from profd.errors import Error

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_CLIENTS_PER_USER = 2048
_PROC_TIMEOUT = 1.0  # reading a process's memory waits while the process is stuck in a driver
_POLL_PERIOD = 0.25
_FIRST_UNSEEN_PID = 4_500_000


class Roster:
    def __init__(
        self, access: Access, tasks: TaskGroup, inherited: State, wake: Callable[[], None]
    ) -> None:
        self.clients: tuple[
            Client, ...
        ] = ()  # replaced whole, so the recorder's thread can read it
        self.on_admit: Callable[[Client], None] = lambda _: None
        self.not_before: Callable[[], int] = lambda: 0
        self._access, self._tasks, self._wake = access, tasks, wake
        self._inherited = inherited
        self._stated: tuple[Client, ...] | None = None
        self._rings: dict[str, RingClient] = {}
        self._pidfds: dict[RingClient, int] = {}
        self._watchers: dict[Client, anyio.CancelScope] = {}
        self._per_user: Counter[int] = Counter()
        self._numbers = itertools.count(1)
        self._proc_readers = anyio.CapacityLimiter(16)

    def of_pid(self, pid: int) -> Client | None:
        return next((c for c in self.clients if c.peer.pid == pid and c.ended_at is None), None)

    def state_if_changed(self) -> State | None:
        """For a successor. It includes a predecessor's rings that have yet to come back."""
        if self.clients is self._stated:
            return None
        self._stated = self.clients
        rings = dict(self._inherited.rings)
        for key, client in self._rings.items():
            descriptor = client.ring[Word.DESCRIPTOR] % 2**31
            rings[key] = KnownRing(
                client.peer, client.owner, client.process, descriptor, client.ring.inode
            )
        return State(self._inherited.boot, rings, dict(self._inherited.cursors))

    def take_back(self) -> list[KnownRing]:
        """Adopt a predecessor's rings. Returns those that went with their programs."""
        gone = []
        for key, known in list(self._inherited.rings.items()):
            if (descriptor := known.reopen()) is not None:
                with contextlib.suppress(Error):
                    self.attach(known.peer, descriptor)
            elif not known.is_alive():
                del self._inherited.rings[key]
                if not ((cursor := self._inherited.cursors.pop(key, None)) and cursor.ended):
                    gone.append(known)
        return gone

    def attach(self, peer: Peer, descriptor: int) -> RingClient | None:
        """Takes the descriptor. None if the ring has already been read to its end."""
        try:
            ring = Ring(descriptor)
        except (CorruptRing, OSError) as error:
            raise Error(f"cannot use the shared memory: {error}") from None
        finally:
            os.close(descriptor)
        if client := self._rings.get(ring.key):
            if client.peer.pid != peer.pid:
                raise Error("that shared memory is another process's")
            return client

        self._check_room(peer)
        known = self._inherited.rings.pop(ring.key, None)
        cursor = self._inherited.cursors.pop(ring.key, None)
        if cursor and cursor.position >= ring[Word.TAIL]:
            ring.free(cursor)
        if ring[Word.SWITCHES] & layout.RETIRED:
            return None
        owner = known.owner if known else self._access.owner(peer, ring[Word.PID_NAMESPACE])
        client = RingClient(peer, owner, self._shown_pid(peer), ring, self.not_before())
        for earlier in self._rings.values():
            if peer.pid and earlier.peer.pid == peer.pid:
                earlier.end()  # it has called exec
        self._rings[ring.key] = client
        self._admit(client)
        self._watch(client)
        return client

    async def add_frames(self, peer: Peer) -> FrameClient:
        description: tuple[list[str], dict[str, str]] = [], {}
        with anyio.move_on_after(_PROC_TIMEOUT):
            description = await self._read_proc(_describe, peer.pid)
        self._check_room(peer)
        alias = next(self._numbers) if self.of_pid(peer.pid) else 0
        client = FrameClient(
            peer, self._access.owner(peer), self._shown_pid(peer), alias, self._wake
        )
        client.describe(*description)
        if twin := next((c for c in self.clients if c.peer == peer and peer.pid), None):
            client.gauges.process = twin.process
        client.cut = self.not_before()
        self._admit(client)
        return client

    async def _read_proc(self, read: Callable[..., T], *args: object) -> T:
        return await anyio.to_thread.run_sync(
            read, *args, abandon_on_cancel=True, limiter=self._proc_readers
        )

    def _shown_pid(self, peer: Peer) -> int:
        return peer.pid or _FIRST_UNSEEN_PID + next(self._numbers) % 500_000

    def _check_room(self, peer: Peer) -> None:
        if self._per_user[peer.uid] >= MAX_CLIENTS_PER_USER:
            raise Error(f"user {peer.uid} has {MAX_CLIENTS_PER_USER} clients, which is the limit")

    def _admit(self, client: Client) -> None:
        self._per_user[client.peer.uid] += 1
        self.clients += (client,)
        self.on_admit(client)
        self._wake()

    def _watch(self, client: RingClient) -> None:
        """A closed socket proves nothing: a program may close it, or a child keep it open."""
        if not client.peer.pid:
            return
        if (pidfd := peers.open_pidfd(client.peer.pid)) is not None:
            self._pidfds[client] = pidfd
        if not _is_running(client.peer):
            client.end()
        self._watchers[client] = anyio.CancelScope()
        self._tasks.start_soon(self._wait_for_end, client, self._watchers[client])

    async def _wait_for_end(self, client: RingClient, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                if client in self._pidfds:
                    await anyio.wait_readable(self._pidfds[client])
                while client not in self._pidfds and _is_running(client.peer):
                    await anyio.sleep(_POLL_PERIOD)
                client.end()
                self._wake()
        finally:
            if client in self._pidfds:
                os.close(self._pidfds.pop(client))

    async def disconnected(self, client: Client) -> None:
        if isinstance(client, RingClient) and client.peer.pid and client.ended_at is None:
            with anyio.move_on_after(_PROC_TIMEOUT):
                if not await self._read_proc(_still_maps, client.peer.pid, client.ring.inode):
                    client.end()
        else:
            client.end()
        self._wake()

    def notice_deaths(self) -> None:
        """Now, not when the loop gets round to it."""
        for client in self._rings.values():
            if client in self._pidfds:
                if peers.has_exited(self._pidfds[client]):
                    client.end()
            elif client.peer.pid and not _is_running(client.peer):
                client.end()

    def sweep(self) -> list[Client]:
        """Let go of the clients that the recorder has finished with."""
        done = [client for client in self.clients if client.is_done]
        if done:
            self.clients = tuple(client for client in self.clients if not client.is_done)
        for client in done:
            self._per_user[client.peer.uid] -= 1
            if isinstance(client, RingClient):
                del self._rings[client.ring.key]
            if scope := self._watchers.pop(client, None):
                scope.cancel()
        return done


def _is_running(peer: Peer) -> bool:
    try:
        is_same = peer.started is None or peers.start_time(peer.pid) == peer.started
        process = psutil.Process(peer.pid)
        # A main thread that has exited is a zombie while the others go on.
        return is_same and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError):
        return True


def _describe(pid: int) -> tuple[list[str], dict[str, str]]:
    def strings(name: str) -> list[str]:
        try:
            block = Path(f"/proc/{pid}/{name}").read_bytes()
        except OSError:
            return []
        return block.rstrip(b"\0\n").decode(errors="replace").split("\0") if block else []

    variables = (variable.partition("=") for variable in strings("environ"))
    return strings("cmdline") or strings("comm"), {name: value for name, _, value in variables}


def _still_maps(pid: int, inode: int) -> bool:
    """False after exec. With no maps at all it is dying, or only its main thread has ended."""
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return True
    return not maps or b" %d " % inode in maps
