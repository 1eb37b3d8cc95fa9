"""Draws samples as a flame chart: each sample is a slice, under slices for its stack's functions.

Consecutive samples share the slices of the functions that they have in common. The chart is on a
thread of its own beside the real one, so that it need not nest with that thread's ranges.
"""

from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from profd.events import SAMPLE_LABELS
from profd.stacks import Sample, Stack, ThreadState
from profd.trace.schema import CHART_TID, task_track_id

_MAX_BRIDGED_GAP = 2 * 10**9  # ns between two samples, for a function's slice to span both
_MIN_SAMPLE_WIDTH = 1000  # ns; leaves room for each level to begin 1 ns after its parent
_MAX_CACHED_STACKS = 4096
_MAX_CODE_LENGTH = 200  # characters of a sample's line of source


@dataclass
class _ChartThread:
    """The slices that are still open in one thread's chart."""

    head: bytes  # what all its lines begin with
    end: int = -(2**62)  # of the last sample
    titles: tuple[bytes, ...] = ()  # of the open slices, outermost first
    waited_in: tuple[bytes, ...] = ()  # the titles of its last sample off the CPU
    starts: list[int] = field(default_factory=list)  # of the open slices

    def close(self, depth: int) -> list[bytes]:
        """Ends the slices from `depth` inwards, and returns their lines."""
        lines = [
            self.slice(title, start, b"")
            for title, start in zip(self.titles[depth:], self.starts[depth:], strict=True)
        ]
        del self.starts[depth:]
        return lines

    def slice(self, title: bytes, start: int, more: bytes) -> bytes:
        times = *divmod(start, 1000), *divmod(self.end - start, 1000)
        return b'%b%b,"ts":%d.%03d,"dur":%d.%03d%b},\n' % (self.head, title, *times, more)


@lru_cache(maxsize=8192)
def _title(function: str, file: str, is_python: bool) -> bytes:
    name = file.rpartition("/")[2]
    return msgspec.json.encode(f"{function} ({name})" if is_python else function)


class FlameChart:
    """The charts of one file. Times count from its base. A thread's samples must come in order."""

    def __init__(self, with_source: bool = False) -> None:
        self._with_source = with_source
        self._threads: dict[tuple[int, int], _ChartThread] = {}
        self._titles: dict[str, tuple[bytes, ...]] = {}
        self._texts: dict[tuple[str, ThreadState], tuple[bytes, bytes]] = {}

    def __len__(self) -> int:
        return len(self._threads)

    def add(self, pid: int, sample: Sample, not_before: int) -> bytes:
        """Returns the lines of the sample, and of the slices that it ends."""
        at, weight, tid, task, state, stack = sample
        if not (thread := self._threads.get((pid, tid))):
            head = b'{"ph":"X","cat":"sample","pid":%d,"tid":%d,"name":' % (pid, CHART_TID + tid)
            thread = self._threads[pid, tid] = _ChartThread(head)
        start = max(at - weight, not_before if at > not_before else 0)
        if start - thread.end < weight // 10:  # a gap this small is only the timer's jitter
            start = thread.end
        titles, shared = self._titles_of(stack), 0
        if start - thread.end <= _MAX_BRIDGED_GAP:
            shared = (
                len(titles) if titles is thread.titles else _common_depth(titles, thread.titles)
            )
        if state != ThreadState.RUNNING:
            thread.waited_in = titles
        if start > thread.end:
            # The thread was off the CPU in the gap, so only functions where that happens span it.
            shared = min(shared, max(_common_depth(titles, thread.waited_in), 1))
        lines = thread.close(shared)
        thread.starts += range(start + shared, start + len(titles))
        thread.titles, thread.end = titles, max(at, start + _MIN_SAMPLE_WIDTH)

        title, members = self._texts_of(stack, state)
        track = b',"track":"0x%x"' % task_track_id(task) if task else b""
        args = b',"args":{%b,"tid":%d,"weight":%d%b}' % (members, tid, round(weight / 1000), track)
        return b"".join([*lines, thread.slice(title, start + len(titles), args)])

    def finish(self) -> bytes:
        """Ends all open slices, and returns their lines."""
        threads, self._threads = self._threads, {}
        return b"".join(line for thread in threads.values() for line in thread.close(0))

    def _titles_of(self, stack: Stack) -> tuple[bytes, ...]:
        if not (titles := self._titles.get(stack.id)):
            if len(self._titles) > _MAX_CACHED_STACKS:
                self._titles, self._texts = {}, {}
            titles = self._titles[stack.id] = tuple(
                _title(function, file, line is not None) for function, file, line, _ in stack.frames
            )
        return titles

    def _texts_of(self, stack: Stack, state: ThreadState) -> tuple[bytes, bytes]:
        """A sample's name, and the first of its args, as JSON."""
        if not (texts := self._texts.get((stack.id, state))):
            name = SAMPLE_LABELS[state].name
            members = {"stack_id": stack.id, "state": name}
            if frame := stack.innermost_line:
                prefix = "" if state == ThreadState.RUNNING else f"{name} at "
                name = f"{prefix}{frame.file_name}:{frame.line}"
                if self._with_source and frame.source and frame.line:
                    members["code"] = frame.source.line(frame.line)[:_MAX_CODE_LENGTH]
            encode = msgspec.json.encode
            texts = self._texts[stack.id, state] = encode(name), encode(members)[1:-1]
        return texts


def _common_depth(titles: tuple[bytes, ...], others: tuple[bytes, ...]) -> int:
    pairs = enumerate(zip(titles, others, strict=False))
    return next((depth for depth, (a, b) in pairs if a != b), min(len(titles), len(others)))
