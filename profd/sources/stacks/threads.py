"""What /proc says of a process's threads. A thread may end at any moment."""

import contextlib
import os
import time
from typing import NamedTuple

_STATES = {b"R": "running", b"T": "stopped", b"t": "stopped", b"D": "blocked", b"Z": "ended"}
_MOST_NAMES = 4096


class Thread(NamedTuple):
    name: str
    state: str  # running, waiting, blocked (not even a signal wakes it), stopped or ended


class Threads:
    """A thread is named by its id in its own PID namespace."""

    def __init__(self, pid: int, namespace: int) -> None:
        self._pid = pid
        self._is_contained = namespace != os.stat("/proc/self/ns/pid").st_ino
        self._our_ids: dict[int, int] = {}
        self._names: dict[int, str] = {}  # for when a thread has ended
        self.main = self._own_id(pid)

    def listed(self) -> set[int]:
        """Their ids as the daemon sees them."""
        with contextlib.suppress(OSError):
            return set(map(int, os.listdir(f"/proc/{self._pid}/task")))
        return set()

    def all(self) -> list[int]:
        known = {ours: own for own, ours in self._our_ids.items()}
        self._our_ids = {known.get(ours) or self._own_id(ours): ours for ours in self.listed()}
        return list(self._our_ids)

    def cpu_time(self) -> int | None:
        """Of the whole process."""
        with contextlib.suppress(OSError):
            return time.clock_gettime_ns(~self._pid << 3 | 2)
        return None

    def has_memory(self) -> bool:
        """False from the moment at which it begins to die."""
        return self._read(self._pid, "statm")[:2] not in (b"", b"0 ")

    def activity(self, tid: int) -> bytes | None:
        """Changes whenever the thread gets a CPU. None where the kernel does not say."""
        text = self._read(self._our_id(tid), "schedstat")
        return None if text in (b"", b"0 0 0\n") else text

    def describe(self, tid: int) -> Thread:
        name, found, fields = self._read(self._our_id(tid), "stat").rpartition(b") ")
        state = _STATES.get(fields[:1], "waiting") if found else "ended"
        if found:
            if len(self._names) > _MOST_NAMES:
                self._names = {}
            self._names[tid] = name.partition(b"(")[2].decode(errors="replace")
        return Thread(self._names.get(tid, ""), state)

    def waits_at(self, tid: int) -> int:
        """The address at which it entered the kernel, or 0. Only its own user and root may ask."""
        words = self._read(self._our_id(tid), "syscall").split()
        return int(words[-1], 16) if len(words) > 2 else 0

    def _our_id(self, tid: int) -> int:
        if not self._is_contained:
            return tid
        if tid not in self._our_ids:
            self.all()
        return self._our_ids.get(tid, 0)

    def _own_id(self, ours: int) -> int:
        status = self._read(ours, "status") if self._is_contained else b""
        ids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
        return int(ids[-1]) if ids else ours

    def _read(self, ours: int, name: str) -> bytes:
        try:
            file = os.open(f"/proc/{self._pid}/task/{ours}/{name}", os.O_RDONLY)
            try:
                return os.read(file, 8192)
            finally:
                os.close(file)
        except OSError:
            return b""
