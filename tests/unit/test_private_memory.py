"""A reading of private memory that never ends holds up no other."""

import threading

from profd.sources.process import private_memory
from tests.support.host import until


def test_a_stuck_reader_is_replaced(monkeypatch):
    monkeypatch.setattr(private_memory, "_STUCK_TIMEOUT", 0)
    reader = private_memory.PrivateMemoryReader()
    unstuck, done = threading.Event(), threading.Event()
    reader.submit(unstuck.wait)
    reader.submit(done.set)
    until(lambda: reader.start_round() or done.is_set())
    unstuck.set()
