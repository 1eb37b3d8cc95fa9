"""Ends in the way that the first argument names, outside any range."""

import os
import signal
import subprocess
import sys

import profd
from steering import wait


def finishes():
    pass


def exits():
    sys.exit(3)


def raises():
    raise ValueError


def crashes():
    os.abort()


def is_terminated():
    signal.raise_signal(signal.SIGTERM)


def is_killed():
    profd.status()  # the daemon cannot learn the signal of a process that it has not yet seen
    signal.raise_signal(signal.SIGKILL)


def is_interrupted():
    raise KeyboardInterrupt


def keeps_running():
    wait()


def survives_a_failed_helper():
    subprocess.run([sys.executable, __file__, "raises"], stderr=subprocess.DEVNULL)


def fails_after_its_worker_is_killed():
    subprocess.run([sys.executable, __file__, "is_killed"], check=True)


def fails_and_terminates_its_worker():
    subprocess.run([sys.executable, __file__, "is_terminated"])
    raise ValueError


def uses_all_memory():
    wait()
    blocks = []
    with profd.range("load"):
        while True:
            blocks.append(b"x" * 10**7)


profd.mark("started")
globals()[sys.argv[1]]()
