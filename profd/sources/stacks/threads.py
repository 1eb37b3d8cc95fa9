"""Reads the names and states of a process's threads from /proc, for the polling sampler."""

import os
import time
from typing import NamedTuple

from profd.sources import procfs

# By the letter in /proc's stat file. Any other letter means "waiting".
_STATES = {b"R": "running", b"T": "stopped", b"t": "stopped", b"D": "blocked", b"Z": "ended"}
_MAX_CACHED_NAMES = 4096  # past this they are discarded, since threads come and go
_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_START_TIME_FIELD = 19  # in the stat file, counted from the state


class Thread(NamedTuple):
    name: str
    state: str  # running, waiting, blocked (not even a signal wakes it), stopped or ended


class Threads:
    """The threads of one process. Any of them may end at any moment, which raises no error.

    A `tid` is a thread's id in the process's own PID namespace. A `daemon_tid` is its id in the
    daemon's, which differs if the process is in a container.
    """

    def __init__(self, pid: int, namespace: int) -> None:
        self._pid = pid
        self._is_contained = namespace != os.stat("/proc/self/ns/pid").st_ino
        self._daemon_tids: dict[int, int] = {}  # by tid
        self._names: dict[int, str] = {}  # kept so that a thread that has ended still has one
        self.main = self._tid_of(pid)

    def daemon_tids(self) -> set[int]:
        return procfs.thread_ids(self._pid)

    def all(self) -> list[int]:
        """Lists the tids."""
        known = {daemon_tid: tid for tid, daemon_tid in self._daemon_tids.items()}
        self._daemon_tids = {
            known.get(daemon_tid) or self._tid_of(daemon_tid): daemon_tid
            for daemon_tid in self.daemon_tids()
        }
        return list(self._daemon_tids)

    def cpu_time(self) -> int | None:
        """Returns the CPU time of the whole process in ns, or None if it has gone."""
        return procfs.cpu_time(self._pid)

    def has_memory(self) -> bool:
        """Whether the process has an address space, which it loses as soon as it begins to exit."""
        return self._read(self._pid, "statm")[:2] not in (b"", b"0 ")

    def totals(self, tid: int) -> procfs.SchedStat | None:
        return procfs.schedstat(self._pid, self._daemon_tid_of(tid))

    def switches(self, tid: int) -> int | None:
        """Returns how many times a thread has begun to wait."""
        status = self._read(self._daemon_tid_of(tid), "status")
        return procfs.number_after(status, b"voluntary_ctxt_switches:")

    def age(self, tid: int) -> int | None:
        """Returns the ns since a thread began, to within 5 ms."""
        fields = self._read(self._daemon_tid_of(tid), "stat").rpartition(b") ")[2].split()
        if len(fields) <= _START_TIME_FIELD:
            return None
        began = int(fields[_START_TIME_FIELD]) * _TICK_NS + _TICK_NS // 2
        return max(time.clock_gettime_ns(time.CLOCK_BOOTTIME) - began, 0)

    def describe(self, tid: int) -> Thread:
        # The file reads "TID (NAME) STATE ...", and the name may itself hold brackets.
        head, found, fields = self._read(self._daemon_tid_of(tid), "stat").rpartition(b") ")
        state = _STATES.get(fields[:1], "waiting") if found else "ended"
        if found:
            if len(self._names) > _MAX_CACHED_NAMES:
                self._names = {}
            self._names[tid] = head.partition(b"(")[2].decode(errors="replace")
        return Thread(self._names.get(tid, ""), state)

    def blocked_address(self, tid: int) -> int:
        """Returns the address at which a waiting thread entered the kernel, or 0.

        The kernel tells only root and the thread's own user.
        """
        words = self._read(self._daemon_tid_of(tid), "syscall").split()
        return int(words[-1], 16) if len(words) > 2 else 0

    def _daemon_tid_of(self, tid: int) -> int:
        if not self._is_contained:
            return tid
        if tid not in self._daemon_tids:
            self.all()
        return self._daemon_tids.get(tid, 0)

    def _tid_of(self, daemon_tid: int) -> int:
        status = self._read(daemon_tid, "status") if self._is_contained else b""
        ids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
        return int(ids[-1]) if ids else daemon_tid

    def _read(self, daemon_tid: int, name: str) -> bytes:
        """Reads one of a thread's files in /proc. It is empty if that fails."""
        return procfs.read(f"/proc/{self._pid}/task/{daemon_tid}/{name}")
