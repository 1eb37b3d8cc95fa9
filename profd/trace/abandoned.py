"""Tells a partial file that is being written from one whose daemon was killed."""

import os
import time
from pathlib import Path

from profd.trace import folder
from profd.trace.catalog import TraceFile

_MAX_SILENCE_NS = 30 * 10**9  # a live daemon adds to its open file every second


def is_abandoned(file: TraceFile) -> bool:
    """Whether this is a partial file whose daemon was killed, and that none has repaired yet."""
    if not file.is_partial:
        return False
    path = Path(file.source.name).absolute()
    daemon_folder = path.parent.parent
    is_local = file.header.profd.host == folder.host_name()  # another host's lock may not show here
    if is_local and os.access(daemon_folder / folder.LOCK, os.R_OK):
        return not folder.is_claimed(daemon_folder) and path.exists()
    return time.time_ns() - file.span()[1] > _MAX_SILENCE_NS
