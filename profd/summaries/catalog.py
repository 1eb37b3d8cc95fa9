"""A catalog that also knows the summaries of its traces, and the traces that only a summary has."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from profd.errors import Error
from profd.summaries.cache import Cache
from profd.summaries.file import Covered, NewerFormatError, StoredSummary
from profd.trace import folder
from profd.trace.catalog import Catalog, Input, Selection, TraceFile, in_format_1, inspect

log = logging.getLogger(__name__)


class SummaryCatalog(Catalog):
    """Its inputs are traces and summaries. Only their indexes are read here."""

    def __init__(
        self,
        inputs: Iterable[Input],
        selection: Selection,
        where: str = "",
        names: Sequence[str] = (),
        cache: Cache | None = None,
    ) -> None:
        self.cache = cache
        # These three are by the trace's id.
        self.summaries: defaultdict[str, list[StoredSummary]] = defaultdict(list)
        self._cache_paths: dict[str, Path] = {}
        self._inputs: dict[str, Input] = {}
        inputs = list(
            {each.name: each for each in sorted(inputs, key=lambda s: s.required)}.values()
        )
        traces = [each for each in inputs if not folder.is_summary(each.name)]
        rebuildable = {folder.summary_name(each.name) for each in traces}
        stored = [
            found
            for source in inputs
            if folder.is_summary(source.name)
            and (found := _open(source, source.name in rebuildable))
        ]
        summarized = {covered.name for summary in stored for covered in summary.index.traces}

        files: dict[str, TraceFile] = {}
        for source in traces:
            has_summary = PurePath(source.name).name in summarized
            if file := (
                inspect(source) if has_summary else self._inspect_with_cache(source, stored)
            ):
                files[file.id], self._inputs[file.id] = file, source
        for summary in stored:
            self._add(summary, files)
        super().__init__(files.values(), selection, where, names)

    def cache_path_of(self, file: TraceFile) -> Path | None:
        """Where the trace's summary is cached, or would be. None if it is not to be."""
        if self.cache and not file.is_partial:
            with contextlib.suppress(OSError, Error):
                return self._cache_paths.get(file.id) or self.cache.path_for(self._inputs[file.id])
        return None

    def _inspect_with_cache(self, source: Input, stored: list[StoredSummary]) -> TraceFile | None:
        """A cached summary saves converting another tool's trace."""
        if not self.cache or source.name.endswith(folder.PARTIAL):
            return inspect(source)
        try:
            path = self.cache.path_for(source)
        except (OSError, Error) as error:
            source.fail(error)
            return None
        if cached := self.cache.find(path):
            stored.append(cached)
            trace = cached.index.traces[0]
            readable = in_format_1(source) if trace.header.profd.is_converted else source
            file: TraceFile | None = trace.as_file(readable, has_detail=True)
        else:
            file = inspect(source)
        if file:
            self._cache_paths[file.id] = path
        return file

    def _add(self, summary: StoredSummary, files: dict[str, TraceFile]) -> None:
        """Registers a summary for the traces that it covers.

        A summary is stale if a trace has more events than it does. It is then used only if some of
        its traces are gone.
        """
        covered = {each.header.profd.id: each for each in summary.index.traces}
        changed = [
            files[id]
            for id, trace in covered.items()
            if id in files and files[id].manifest.presence != trace.manifest.presence
        ]
        if grown := [file for file in changed if not _is_part_of(file, covered[file.id])]:
            if covered.keys() <= files.keys():
                return
            log.warning(
                "%s has changed since %s was made", grown[0].source.name, summary.source.name
            )
        for file in changed:
            files[file.id] = covered[file.id].as_file(file.source, file.has_detail)
        for id, trace in covered.items():
            self.summaries[id].append(summary)
            if id not in files:
                files[id] = trace.as_file(summary.source, has_detail=False)


def _is_part_of(file: TraceFile, whole: Covered) -> bool:
    """Whether the file can be that trace, cut short."""
    known = whole.manifest.presence
    return all(
        pid in known and part.ranges <= known[pid].ranges and part.last <= known[pid].last
        for pid, part in file.manifest.presence.items()
    )


def _open(source: Input, is_rebuildable: bool) -> StoredSummary | None:
    try:
        return StoredSummary.of(source)
    except (OSError, Error) as error:
        if not is_rebuildable:
            source.fail(error)
        elif isinstance(error, NewerFormatError):
            log.warning("%s; reading its trace instead", error)
        return None
