"""How long ranges took on the GPU, by CUDA events that are read once they have happened.

Nothing here waits for the GPU. Events give only the time between them, so each stream's first is
placed when it was recorded, and any that would precede its own recording moves the rest on.
"""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from profd.client import _native
from profd.torch import devices
from profd.torch.patching import Feature, Span

_IS_PROFD_WRAPPER = True  # so that call sites are those of its callers

_FIRST_TRACK = 900_000_000  # as thread ids
_MOST_UNREAD, _MOST_TRACKS = 20_000, 64
_READ_PERIOD = 10**7


@dataclass(eq=False)
class Interval:
    name: str
    args: dict[str, Any]
    stream: "_Stream"
    first: Any  # an event
    on_end: Callable[[int | None], None] | None = None  # is given its end, or None if unknown
    start: int = 0  # once `first` has been read
    depth: int = 0


@dataclass
class _Stream:
    track: int
    unread: deque[tuple[Any, int, Interval]] = field(default_factory=deque)  # event, when recorded
    nested: list[Interval] = field(default_factory=list)  # as of the last event that was read
    last: Any = None
    last_at: int = 0

    def read(self) -> None:
        while self.unread and self.unread[0][0].query():
            event, recorded_at, interval = self.unread.popleft()
            at = self.last_at + _between(self.last, event) if self.last else 0
            at = max(min(at, time.monotonic_ns()), recorded_at, self.last_at + 1)
            self.last, self.last_at = event, at
            if event is interval.first:
                interval.start, interval.depth = at, len(self.nested)
                self.nested.append(interval)
            else:
                _write(interval, event, at, nests=self.nested[-1] is interval)


def _between(first: Any, last: Any) -> int:
    return round(float(first.elapsed_time(last)) * 1e6)


def _write(interval: Interval, last: Any, end: int, nests: bool) -> None:
    stream = interval.stream
    stream.nested.remove(interval)
    args = interval.args | {"gpu_ms": _between(interval.first, last) / 1e6}
    _native.record_on_track(
        stream.track, interval.start, end, interval.depth, nests, interval.name, args
    )
    if interval.on_end:
        interval.on_end(end)


class _Timer:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.captures = 0  # of CUDA graphs: meanwhile even a query would spoil them
        self.read_at = 0
        self._streams: dict[tuple[int, int], _Stream] = {}
        self._crossing: list[tuple[Interval, Any]] = []  # those that ended on another stream

    @property
    def may_call_cuda(self) -> bool:
        return not self.captures and not torch.cuda.is_current_stream_capturing()

    def _record(self, device: int) -> tuple[Any, tuple[int, int], int]:
        stream, event = torch.cuda.current_stream(device), torch.cuda.Event(enable_timing=True)
        recorded_at = time.monotonic_ns()
        event.record(stream)
        return event, (device, stream.cuda_stream), recorded_at

    def begin(self, name: str, args: dict[str, Any]) -> Interval | None:
        if (device := devices.current()) is None or not self.may_call_cuda:
            return None
        if time.monotonic_ns() - self.read_at > _READ_PERIOD:
            self.read()
        event, key, recorded_at = self._record(device)
        if key not in self._streams and len(self._streams) < _MOST_TRACKS:
            self._streams[key] = _Stream(_FIRST_TRACK + len(self._streams))
            _native.name_track(self._streams[key].track, f"cuda:{device} stream {key[1]:#x}")
            devices.in_use()
        if (
            not (stream := self._streams.get(key))
            or len(stream.unread) + len(stream.nested) > _MOST_UNREAD
        ):
            _native.lose_gpu_time()
            return None
        interval = Interval(name, args, stream, event)
        stream.unread.append((event, recorded_at, interval))
        return interval

    def finish(self, interval: Interval) -> None:
        device = next(
            (key[0] for key, each in self._streams.items() if each is interval.stream), None
        )
        if device is None:  # it was begun before a fork
            return
        if not self.may_call_cuda:
            self.abandon(interval)
            return
        event, key, recorded_at = self._record(device)
        if self._streams.get(key) is interval.stream:
            interval.stream.unread.append((event, recorded_at, interval))
        else:
            self._crossing.append((interval, event))

    def abandon(self, interval: Interval) -> None:
        stream = interval.stream
        stream.unread = deque(each for each in stream.unread if each[2] is not interval)
        if interval in stream.nested:
            stream.nested.remove(interval)
        if interval.on_end:
            interval.on_end(None)

    def read(self) -> None:
        if not self._streams or not self.may_call_cuda:
            return
        self.read_at = time.monotonic_ns()
        for stream in list(self._streams.values()):
            stream.read()
        crossing, self._crossing = self._crossing, []
        for interval, event in crossing:
            if interval.start and event.query():
                end = interval.start + max(_between(interval.first, event), 1)
                _write(interval, event, min(end, time.monotonic_ns()), nests=False)
            else:
                self._crossing.append((interval, event))

    def give_up(self) -> None:
        """After a failure, which may be the program's own fault on the GPU."""
        streams, self._streams = self._streams.values(), {}
        unread = {each[2] for stream in streams for each in stream.unread}
        for interval in unread.union(*(stream.nested for stream in streams)):
            _native.lose_gpu_time()
            if interval.on_end:
                interval.on_end(None)
        self._crossing = []

    def end_with_program(self) -> None:
        self.read()
        unread = (each for stream in self._streams.values() for each in stream.unread)
        for _ in range(len(self._crossing) + sum(e is not each.first for e, _, each in unread)):
            _native.lose_gpu_time()


_feature, _timer = Feature("GPU time"), _Timer()
_parents: list[_Timer] = []  # a forked child must not destroy their events
_by_range: dict[int, Interval | None] = {}


def _locked(work: Callable[..., Any], *args: Any) -> Any:
    with _native.Guard(_timer.lock):
        result = _feature.attempt(work, *args)
        if not _feature.works:
            _timer.give_up()
        return result


def begin(name: str, args: dict[str, Any] | None = None) -> Interval | None:
    """On the current stream. None if the process is using no GPU."""
    return _locked(_timer.begin, name, args or {}) if torch.cuda.is_initialized() else None


def finish(interval: Interval | None) -> None:
    if interval and _feature.works:
        _locked(_timer.finish, interval)
    elif interval and interval.on_end:
        interval.on_end(None)


def abandon(interval: Interval) -> None:
    _locked(_timer.abandon, interval)


def read() -> None:
    _locked(_timer.read)


def around(span: Span, name: str) -> Span:
    return _timed(span, name) if torch.cuda.is_initialized() else span


def _timed(span: Span, name: str) -> Iterator[None]:
    with _native.Guard(span):
        interval = begin(name)
        try:
            yield
        finally:
            finish(interval)


def begin_range(handle: int, name: str) -> None:
    """For `gpu=True`. profd/client/native/observers.c calls this and the next."""
    _by_range[handle] = begin(name)


def end_range(handle: int) -> None:
    finish(_by_range.pop(handle, None))


def _note_capture(change: int) -> None:
    with _native.Guard(_timer.lock):
        _timer.captures = max(_timer.captures + change, 0)


def _capture_begins(*_: Any, **__: Any) -> Iterator[None]:
    _note_capture(+1)
    try:
        yield
    except BaseException:
        _note_capture(-1)
        raise


def _capture_ends(*_: Any, **__: Any) -> Iterator[None]:
    try:
        yield
    finally:
        _note_capture(-1)


def _leave_parents_events() -> None:
    global _timer
    _parents.append(_timer)
    _timer = _Timer()


def _install() -> None:
    _feature.patch(torch.cuda.CUDAGraph, "capture_begin", _capture_begins)
    _feature.patch(torch.cuda.CUDAGraph, "capture_end", _capture_ends)
    os.register_at_fork(after_in_child=_leave_parents_events)
    atexit.register(lambda: _locked(_timer.end_with_program))


_feature.attempt(_install)
