"""A launcher waits for its child, which waits for good in `await_coordinator` before any range."""

import socket
import subprocess
import sys


def await_coordinator():
    ours, _theirs = socket.socketpair()
    print("waiting for the coordinator", flush=True)
    return ours.recv(1)


if sys.argv[1:] == ["child"]:
    await_coordinator()
else:
    subprocess.run([sys.executable, __file__, "child"], check=True)
