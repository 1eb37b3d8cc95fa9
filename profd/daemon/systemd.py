"""Socket activation, notifications, the descriptor store and the journal.

Outside a service, it does nothing.
"""

import contextlib
import logging
import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable

import anyio

from profd.daemon.descriptor_store import CONNECTION, FILE, RING
from profd.text import printable

_FIRST_PASSED_DESCRIPTOR = 3  # SD_LISTEN_FDS_START
_STATUS_PERIOD = 5.0  # seconds between updates of the status line
_RETRY_PERIOD = 0.05  # seconds, while systemd has no room for our notifications
# The syslog priority of each level.
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class LogFormat(logging.Formatter):
    """Formats each message as one line, with its priority if stderr goes to the journal."""

    def __init__(self) -> None:
        super().__init__()
        stream = os.fstat(sys.stderr.fileno())
        self._to_journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"

    def formatMessage(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 2)}>" if self._to_journal else "profd: "
        return prefix + printable(record.message)


class Systemd:
    """The service manager, and a DescriptorStore. Owned by the event loop.

    Building it removes systemd's variables from the environment, so that no child acts on them.
    """

    def __init__(self) -> None:
        names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
        count = int(os.environ.pop("LISTEN_FDS", 0))
        if os.environ.pop("LISTEN_PID", "") != str(os.getpid()):
            count = 0
        self.listener: socket.socket | None = None
        self._stored: list[tuple[str, int]] = []
        for index in range(count):
            descriptor = _FIRST_PASSED_DESCRIPTOR + index
            os.set_inheritable(descriptor, False)
            if index < len(names) and names[index].startswith((RING, CONNECTION, FILE)):
                self._stored.append((names[index], descriptor))
            else:
                self.listener = socket.socket(fileno=descriptor)

        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._socket: socket.socket | None = None
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        if self._address:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    @property
    def is_activated(self) -> bool:
        """Whether systemd passed the socket, and so will restart the daemon after a failure."""
        return self.listener is not None

    def notify(self, *assignments: str, descriptor: int | None = None) -> None:
        """Like sd_notify(), but never waits: what does not fit now is sent by a later call."""
        if not self._socket:
            return
        with contextlib.suppress(OSError):
            descriptors = [] if descriptor is None else [os.dup(descriptor)]
            self._unsent.append(("\n".join(assignments).encode(), descriptors))
        address = "\0" + self._address[1:] if self._address.startswith("@") else self._address
        while self._unsent:
            message, descriptors = self._unsent[0]
            rights = [
                (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", d)) for d in descriptors
            ]
            try:
                self._socket.sendmsg([message], rights, 0, address)
            except BlockingIOError:
                return
            except OSError:
                pass
            self._unsent.popleft()
            for each in descriptors:
                os.close(each)

    def stored(self, prefix: str) -> list[tuple[str, int]]:
        """Returns the names and descriptors that the previous daemon left."""
        return [each for each in self._stored if each[0].startswith(prefix)]

    def store(self, name: str, descriptor: int) -> None:
        """Stores a copy of the descriptor.

        Before version 246, systemd ignores FDPOLL, and drops a connection that hangs up.
        """
        self.notify("FDSTORE=1", "FDPOLL=0", f"FDNAME={name}", descriptor=descriptor)

    def unstore(self, name: str) -> None:
        self.notify("FDSTOREREMOVE=1", f"FDNAME={name}")

    async def send_heartbeats(self, status_line: Callable[[], str]) -> None:
        """Feeds the watchdog from the event loop, so that systemd notices if the loop stalls."""
        period = min(self._watchdog_seconds / 3 or _STATUS_PERIOD, _STATUS_PERIOD)
        while self._socket:
            self.notify("WATCHDOG=1", f"STATUS={printable(status_line())}")
            await anyio.sleep(_RETRY_PERIOD if self._unsent else period)
