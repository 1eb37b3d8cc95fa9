"""Accepts connections on the daemon's socket, and runs a task for each."""

import itertools
import logging
import socket
import time

import anyio
from anyio.abc import TaskGroup

from profd import protocol
from profd.daemon import descriptor_store
from profd.daemon.descriptor_store import DescriptorStore
from profd.daemon.ingest.client import Client
from profd.daemon.server.access import identify
from profd.daemon.server.connection import Connection, Reply, Services
from profd.daemon.server.context import Context
from profd.daemon.server.listener import BACKLOG
from profd.daemon.server.quotas import Quota, Throttle
from profd.daemon.server.requests import RequestHandler
from profd.daemon.server.stacks import StackReader
from profd.errors import Error

log = logging.getLogger(__name__)

_MAX_ACCEPTS = 64  # at a time, so that a flood of connections does not stall the event loop
_ACCEPT_RETRY_DELAY = 0.1  # seconds after accept() has failed, as for want of descriptors
_STORM_DELAY = 0.25  # seconds between groups of connections; see `_is_storm`
_DRAIN_TIMEOUT = 5.0  # seconds
_DRAIN_POLL_PERIOD = 0.001  # seconds


class Server:
    """Owned by the event loop."""

    def __init__(
        self,
        listener: socket.socket,
        context: Context,
        quota: Quota,
        store: DescriptorStore,
        is_socket_activated: bool,
        tasks: TaskGroup,
    ) -> None:
        listener.setblocking(False)
        listener.listen(BACKLOG)  # again, so that clients see our pid as the peer, not systemd's
        self._listener = listener
        self._context = context
        self._quota = quota
        self._store = store
        self._is_socket_activated = is_socket_activated
        self._tasks = tasks
        throttle = Throttle(context.runner.is_busy)
        self._services = Services(context.registry, self._answer, context.runner.wake, throttle)
        self._stack_reader = StackReader(context.awaits)
        self._connections: set[Connection] = set()
        self._connection_numbers = itertools.count(time.monotonic_ns())  # unique across restarts
        self._accept_error: str | None = None

    async def run(self) -> None:
        for name, descriptor in self._store.stored(descriptor_store.CONNECTION):
            self._admit(socket.socket(fileno=descriptor), name)
        while True:
            await anyio.wait_readable(self._listener)
            accepted = self._accept_waiting(_MAX_ACCEPTS)
            if self._accept_error:
                await anyio.sleep(_ACCEPT_RETRY_DELAY)
            elif accepted < _MAX_ACCEPTS and self._is_storm():
                await anyio.sleep(_STORM_DELAY)

    def _is_storm(self) -> bool:
        """Whether processes with shared memory are coming very fast, as when a program forks a lot.

        It is then far cheaper to take them in groups, when most have already ended and need no
        watching or sampling. Their rings wait in the socket, so no event is lost.
        """
        arrivals = self._context.registry.ring_arrivals
        return len(arrivals) == arrivals.maxlen and time.monotonic() - arrivals[0] < 1

    async def drain(self, timeout: float = _DRAIN_TIMEOUT) -> None:
        """Waits until every message sent before this call has been handled, and notices exits.

        A request calls this first, so that its reply covers all that its sender could have seen.
        """
        self._accept_waiting(BACKLOG)
        checks = [each.drained_check() for each in self._connections if each.is_open]
        with anyio.move_on_after(timeout):
            while checks := [is_drained for is_drained in checks if not is_drained()]:
                await anyio.sleep(_DRAIN_POLL_PERIOD)
        self._context.registry.check_for_exits()

    def disconnect_corrupt(self, removed: list[Client]) -> None:
        """Tells those of the removed clients whose shared memory was corrupt, and hangs up."""
        clients = set(removed)
        for connection in self._connections:
            client = connection.ring_client
            if client and client.failure and client in clients:
                connection.refuse(client.failure)

    async def _answer(self, connection: Connection, request: protocol.Request) -> Reply:
        handler = RequestHandler(self._context, connection, self.drain, self._stack_reader)
        return await handler.answer(request)

    def _accept_waiting(self, limit: int) -> int:
        """Returns how many connections it accepted."""
        for accepted in range(limit):
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                self._accept_error = None
                return accepted
            except OSError as error:
                if error.strerror != self._accept_error:
                    log.error("cannot accept a client: %s", error.strerror)
                self._accept_error = error.strerror
                return accepted
            # The connection may hold a ring's descriptor, which must survive if we crash now.
            name = f"{descriptor_store.CONNECTION}{next(self._connection_numbers)}"
            self._store.store(name, sock.fileno())
            self._admit(sock, name)
        return limit

    def _admit(self, sock: socket.socket, stored_as: str) -> None:
        sock.setblocking(False)
        peer = identify(sock)
        try:
            peer = self._context.access.admit(peer)
            self._quota.add_connection(peer.uid)
        except Error as error:
            Connection(sock, peer, self._services).refuse(str(error))
            self._store.unstore(stored_as)
            sock.close()
            return
        connection = Connection(sock, peer, self._services)
        self._connections.add(connection)
        self._tasks.start_soon(self._serve, connection, stored_as)

    async def _serve(self, connection: Connection, stored_as: str) -> None:
        try:
            if self._is_socket_activated:
                await connection.attach_waiting_ring()
            self._store.unstore(stored_as)
            await connection.serve()
            client = connection.ring_client
            if client and await self._context.registry.ends_with_connection(client):
                noticed_at = time.monotonic_ns()
                await self.drain()  # after an exec, the new program's ring gives a better time
                client.end(noticed_at)
        except Exception:
            log.exception(
                "dropped the connection of pid %d; this is a bug in profd", connection.peer.pid
            )
        finally:
            self._quota.remove_connection(connection.peer.uid)
            self._connections.remove(connection)
