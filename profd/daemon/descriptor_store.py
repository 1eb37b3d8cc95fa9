"""The descriptors that outlive the daemon in systemd's store, and the names that they have there.

systemd.py implements the store. After an upgrade, the new daemon gets the names that the old one
gave, so their form must not change.
"""

from typing import Protocol

from profd.daemon.peers import Owner, Peer

# The prefixes of the names.
RING = "ring_"  # a client's shared memory
CONNECTION = "connection_"  # a socket that may still hold a client's shared memory, unread
FILE = "file_"  # an unfinished trace whose folder was deleted


class DescriptorStore(Protocol):
    """Keeps descriptors open for the next daemon. Used only on the event loop."""

    def stored(self, prefix: str) -> list[tuple[str, int]]:
        """Returns the names and descriptors that the previous daemon left."""

    def store(self, name: str, descriptor: int) -> None:
        """Stores a copy of the descriptor."""

    def unstore(self, name: str) -> None: ...


def ring_name(key: str, peer: Peer, owner: Owner) -> str:
    """Returns a name that includes the ring's owner, since the program may end before a restart."""
    return f"{RING}{key}_{peer.pid}_{peer.started or 0}_{peer.uid}_{owner.uid}_{owner.container}"


def parse_ring_name(name: str) -> tuple[Peer, Owner]:
    _, _, pid, started, uid, owner_uid, container = name.split("_")
    peer = Peer(int(pid), int(uid), frozenset(), int(started) or None, None)
    return peer, Owner(int(owner_uid), container)
