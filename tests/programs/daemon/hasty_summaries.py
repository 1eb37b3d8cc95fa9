"""Runs the daemon, whose command follows, with summaries that are written and compacted at once.

It locks this file while it accepts connections, so that a test can kill it at any other moment.
"""

import fcntl
import os
import sys

import profd.daemon  # noqa: F401 (it must come before NumPy)
from profd.daemon.main import main
from profd.daemon.recording import summarizer, summary_writer
from profd.daemon.server.server import Server
from profd.summaries import schedule


def patch(module, **values):
    for name, value in values.items():
        assert hasattr(module, name)
        setattr(module, name, value)


def accept_with_lock(self, limit, accept=Server._accept_waiting):
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return accept(self, limit)


patch(Server, _accept_waiting=accept_with_lock)
patch(schedule, MAX_COMPACTED=int(os.environ.get("MAX_COMPACTED", 4)))
patch(summarizer, _START_DELAY=0, _SCHEDULE_PERIOD=0.05)
patch(summary_writer, STALL_SECONDS=1.5, KILL_SECONDS=4)
if limit := os.environ.get("MAX_COLLECTED_BYTES"):
    patch(summarizer, MAX_COLLECTED_BYTES=int(limit))
if os.environ.get("FIRST_STORE_FAILS"):
    store = summarizer.Summarizer._store

    def fail_once(*_):
        summarizer.Summarizer._store = store
        raise OSError("stale file handle")

    summarizer.Summarizer._store = fail_once
del sys.argv[0]
main()
