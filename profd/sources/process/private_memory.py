"""Measures the memory that a process shares with no other, off the recorder's thread.

The kernel walks the process's page tables for this, holding its memory lock for reading. That takes
time in proportion to its size, and waits for ever if a driver holds the lock. So readings are
spaced by their cost, and a thread that sticks in one is replaced.
"""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from profd import evidence
from profd.events import Label
from profd.sources import procfs
from profd.sources.data_source import TracedProgram
from profd.sources.gauges import Gauges

PRIVATE_MEMORY = Label(evidence.PRIVATE_MEMORY, "memory", unit="bytes")

_PROCESS_SHARE = 0.01  # of the time, that readings may hold one process's lock
_BUDGET = 0.03  # of one core, for all processes together
_IDLE_PERIOD = 60.0  # seconds; an idle process's share changes too, when a relative writes or ends
_STUCK_TIMEOUT = 2.0  # seconds in one reading, after which a new thread takes the others


class PrivateMemoryReader:
    """Runs readings one at a time. Its public methods are for the recorder thread."""

    def __init__(self) -> None:
        self._readings: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._busy_since: float | None = None
        self._candidates = 0
        self.share = _PROCESS_SHARE  # of a core, that the readings of each process may use

    def start_round(self) -> None:
        self.share = min(_PROCESS_SHARE, _BUDGET / max(self._candidates, 1))
        self._candidates = 0
        busy_since = self._busy_since
        is_stuck = busy_since is not None and time.monotonic() - busy_since > _STUCK_TIMEOUT
        if not self._readings.empty() and is_stuck:
            self._start_thread()

    def count_candidate(self) -> None:
        """Notes that one more process wants a reading in this round, and so shares the budget."""
        self._candidates += 1

    def submit(self, reading: Callable[[], None]) -> None:
        self._readings.put(reading)
        if not self._thread:
            self._start_thread()

    def _start_thread(self) -> None:
        self._busy_since = None
        self._thread = threading.Thread(target=self._run, name="private memory", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # the host is out of threads; the next reading tries again
            self._thread = None

    def _run(self) -> None:
        while threading.current_thread() is self._thread:
            reading = self._readings.get()
            self._busy_since = time.monotonic()
            reading()
            del reading  # it would keep its program alive
            if threading.current_thread() is self._thread:
                self._busy_since = None


class PrivateMemory:
    """One process's counter. It has at most one reading under way."""

    def __init__(self, gauges: Gauges, reader: PrivateMemoryReader) -> None:
        self._gauges = gauges
        self._reader = reader
        self._is_stale = True
        # The reader's thread sets these three.
        self._is_being_read = False
        self._read_at = 0.0
        self._cost = 0.0  # seconds of CPU time

    def measure(self, program: TracedProgram, has_run: bool) -> None:
        """Starts a reading, if one is due. The counter is set when it ends."""
        age = time.monotonic() - self._read_at
        self._is_stale |= has_run or age > _IDLE_PERIOD
        if self._is_stale:
            self._reader.count_candidate()
            if not self._is_being_read and age >= self._cost / self._reader.share:
                self._is_stale, self._is_being_read = False, True
                self._reader.submit(lambda: self._read(program))

    def forget(self) -> None:
        self._is_stale = True
        self._gauges.forget(PRIVATE_MEMORY)

    def _read(self, program: TracedProgram) -> None:
        cpu_before = time.thread_time()
        text = procfs.read(f"/proc/{program.pid}/smaps_rollup")
        self._cost = time.thread_time() - cpu_before
        clean = procfs.number_after(text, b"Private_Clean:")
        dirty = procfs.number_after(text, b"Private_Dirty:")
        if clean is not None and dirty is not None and program.is_still_readable():
            self._gauges.set(PRIVATE_MEMORY, 1024 * (clean + dirty), time.monotonic_ns())
        self._read_at = time.monotonic()
        self._is_being_read = False
