"""Finding the daemon and asking it things, for the Python API and profctl alike."""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO

import msgspec

from profd import config, protocol
from profd.errors import Error, NoDaemonError, UsageError

QUICK_TIMEOUT = 10.0
WRITING_TIMEOUT = 120.0


def is_own_folder(path: Path) -> bool:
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


def _explain(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such socket"
    if isinstance(error, ConnectionRefusedError):
        return "nothing is listening"
    return (error.strerror or str(error)).lower()


def _find(given: Path | None) -> tuple[Path, socket.socket]:
    named = given or os.environ.get("PROFD_SOCKET")
    tried = []
    for path in [Path(named)] if named else [config.user_socket(), config.SYSTEM_SOCKET]:
        is_shared_place = not named and path != config.SYSTEM_SOCKET
        if is_shared_place and os.path.lexists(path.parent) and not is_own_folder(path.parent):
            tried.append(f"{path} (its folder is not yours)")
            continue
        try:
            return path, _connect(path)
        except OSError as error:
            tried.append(f"{path} ({_explain(error)})")
    raise NoDaemonError(
        f"no daemon at {' or '.join(tried)}. Start one with `profd` or `systemctl start profd`, "
        "or record one command with `profctl run -- CMD`"
    )


class Daemon:
    """A connection to the daemon."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._socket = _find(path)

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._socket.close()

    def send(self, message: protocol.Message) -> None:
        try:
            data = protocol.frame(message)
        except (TypeError, OverflowError, UnicodeError) as error:
            raise UsageError(f"cannot send that to the daemon: {error}") from None
        with self._talking():
            try:
                self._socket.sendall(data, socket.MSG_NOSIGNAL)
            except BrokenPipeError:
                self._receive()  # the daemon may have said why it hung up
                raise

    def ask(self, request: protocol.Request, timeout: float = WRITING_TIMEOUT) -> dict[str, Any]:
        self.send(request)
        self._socket.settimeout(timeout)
        with self._talking():
            return self._receive()

    def open_trace(self, path: str) -> BinaryIO:
        """Works where the caller could not open the path itself, as in a container."""
        descriptors: list[int] = []
        self.send(protocol.OpenTrace(path=path))
        with self._talking():
            self._receive(descriptors)
        if not descriptors:
            raise Error(f"cannot receive {path}: too many open files; raise `ulimit -n`")
        return os.fdopen(descriptors[0], "rb")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Error(
                f"the daemon at {self.path} did not answer within {self._socket.gettimeout():g} s; "
                "it may be stopped, or waiting for its disk"
            ) from None
        except OSError as error:
            raise Error(f"lost the daemon at {self.path} ({error}); see its log") from None

    def _receive(self, descriptors: list[int] | None = None) -> dict[str, Any]:
        (size,) = protocol.LENGTH.unpack(self._read(protocol.LENGTH.size, descriptors))
        try:
            reply = msgspec.msgpack.decode(self._read(size, descriptors), type=dict[str, Any])
        except msgspec.DecodeError:
            raise Error(f"whatever listens at {self.path} is not profd") from None
        if reply.pop("type", None) != "ok":
            raise (UsageError if reply.get("usage") else Error)(reply.get("message"))
        return reply

    def _read(self, size: int, descriptors: list[int] | None) -> bytes:
        data = bytearray()
        while len(data) < size:
            room = 0 if descriptors is None else 1
            more, received, _, _ = socket.recv_fds(
                self._socket, min(size - len(data), 1 << 20), room
            )
            if not more:
                raise ConnectionError("it closed the connection")
            if descriptors is not None:
                descriptors += received
            data += more
        return bytes(data)
