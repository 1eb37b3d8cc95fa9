"""Converts other tools' Chrome traces to batches, and to format 1, so that one reader serves all.

`parsing` reads the JSON, `dialects` rewrites what only one tool does, `translation` makes events of
the lines, and `flows` finds the ranges that each flow joins.
"""

import gc
import gzip
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from profd.errors import Error
from profd.events import HOST_PID, Batch, Ending, Event, Kind, Process, batch_of
from profd.text import count, printable
from profd.trace import format
from profd.trace.encoder import Encoder, presence_of
from profd.trace.foreign import parsing
from profd.trace.foreign.parsing import Document
from profd.trace.foreign.translation import Translation
from profd.trace.format import Header, Manifest
from profd.units import about_size

REVISION = 2  # raise it when a file would convert differently, so that caches are not used
_FIRST_MADE_UP_PID = 4_400_000  # for pids that are text or out of range; above any of Linux's
_EVENTS_PER_BATCH = 50_000


def _job_and_rank(document: Document, path: Path) -> tuple[str | None, int | None]:
    """The ranks of a job each write a file, and those of one folder are taken to be one job."""
    rank, size = map(document.distributed_info.get, ("rank", "world_size"))
    has_peers = isinstance(size, int) and size > 1
    job = printable(path.absolute().parent.name) if has_peers else None
    return job, rank if isinstance(rank, int) else None


class Converted(NamedTuple):
    """What format 1 would have. The batches' times are from the header's base."""

    header: Header
    manifest: Manifest
    batches: list[Batch]
    warnings: list[str]

    def in_format_1(self) -> bytes:
        """Returns a compressed trace."""
        encoder, head, chunks = Encoder(0), self.header.line(), []
        for batch in self.batches:
            manifest = Manifest()
            text = b"".join([head, *encoder.encode(batch, manifest), manifest.commit_line()])
            chunks.append(format.pack(text, compress=True))
            head = b""
        return b"".join([*chunks, format.pack(self.manifest.end_lines(), compress=True)])


def _batch(process: Process, events: list[Event], base: int, unfinished: set[int]) -> Batch:
    batch = batch_of(process, events)
    rows = batch.rows
    rows["start"] -= base
    rows["end"][rows["kind"] != Kind.COUNTER] -= base
    rows["ending"][np.isin(rows["id"], list(unfinished))] = Ending.CONTINUES
    return batch


def _convert(file: BinaryIO, path: str) -> Converted:
    warnings: list[str] = []
    document = parsing.parse(file, path, warnings.append)
    found = Translation(document)
    if not found.events:
        raise ValueError("it has no ranges, marks or counters")
    for problem, number in (+found.skipped).items():
        warnings.append(f"{path}: left out {count(number, 'event')} {problem}")
    file_name, host = printable(Path(path).name), document.host_name
    job, rank = _job_and_rank(document, Path(path))
    base = min(events[0].start for events in found.events.values()) - 1000
    manifest, batches = Manifest(), []
    for number, (key, events) in enumerate(found.events.items()):
        pid = key if isinstance(key, int) and 0 < key < HOST_PID else _FIRST_MADE_UP_PID + number
        name = found.names.get(key) or f"process {key}"
        process = Process(pid, name, host, file_name, job, rank, is_foreign=True)
        manifest.processes[pid] = process
        for first in range(0, len(events), _EVENTS_PER_BATCH):
            batch = _batch(
                process, events[first : first + _EVENTS_PER_BATCH], base, found.unfinished
            )
            batch.threads.update(found.threads[key])
            batches.append(batch)
            manifest.note(pid, presence_of(batch, int(batch.rows["start"].min()), 0))
    header = Header(base, format.Origin(format=format.FORMAT, host=host, id=found.id))
    return Converted(header, manifest, batches, warnings)


def convert(file: BinaryIO, name: str) -> Converted:
    """Raises Error if the file is no trace."""
    collects = gc.isenabled()
    gc.disable()  # it would take a third of the time, and there are no cycles to find
    try:
        return _convert(file, name)
    except (ValueError, OverflowError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
        raise Error(f"{name} is not a trace: {error}") from None
    except parsing.TooLargeError:
        raise Error(
            f"{name} has over {about_size(parsing.MAX_BYTES)} of JSON, which is the limit for "
            "another tool's trace; record a shorter time"
        ) from None
    except MemoryError:
        raise Error(
            f"{name} does not fit in memory: another tool's trace needs about ten times its "
            "uncompressed size"
        ) from None
    finally:
        if collects:
            gc.enable()
