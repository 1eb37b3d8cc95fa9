"""Runs the daemon, whose command follows. The first one to accept a connection of another user than
root is killed before it has handed that connection to systemd.
"""

import os
import signal
import socket
import sys
from pathlib import Path

import profd.daemon  # noqa: F401 (it must come before NumPy)
from profd.daemon.descriptor_store import CONNECTION
from profd.daemon.main import main
from profd.daemon.server.access import identify
from profd.daemon.systemd import Systemd

WAS_KILLED = Path("/var/lib/profd/was-killed")
store = Systemd.store


def peer_uid(descriptor):
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        return identify(connection).uid


def die_or_store(self, name, descriptor):
    if name.startswith(CONNECTION) and peer_uid(descriptor) and not WAS_KILLED.exists():
        WAS_KILLED.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    store(self, name, descriptor)


Systemd.store = die_or_store
del sys.argv[0]
main()
