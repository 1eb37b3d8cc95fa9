"""Marks a killed daemon's unfinished file as interrupted, before the file is repaired.

Once repaired, the file looks like any other. Without the mark, nothing would show that the programs
in it vanished.
"""

from profd.daemon import processes
from profd.events import (
    Exit,
    Label,
    Vanished,
    batch_of,
    exit_event,
    host_process,
    mark_event,
)
from profd.trace.encoder import Encoder
from profd.trace.format import Manifest
from profd.trace.writer import TraceWriter

_INTERRUPTED = Label("recording interrupted", "process")


def note_interruption(writer: TraceWriter) -> None:
    """Adds a mark at the file's end, and an exit for each program that has gone. Raises OSError."""
    origin, manifest = writer.header.profd, writer.manifest
    has_rebooted = origin.boot != processes.boot_id()
    vanished = Exit(vanished=Vanished.REBOOT if has_rebooted else Vanished.DAEMON_KILLED)
    at = origin.monotonic_ns + manifest.span()[1]

    host = host_process(origin.host)
    batches = [batch_of(host, [mark_event(_INTERRUPTED, at, {"rebooted": has_rebooted})])]
    for pid, presence in manifest.presence.items():
        process = manifest.processes[pid]
        is_alive = not has_rebooted and processes.is_alive(pid, process.started)
        if process.is_program and pid not in manifest.exits and not is_alive:
            last_seen = origin.monotonic_ns + presence.last
            batches.append(batch_of(process, [exit_event(vanished, last_seen)]))

    encoder = Encoder(origin.monotonic_ns)
    chunk = Manifest()
    writer.append([part for batch in batches for part in encoder.encode(batch, chunk)], chunk)
