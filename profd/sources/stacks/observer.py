"""One look at a process from outside: for the poll sampler, and for `profctl stacks`."""

import time
from functools import partial
from pathlib import Path

from profd.sources.stacks.memory import Memory
from profd.sources.stacks.native import NativeNames
from profd.sources.stacks.program import Program
from profd.sources.stacks.threads import Threads
from profd.sources.stacks.walker import Sighting, Walker

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
CLOSED = "it has changed user, or is not dumpable, and so its memory is not its user's to read"


def explain(error: OSError) -> str:
    if not isinstance(error, PermissionError):
        return f"its memory cannot be read: {error.strerror}"
    scope = " or kernel.yama.ptrace_scope=0" if _YAMA.exists() else ""
    return f"reading its memory needs CAP_SYS_PTRACE, which the system service has{scope}"


def _is_still_the_client(program: Program, memory: Memory | None) -> bool:
    try:
        if memory:
            memory.read([])
    except PermissionError:
        pass  # then none of it has been read
    except OSError:
        return False
    return program.is_as_it_connected()


class Observer:
    """Whatever it finds may be shown only if `is_still_the_client()` afterwards."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._memory = program.proof and Memory(program.pid, program.proof)
        self._walker: Walker | None = None
        self.is_still_the_client = partial(_is_still_the_client, program, self._memory)
        self.threads = Threads(program.pid, program.namespace)
        self.native = NativeNames(program.pid, self.is_still_the_client)

    def why_no_python(self) -> str | None:
        python = self._program.interpreter()
        if not python:
            return "it has no CPython 3.10 or later that profd is loaded in"
        return None if python.first_thread else f"profd cannot walk this build of {python.name}"

    def python_threads(self) -> dict[int, int] | None:
        """Their states, for `frames`. None if there is no interpreter to walk. Raises OSError."""
        python = self._program.interpreter()
        if not (python and python.first_thread and self._memory):
            return None
        if not self._walker or self._walker.python != python:
            self._walker = Walker(self._memory, python)
        return self._walker.threads()

    def frames(self, tid: int, state: int | None, is_running: bool = True) -> Sighting:
        """Python's, with the running task; else the native function that it waits in, if any."""
        if self._walker and state and (seen := self._walker.walk(state, is_running)).frames:
            return seen
        address = self.threads.waits_at(tid)
        return Sighting([self.native.frame(address)] if address else [], 0, time.monotonic_ns())

    def shown_id(self, tid: int) -> int:
        """In a container the main thread has the container's number for the process."""
        return self._program.pid if tid == self.threads.main else tid

    def thread_name(self, tid: int) -> str:
        is_main = tid == self.threads.main and self._program.interpreter()
        given = self._program.thread_name(tid) or (is_main and "MainThread")
        return given or self.threads.describe(tid).name or "thread"
