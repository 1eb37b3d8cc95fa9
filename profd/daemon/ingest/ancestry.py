"""Finds each client's parent in traces: its nearest ancestor that is a client too.

Shells and fork servers may stand between the two, and either may connect first.
"""

from profd.daemon import processes
from profd.daemon.ingest.client import Client

_MAX_ANCESTORS = 32  # of one process, since each costs a read of /proc

ProcessKey = tuple[int, int | None]  # a pid, and the start time that tells its holders apart


def _lineage(pid: int) -> list[ProcessKey]:
    """Returns a process and its ancestors, the nearest first."""
    found: list[ProcessKey] = []
    while pid and len(found) < _MAX_ANCESTORS and (stat := processes.start_time_and_parent(pid)):
        found.append((pid, stat[0]))
        pid = stat[1]
    return found


def _key(client: Client) -> ProcessKey:
    return client.peer.pid, client.peer.started


class Ancestry:
    """Owned by the event loop. It links only clients of one owner, since those share files."""

    def __init__(self) -> None:
        # For each client, the ancestors that would be a better parent than the one that it has.
        self._candidates: dict[Client, list[ProcessKey]] = {}
        self._clients: dict[ProcessKey, list[Client]] = {}  # a process may have several

    def add(self, client: Client, reported_parent: int = 0) -> None:
        """Gives a new client its parent, and gives it to earlier clients as theirs.

        `reported_parent` is the pid that the program gave for its direct parent, if any. It is used
        if the process has gone, as a brief one may have by the time that its ring is seen.
        """
        if not client.peer.pid:
            return
        lineage = _lineage(client.peer.pid)
        is_there = lineage[:1] == [_key(client)]
        ancestors = self._candidates[client] = (
            lineage[1:] if is_there else _lineage(reported_parent)
        )
        for key in ancestors:
            if key in self._clients and self._link(client, self._clients[key][0]):
                break
        key = _key(client)
        self._clients.setdefault(key, []).append(client)
        for other, candidates in self._candidates.items():
            if key in candidates:
                self._link(other, client)

    def remove(self, client: Client) -> None:
        if self._candidates.pop(client, None) is not None:
            self._clients[_key(client)].remove(client)
            if not self._clients[_key(client)]:
                del self._clients[_key(client)]

    def _link(self, child: Client, ancestor: Client) -> bool:
        if child.owner != ancestor.owner:
            return False
        candidates = self._candidates[child]
        del candidates[candidates.index(_key(ancestor)) :]
        child.set_parent(ancestor.process.pid)
        return True
