"""Writes torch.profiler's kernels and CUDA calls to the ring, as ranges on profd's timeline."""

import os
import threading
import time
from typing import Any, NamedTuple

import torch

from profd import wall_clock
from profd.client import _native
from profd.gpu_names import COPY, CUDA_CALL, FIRST_CALLS_TID, FIRST_STREAM_TID, KERNEL, SET
from profd.integrations.torch.gpu_tracks import OWN_TRACK
from profd.kernel_names import short_name

MAX_RECORDS = 200_000  # of one capture, which take about 2 s to write
_MIN_CALL_NS = 100_000  # a shorter call is kept only if it launches work or waits
_MAX_FULL_NAME = 4000  # characters; a longer arg would be cut, and count as a loss
_RECORDS_AT_ONCE = 100  # between checks of the ring
_MAX_RING_USE = 0.5  # the rest is for the program's other events
_DAEMON_TIMEOUT = 5.0  # seconds for the daemon to make room, in all; it may hold a rank for 2
_POLL_PERIOD = 0.002  # seconds


class Written(NamedTuple):
    kernels: int  # with copies and sets
    lost: int
    problem: str | None


def _category_of(name: str) -> str:
    return COPY if name.startswith("Memcpy") else SET if name.startswith("Memset") else KERNEL


class _Tracks:
    """Tracks that are drawn as threads. Each keeps its id for the life of the process."""

    def __init__(self, first_tid: int) -> None:
        self._first_tid = first_tid
        self._tids: dict[str, int] = {}
        self._ends: dict[int, int] = {}

    def place(self, name: str, start: int, end: int) -> tuple[int, int, int, int]:
        """Returns the first arguments of `record_range`. An overlap gets a track of its own."""
        if not (tid := self._tids.get(name)):
            tid = self._tids[name] = self._first_tid + len(self._tids)
            _native.name_track(tid, name)
        if start < self._ends.get(tid, 0):
            return tid, start, end, OWN_TRACK
        self._ends[tid] = end
        return tid, start, end, 0


_streams = _Tracks(FIRST_STREAM_TID)
_callers = _Tracks(FIRST_CALLS_TID)


class _Writer:
    def __init__(self, capture: int) -> None:
        self._capture = capture
        self._flow_prefix = f"launch {os.getpid()} "
        self._to_monotonic = -wall_clock.offset_ns()
        self._waited = 0.0  # seconds
        self._short_names: dict[str, str] = {}
        # The profiler names a thread by its system id, or by the low bits of its pthread id.
        others = (each for each in threading.enumerate() if each is not threading.current_thread())
        self._threads = {
            key & 0xFFFFFFFF: thread.native_id
            for thread in others
            for key in (thread.ident or 0, thread.native_id or 0)
        }

    def wait_for_room(self) -> bool:
        while _native.ring_use() > _MAX_RING_USE and self._waited < _DAEMON_TIMEOUT:
            time.sleep(_POLL_PERIOD)
            self._waited += _POLL_PERIOD
        return self._waited < _DAEMON_TIMEOUT

    def _times(self, event: Any) -> tuple[int, int]:
        start = event.start_ns() + self._to_monotonic
        return start, start + event.duration_ns()

    def add_call(self, event: Any, launches: bool) -> None:
        """Calls are drawn beside their thread, as two clocks could keep them from nesting in it."""
        number, caller = event.correlation_id(), event.device_resource_id() & 0xFFFFFFFF
        args = {"correlation": number, "capture": self._capture}
        if caller in self._threads:
            args["thread"] = self._threads[caller]
        place = _callers.place(f"CUDA calls of thread {caller}", *self._times(event))
        flow = f"{self._flow_prefix}{number}" if launches else None
        _native.record_range(*place, event.name(), CUDA_CALL, args, flow, None)

    def add_record(self, event: Any) -> None:
        name, number = event.name(), event.correlation_id()
        device, stream, category = (
            event.device_index(),
            event.device_resource_id(),
            _category_of(name),
        )
        args = {"device": device, "stream": stream, "correlation": number, "capture": self._capture}
        if category == KERNEL and name not in self._short_names:
            self._short_names[name] = short_name(name)
            args["full_name"] = name[:_MAX_FULL_NAME]
        place = _streams.place(f"cuda:{device} stream {stream} kernels", *self._times(event))
        name, flow = self._short_names.get(name, name), f"{self._flow_prefix}{number}"
        _native.record_range(*place, name, category, args, None, flow)


def _unmatched(calls: dict[int, Any], records: list[Any]) -> int:
    """Counts launches with no kernel, as of a side stream that was still at work.

    Those within the capture of a graph have none either, so then it cannot tell.
    """
    matched = {each.correlation_id() for each in records}
    names = [call.name() for number, call in calls.items() if number not in matched]
    has_graph = any("BeginCapture" in name for name in names)
    return 0 if has_graph else sum("LaunchKernel" in name for name in names)


def write(events: list[Any], first_step: int) -> Written:
    """Leaves out what was launched before the profiler started, and so in earlier steps."""
    on_gpu = torch.autograd.DeviceType.CUDA
    calls = {each.correlation_id(): each for each in events if each.device_type() != on_gpu}
    records = [each for each in events if each.device_type() == on_gpu]
    timed = [each for each in records if each.start_ns() > 0 and each.duration_ns() > 0]
    untimed = len(records) - len(timed)
    began = min((each.start_ns() for each in timed if each.correlation_id() in calls), default=0)
    timed = [each for each in timed if each.start_ns() >= began]
    timed.sort(key=lambda each: each.start_ns())
    problem = "CUPTI gave some kernels no time, as it can before version 13.1" if untimed else None
    if len(timed) > MAX_RECORDS:
        problem = f"a capture keeps only the first {MAX_RECORDS:,}; ask for fewer steps"

    kept = timed[:MAX_RECORDS]
    launches = {each.correlation_id() for each in kept}
    last = kept[-1].start_ns() + kept[-1].duration_ns() if kept else 0
    notable = [
        call
        for number, call in calls.items()
        if call.start_ns() <= last
        and (
            number in launches or call.duration_ns() > _MIN_CALL_NS or "Synchronize" in call.name()
        )
    ]
    writer, written = _Writer(first_step), 0
    for count, event in enumerate(sorted(notable + kept, key=lambda each: each.start_ns())):
        if not count % _RECORDS_AT_ONCE and not writer.wait_for_room():
            problem = "the daemon was too slow to take them all"
            break
        if event.device_type() == on_gpu:
            writer.add_record(event)
            written += 1
        else:
            writer.add_call(event, event.correlation_id() in launches)
    return Written(written, untimed + len(timed) - written + _unmatched(calls, records), problem)
