"""The daemon's clients: adds them, and removes them once the recorder has read all their events.

The server brings it new clients. At start-up it also takes back the previous daemon's rings.
"""

import contextlib
import itertools
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Protocol, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup

from profd.daemon import descriptor_store, processes
from profd.daemon.descriptor_store import DescriptorStore
from profd.daemon.ingest.ancestry import Ancestry
from profd.daemon.ingest.client import Client
from profd.daemon.ingest.exit_watcher import ExitWatcher
from profd.daemon.ingest.messages.memory_budget import MemoryBudget
from profd.daemon.ingest.messages.message_client import MessageClient
from profd.daemon.ingest.shared_memory import layout
from profd.daemon.ingest.shared_memory.known_rings import KnownRing, RingState
from profd.daemon.ingest.shared_memory.layout import Word
from profd.daemon.ingest.shared_memory.ring import CorruptRing, Ring
from profd.daemon.ingest.shared_memory.ring_client import RingClient
from profd.daemon.peers import Owner, Peer
from profd.errors import Error
from profd.events import Vanished

T = TypeVar("T")

_STORM_RINGS = 30  # at this many new rings a second, the server accepts connections in groups
_PROC_TIMEOUT = 1.0  # seconds; reading a process's memory waits while it is stuck in a driver
_MAX_PROC_READERS = 16  # worker threads
_MAX_REMEMBERED_PROCESSES = 4096  # of those whose message clients have ended
# A process that the daemon cannot see gets a pid above Linux's limit and below events.HOST_PID.
_FIRST_MADE_UP_PID = 4_500_000
_MADE_UP_PID_COUNT = 500_000


class OwnerPolicy(Protocol):
    """Decides whose files a peer's events go to. The server's Access does this."""

    system: bool  # whether the daemon serves every user

    def owner(self, peer: Peer, claimed_namespace: int | None = None) -> Owner: ...


class ClientQuota(Protocol):
    """Limits each user's clients. The server's Quota does this."""

    def add_client(self, uid: int) -> None:
        """Raises Error if the user may have no more."""

    def remove_client(self, uid: int) -> None: ...


class RecordingState(Protocol):
    """What a new client must be told. The Recorder keeps this."""

    recording: bool
    started_at: int  # events that ended before this time are dropped


class ClientRegistry:
    """Owned by the event loop. Any thread may read `clients`, which is replaced, never changed."""

    def __init__(
        self,
        owners: OwnerPolicy,
        quota: ClientQuota,
        recording_state: RecordingState,
        store: DescriptorStore,
        inherited: RingState,
        tasks: TaskGroup,
        wake_recorder: Callable[[], None],
    ) -> None:
        self.clients: tuple[Client, ...] = ()  # oldest first
        self.ring_arrivals: deque[float] = deque(maxlen=_STORM_RINGS)  # the latest, by time
        self._owners = owners
        self._quota = quota
        self._recording_state = recording_state
        self._store = store
        self._inherited = inherited  # the previous daemon's rings that have yet to come back
        self._wake_recorder = wake_recorder
        self._exits = ExitWatcher(tasks, wake_recorder)
        self._ancestry = Ancestry()
        self._rings: dict[str, RingClient] = {}  # by key
        self._clients_in_last_state: tuple[Client, ...] | None = None
        self._names_to_unstore: list[str] = []
        self._memory_budgets: defaultdict[int, MemoryBudget] = defaultdict(MemoryBudget)  # by uid
        self._threads_taken_until: dict[tuple[int, int | None], int] = {}  # by pid and start time
        self._made_up_pids = itertools.count(1)
        self._proc_readers = anyio.CapacityLimiter(_MAX_PROC_READERS)

    def of_pid(self, pid: int) -> Client | None:
        """Returns the oldest live client of a process."""
        return next((c for c in self.clients if c.peer.pid == pid and c.ended_at is None), None)

    def state_if_changed(self) -> RingState | None:
        """Returns the rings that the next daemon should look for, if the clients have changed."""
        if self.clients is self._clients_in_last_state:
            return None
        self._clients_in_last_state = self.clients
        rings = dict(self._inherited.rings)
        for key, client in self._rings.items():
            descriptor = client.ring[Word.DESCRIPTOR] % 2**31  # the program could write anything
            process = msgspec.structs.replace(client.process, parent=client.parent)
            rings[key] = KnownRing(
                client.peer, client.owner, process, descriptor, client.ring.inode
            )
        return RingState(self._inherited.boot, rings, dict(self._inherited.cursors))

    def note_state_saved(self) -> None:
        """Drops removed clients' rings from the descriptor store, now that no state lists them.

        Call it before the next `remove_finished`, whose rings the saved state does still list.
        """
        while self._names_to_unstore:
            self._store.unstore(self._names_to_unstore.pop())

    def adopt_inherited_rings(self) -> list[tuple[KnownRing, Vanished]]:
        """Takes back the previous daemon's rings. Returns those that went with their programs."""
        has_rebooted = self._inherited.boot != processes.boot_id()
        self._inherited.boot = processes.boot_id()
        for name, stored in self._store.stored(descriptor_store.RING):
            client = None
            with contextlib.suppress(Error):
                client = self.attach(stored, *descriptor_store.parse_ring_name(name))
            if not client:
                self._store.unstore(name)
        gone = []
        for key, known in list(self._inherited.rings.items()):
            if not has_rebooted and (descriptor := known.reopen()) is not None:
                with contextlib.suppress(Error):
                    self.attach(descriptor, known.peer)
            elif has_rebooted or not known.is_alive():
                del self._inherited.rings[key]
                cursor = self._inherited.cursors.pop(key, None)
                was_read_to_its_end = cursor and cursor.ended
                if not was_read_to_its_end:
                    gone.append((known, Vanished.REBOOT if has_rebooted else Vanished.DAEMON_AWAY))
        return gone

    def attach(self, descriptor: int, peer: Peer, owner: Owner | None = None) -> RingClient | None:
        """Returns the client for some shared memory, adding one if it is new. Raises Error.

        It closes the descriptor. It returns None if the ring has already been read to its end.
        """
        try:
            ring = Ring(descriptor)
            client = self._rings.get(ring.key)
            if not peer.pid and not self._owners.system:
                claim = ring[Word.PID], ring[Word.DESCRIPTOR], os.fstat(descriptor)
                peer = client.peer if client else processes.verify_claimed_pid(peer, *claim)
            if client:
                if (client.peer.pid, client.peer.uid) != (peer.pid, peer.uid):
                    raise Error("that shared memory is another process's")
            elif client := self._add_ring_client(ring, peer, owner):
                self._store.store(_stored_name(client), descriptor)
        except (CorruptRing, OSError) as error:
            raise Error(f"cannot use the shared memory: {error}") from None
        finally:
            os.close(descriptor)
        return client

    def _add_ring_client(self, ring: Ring, peer: Peer, owner: Owner | None) -> RingClient | None:
        # The previous daemon may have written records to a file, and died before it freed them.
        cursor = self._inherited.cursors.get(ring.key)
        if cursor and cursor.position >= ring[Word.TAIL]:
            ring.free(cursor)
        is_retired = ring[Word.FLAGS] & layout.RETIRED
        if not is_retired:
            self._quota.add_client(peer.uid)
        self._inherited.cursors.pop(ring.key, None)
        if known := self._inherited.rings.pop(ring.key, None):
            owner = known.owner
        if is_retired:
            return None
        owner = owner or self._owners.owner(peer, ring[Word.PID_NAMESPACE])
        not_before = self._recording_state.started_at
        client = RingClient(peer, owner, self._shown_pid(peer), ring, not_before)
        for other in self._rings.values():
            if peer.pid and other.peer.pid == peer.pid:
                old, new = sorted((other, client), key=lambda each: each.ring[Word.CREATED])
                old.end(new.ring[Word.CREATED])  # it called exec
        if known and known.process.parent:  # which may have ended while no daemon ran
            client.set_parent(known.process.parent)
        shares_our_pids = ring[Word.PID] == peer.pid
        self._ancestry.add(client, ring[Word.PARENT_PID] if shares_our_pids else 0)
        self._rings[ring.key] = client
        self.ring_arrivals.append(time.monotonic())
        self._add(client)
        self._exits.watch(client)
        return client

    async def add_message_client(self, peer: Peer) -> MessageClient:
        """Adds a client for a connection that has begun to send events. Raises Error."""
        description: tuple[list[str], dict[str, str]] = [], {}
        with anyio.move_on_after(_PROC_TIMEOUT):
            description = await self._read_proc(processes.command_and_environment, peer.pid)
        self._quota.add_client(peer.uid)
        taken_until = self._threads_taken_until.get((peer.pid, peer.started), 0)
        for other in self.clients:
            if other.peer.pid == peer.pid:
                taken_until = max(taken_until, other.threads_taken_until())
        client = MessageClient(
            peer,
            self._owners.owner(peer),
            self._shown_pid(peer),
            taken_until,
            self._memory_budgets[peer.uid],
            self._wake_recorder,
        )
        client.program.is_primary = not self.of_pid(peer.pid)
        client.set_description(*description)
        if same_process := next((c for c in self.clients if c.peer == peer and peer.pid), None):
            client.gauges.process = same_process.process
        self._ancestry.add(client)
        client.rotation_boundary = self._recording_state.started_at
        self._add(client)
        return client

    async def _read_proc(self, read: Callable[..., T], *args: object) -> T:
        return await anyio.to_thread.run_sync(
            read, *args, abandon_on_cancel=True, limiter=self._proc_readers
        )

    def _shown_pid(self, peer: Peer) -> int:
        return peer.pid or _FIRST_MADE_UP_PID + next(self._made_up_pids) % _MADE_UP_PID_COUNT

    def _add(self, client: Client) -> None:
        self.clients += (client,)
        client.set_recording(self._recording_state.recording)
        self._wake_recorder()

    async def ends_with_connection(self, client: RingClient) -> bool:
        """Whether to end a client whose connection has closed.

        That is so if its process has called exec, or if the daemon has no pid to watch.
        """
        if client.ended_at is not None:
            return False
        if not client.peer.pid:
            return True
        with anyio.move_on_after(_PROC_TIMEOUT):
            pid, inode = client.peer.pid, client.ring.inode
            return not await self._read_proc(processes.still_maps, pid, inode)
        return False

    def check_for_exits(self) -> None:
        """Ends every ring client whose process has exited by now."""
        for client in self._rings.values():
            self._exits.check(client)

    def remove_finished(self) -> list[Client]:
        """Removes and returns the clients that the recorder has read to their end."""
        done = [client for client in self.clients if client.is_done]
        if done:
            self.clients = tuple(client for client in self.clients if not client.is_done)
        for client in done:
            self._quota.remove_client(client.peer.uid)
            self._ancestry.remove(client)
            if isinstance(client, RingClient):
                del self._rings[client.ring.key]
                self._exits.unwatch(client)
                # It stays in the descriptor store until a state without it has been saved: the next
                # daemon counts a loss for each listed ring that it cannot find.
                self._names_to_unstore.append(_stored_name(client))
            elif isinstance(client, MessageClient):
                client.release_memory()
                self._remember_threads(client)
        return done

    def _remember_threads(self, client: Client) -> None:
        """Keeps a later client of the same process from overlapping this one's ranges."""
        known = self._threads_taken_until
        key = client.peer.pid, client.peer.started
        known[key] = max(known.pop(key, 0), client.threads_taken_until())
        if len(known) > _MAX_REMEMBERED_PROCESSES:
            del known[next(iter(known))]  # the least recently ended


def _stored_name(client: RingClient) -> str:
    return descriptor_store.ring_name(client.ring.key, client.peer, client.owner)
