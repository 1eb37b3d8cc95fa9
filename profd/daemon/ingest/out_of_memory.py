"""Tells a kill by the kernel's out-of-memory killer from any other SIGKILL.

The kernel counts such kills, for the host and for each cgroup, but only its log names the victims.
So a client is taken for a victim if it is dead or dying when the host's count is seen to rise,
and if its own cgroup has had a victim. The count is read once a second, and at each death.
"""

from pathlib import Path

from profd.daemon import processes
from profd.daemon.ingest.client import Client
from profd.sources import cgroups
from profd.sources.cgroups import MemoryCgroup, MemoryUse

_HOST_COUNTERS = Path("/proc/vmstat")


class OutOfMemoryWatcher:
    """Owned by the event loop."""

    def __init__(self) -> None:
        self._host_kills = cgroups.read_counter(_HOST_COUNTERS, "oom_kill")
        self._cgroups: dict[Client, MemoryCgroup | None] = {}
        # A cgroup can be removed as soon as its last process dies, so its limit is read early.
        self._limits: dict[MemoryCgroup, int | None] = {}
        self._victims: dict[Client, MemoryUse] = {}

    def watch(self, client: Client) -> None:
        if not self._cgroups:
            self.poll()  # it was not polled while idle, and no earlier kill may count
        cgroup = self._cgroups[client] = cgroups.memory_cgroup_of(client.peer.pid)
        if cgroup and cgroup not in self._limits:
            self._limits[cgroup] = cgroup.tightest_limit().limit

    def unwatch(self, client: Client) -> None:
        self._victims.pop(client, None)
        cgroup = self._cgroups.pop(client, None)
        if cgroup and cgroup not in self._cgroups.values():
            del self._limits[cgroup]

    def poll(self) -> None:
        """Looks for victims. A large process takes seconds to die, so this can precede its end."""
        kills = cgroups.read_counter(_HOST_COUNTERS, "oom_kill")
        if kills == self._host_kills:
            return
        self._host_kills = kills
        for client, cgroup in self._cgroups.items():
            if client.ended_at is not None or not processes.is_dying(client.peer):
                continue
            if not cgroup:
                self._victims[client] = MemoryUse()
            elif cgroup.oom_kills() != 0:  # a removed cgroup gives None, and may have had one
                use = cgroup.tightest_limit()
                is_gone = not cgroup.folder.exists()
                self._victims[client] = MemoryUse(self._limits[cgroup]) if is_gone else use

    def memory_if_victim(self, client: Client) -> MemoryUse | None:
        """Returns its cgroup's memory use if the OOM killer ended the client, or else None."""
        self.poll()
        return self._victims.get(client)
