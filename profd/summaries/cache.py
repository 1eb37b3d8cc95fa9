"""The user's cache of summaries, for traces that have none beside them. It is safe to delete."""

import contextlib
import os
import tempfile
import time
from hashlib import blake2b
from pathlib import Path

from profd.errors import Error
from profd.summaries.file import FORMAT, StoredSummary
from profd.trace import foreign
from profd.trace.catalog import Input
from profd.trace.format import VERSION

MAX_BYTES = 10**9
_MAX_AGE = 30 * 86400  # seconds since its last use


class Cache:
    """A folder of summaries. If it cannot be written, the cache stays empty and nothing fails."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._added = 0  # bytes, since it was last trimmed

    def path_for(self, trace: Input) -> Path:
        """Any change to the trace gives another path. Raises OSError or Error."""
        with trace.open() as file:
            status = os.fstat(file.fileno())
        facts = os.path.abspath(trace.name), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        versions = FORMAT, VERSION, foreign.REVISION
        key = blake2b(ascii((versions, facts)).encode(), digest_size=16).hexdigest()
        return self._folder / f"{key}.parquet"  # no search for traces takes this for an input

    def find(self, path: Path) -> StoredSummary | None:
        try:
            found = StoredSummary.of(Input.of_path(path, required=False))
        except (OSError, Error):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return found

    def add(self, path: Path, summary: bytes) -> None:
        """Stores a summary. Call `trim` after adding the last one."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                self._added += len(summary)
                draft.write(summary)
            os.replace(draft.name, path)
        if self._added > MAX_BYTES // 10:
            self.trim()

    def trim(self) -> None:
        """Deletes those that were used longest ago, until the rest fit."""
        if not self._added:
            return
        self._added = total = 0
        with contextlib.suppress(OSError):  # another command may be trimming it too
            files = [(each.stat(), each.path) for each in os.scandir(self._folder)]
            for status, path in sorted(files, key=lambda each: -each[0].st_mtime):
                total += status.st_size
                if total > MAX_BYTES or status.st_mtime < time.time() - _MAX_AGE:
                    os.unlink(path)
