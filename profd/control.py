"""Finds the daemon's socket and sends it requests, for both profctl and profd/api.py."""

import os
import select
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO

import msgspec

from profd import config, protocol
from profd.errors import Error, NoDaemonError, UnresponsiveDaemonError, UsageError

QUICK_TIMEOUT = 10.0  # seconds, for connecting and for requests that write no file
WRITING_TIMEOUT = 120.0  # seconds, for requests that may wait for the daemon's disk
PING_TIMEOUT = 2.5  # seconds, for `status` when a job is waiting on the answer
_PING_PERIOD = 0.5  # seconds between `status` requests, while a longer one is pending
_MAX_READ_BYTES = 1 << 20  # in one call, so that a false length cannot allocate gigabytes


def is_own_folder(path: Path) -> bool:
    """Whether this is a folder that this user owns, and not a link to one."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(QUICK_TIMEOUT)
        connection.connect(str(path))
    except OSError:
        connection.close()
        raise
    return connection


def _describe_connect_error(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such socket"
    if isinstance(error, ConnectionRefusedError):
        return "nothing is listening"
    return (error.strerror or str(error)).lower()


def _find_and_connect(given: Path | None) -> tuple[Path, socket.socket]:
    """Connects to the given socket or PROFD_SOCKET; with neither, the user's or the system's."""
    named = given or os.environ.get("PROFD_SOCKET")
    tried = []
    for path in [Path(named)] if named else [config.user_socket(), config.SYSTEM_SOCKET]:
        # The user's socket may be under /tmp, where another user could have made its folder.
        is_user_socket = not named and path != config.SYSTEM_SOCKET
        if is_user_socket and os.path.lexists(path.parent) and not is_own_folder(path.parent):
            tried.append(f"{path} (its folder is not yours)")
            continue
        try:
            return path, _connect(path)
        except OSError as error:
            tried.append(f"{path} ({_describe_connect_error(error)})")
    raise NoDaemonError(
        f"no daemon at {' or '.join(tried)}. Start one with `profd` or `systemctl start profd`, "
        "or record one command with `profctl run -- CMD`"
    )


class Daemon:
    """A connection to the daemon. Creating one raises NoDaemonError, and its methods Error."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._socket = _find_and_connect(path)

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._socket.close()

    def send(self, message: protocol.Message) -> None:
        """Sends a message, without waiting for a reply."""
        try:
            data = protocol.frame(message)
        except (TypeError, OverflowError, UnicodeError) as error:
            raise UsageError(f"cannot send that to the daemon: {error}") from None
        with self._translate_errors():
            try:
                self._socket.sendall(data, socket.MSG_NOSIGNAL)
            except BrokenPipeError:
                self._receive()  # the daemon may have said why it hung up
                raise

    def ask(self, request: protocol.Request, timeout: float = WRITING_TIMEOUT) -> dict[str, Any]:
        """Sends a request, and returns the fields of its reply."""
        self.send(request)
        self._socket.settimeout(timeout)
        with self._translate_errors():
            return self._receive()

    def open_trace(self, path: str) -> BinaryIO:
        """Has the daemon open a trace, which the caller may not be able to, as in a container."""
        descriptors: list[int] = []
        self.send(protocol.OpenTrace(path=path))
        with self._translate_errors():
            self._receive(descriptors)
        if not descriptors:
            raise Error(f"cannot receive {path}: too many open files; raise `ulimit -n`")
        return os.fdopen(descriptors[0], "rb")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise UnresponsiveDaemonError(
                f"the daemon at {self.path} did not answer within {self._socket.gettimeout():g} s; "
                "it may be stopped, or waiting for its disk"
            ) from None
        except OSError as error:
            raise Error(f"lost the daemon at {self.path} ({error}); see its log") from None

    def _receive(self, descriptors: list[int] | None = None) -> dict[str, Any]:
        """Reads a reply. Any descriptor that comes with it is added to `descriptors`."""
        (size,) = protocol.LENGTH.unpack(self._read(protocol.LENGTH.size, descriptors))
        try:
            reply = msgspec.msgpack.decode(self._read(size, descriptors), type=dict[str, Any])
        except msgspec.DecodeError:
            raise Error(f"whatever listens at {self.path} is not profd") from None
        if reply.pop("type", None) != "ok":
            error_type = UsageError if reply.get("usage") else Error
            raise error_type(reply.get("message"))
        return reply

    def _read(self, size: int, descriptors: list[int] | None) -> bytes:
        data = bytearray()
        while len(data) < size:
            max_descriptors = 0 if descriptors is None else 1
            chunk, received, _, _ = socket.recv_fds(
                self._socket, min(size - len(data), _MAX_READ_BYTES), max_descriptors
            )
            if not chunk:
                raise ConnectionError("it closed the connection")
            if descriptors is not None:
                descriptors += received
            data += chunk
        return bytes(data)


class WatchedDaemon(Daemon):
    """Waits for a reply only while the daemon answers `status`, and its disk is not stuck.

    It is for a caller that holds up a job. Otherwise it raises UnresponsiveDaemonError.
    """

    def _receive(self, descriptors: list[int] | None = None) -> dict[str, Any]:
        reply = select.poll()
        reply.register(self._socket, select.POLLIN)
        while not reply.poll(_PING_PERIOD * 1000):
            with Daemon(self.path) as other:
                traces = other.ask(protocol.Status(), PING_TIMEOUT)["traces"]
            if traces.get("is_stalled"):
                raise UnresponsiveDaemonError(traces["problem"])
        return super()._receive(descriptors)
