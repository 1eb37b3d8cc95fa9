"""Captures the kernels of a few steps with PyTorch's profiler, when the daemon asks for them.

The profiler warms up for one step, and then records only the GPU's activity, so that operators run
as they always do. Everything happens between steps, on the thread that takes them.
profd/daemon/recording/kernel_capture.py is the other side.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from profd.client import _native, tools, values
from profd.client._layout import CAPTURE_STEP_BITS
from profd.evidence import CAPTURING_KERNELS, KERNELS_CAPTURED
from profd.integrations.patching import Feature, Guard, declare_inherited_fact
from profd.integrations.torch import devices, gpu_time, kernel_records, operators, profiler

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MAX_SECONDS = 20  # after which no more steps are begun, since the records stay in memory
_GPU_TIMEOUT = 30.0  # seconds to wait for the GPU to finish the steps
_POLL_PERIOD = 0.0005  # seconds
_MAX_PROBLEM_LENGTH = 300  # characters
_PAUSE = _native.range("pause to capture kernels", category="profd")
_NO_KERNELS = (
    "torch.profiler gave no kernels: another tool may be using CUPTI, or the driver may restrict "
    "profiling. The job's stderr may say more"
)


def _why_impossible() -> str | None:
    is_injected = os.environ.get("CUDA_INJECTION64_PATH")
    if is_injected or tools.other_nvtx_tool(os.environ.get("NVTX_INJECTION64_PATH")):
        return "it runs under Nsight Systems or a like tool, which has its kernels already"
    if devices.current() is None:
        return "it has not used a GPU"
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return f"PyTorch {torch.__version__} was built without a profiler for its GPUs"
    if not profiler.is_free():
        return "it is running a profiler of its own; try again when that has ended"
    return None


def _wait_for_gpus() -> bool:
    """Returns whether they finished. A device's synchronize() could wait for ever, as for a receive
    that a later step is to match.
    """
    deadline = time.monotonic() + _GPU_TIMEOUT
    streams = [torch.cuda.current_stream(device) for device in devices.in_use()]
    while not all(stream.query() for stream in streams):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_PERIOD)
    return True


class _Capture:
    """One request, from when the profiler warms up until the report is made."""

    def __init__(self, request: int) -> None:
        self.request = request
        self.first_step, self._wanted = divmod(request, 1 << CAPTURE_STEP_BITS)
        self.thread = threading.get_ident()
        self.is_over = False
        self._began = time.monotonic()
        self._is_prepared = False
        self._recording_since: float | None = None
        self._problem: str | None = None
        self._report: dict[str, Any] = {"steps": 0, "kernels": 0, "lost": 0, "paused_ms": 0.0}
        self._arguments = profiler.config("KINETO"), {torch.profiler.ProfilerActivity.CUDA}

    def advance(self, step: int) -> None:
        """Call it when a step has begun."""
        if not self._is_prepared:
            operators.stop()
            if problem := _why_impossible():
                return self._end(problem)
            self._in_a_pause(self._prepare)
        elif _native.capture_request() != self.request:
            self.finish("the capture was cancelled")
        elif self._problem:
            self.finish(self._problem)
        elif self._recording_since is None:
            if step >= self.first_step:
                self.first_step = step
                self._in_a_pause(self._start)
                _native.mark(CAPTURING_KERNELS[0], category=CAPTURING_KERNELS[1])
        else:
            self._report["steps"] = step - self.first_step
            if self._report["steps"] >= self._wanted:
                self.finish(None)
            elif time.monotonic() - self._recording_since > _MAX_SECONDS:
                self.finish(f"it stopped early, since a capture lasts at most {_MAX_SECONDS} s")
        return None

    def _in_a_pause(self, work: Callable[[], None]) -> None:
        began = time.monotonic()
        with Guard(_PAUSE):
            work()
        self._report["paused_ms"] += 1000 * (time.monotonic() - began)

    def _prepare(self) -> None:
        self._is_prepared = profiler.State.is_reserved = True
        profiler.bindings._prepare_profiler(*self._arguments)

    def _start(self) -> None:
        self._recording_since = time.monotonic()
        profiler.bindings._enable_profiler(*self._arguments)

    def _stop(self) -> list[Any]:
        """Returns the profiler's events. It can only be stopped once it has started."""
        if not self._is_prepared:
            return []
        self._is_prepared = profiler.State.is_reserved = False
        if self._recording_since is None:
            self._start()
        return list(profiler.bindings._disable_profiler().events())

    def _stop_and_write(self) -> None:
        written = kernel_records.write(self._stop(), self.first_step)
        self._report |= {"kernels": written.kernels, "lost": written.lost}
        self._problem = (
            self._problem or written.problem or (None if written.kernels else _NO_KERNELS)
        )

    def finish(self, problem: str | None) -> None:
        """Waiting for the GPU is no part of the pause, since it does the job's own work."""
        self._problem = problem
        if self._recording_since and not gpu_time.is_capturing():
            if not _wait_for_gpus():
                self._problem = f"its GPU had not finished those steps after {_GPU_TIMEOUT:.0f} s"
            gpu_time.read_events()
        self._in_a_pause(self._stop_and_write)
        self._end(self._problem)

    def give_way(self) -> None:
        """Only the thread that started the profiler can stop it. Another's profile displaces it."""
        self._problem = "the program started a profiler of its own, which ended the capture"
        if self.thread == threading.get_ident():
            self.finish(self._problem)

    def abandon(self, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):
            self._stop()
        self._end(f"the capture failed: {type(error).__name__}: {error}"[:_MAX_PROBLEM_LENGTH])

    def _end(self, problem: str | None) -> None:
        self.is_over = True
        lasted_ms = 1000 * (time.monotonic() - self._began)
        more = {"first_step": self.first_step, "lasted_ms": lasted_ms, "problem": problem}
        _native.mark(KERNELS_CAPTURED[0], category=KERNELS_CAPTURED[1], args=self._report | more)


_capture: _Capture | None = None  # the latest


def _attempt(work: Callable[..., None], *args: Any) -> None:
    """A failure ends only the capture. The program's own exceptions, such as Ctrl-C, go on."""
    assert _capture
    try:
        work(*args)
    except BaseException as error:
        _capture.abandon(error)
        if not isinstance(error, Exception) or values.is_the_programs_own(error):
            raise


def note_step() -> None:
    """Call it when a step has begun. With no request, it only reads one word."""
    global _capture
    request, is_running = _native.capture_request(), bool(_capture and not _capture.is_over)
    if not (request or is_running) or gpu_time.is_capturing():  # a graph's capture comes first
        return
    step = _native.step_count() - 1
    if not is_running:
        is_handled = _capture and _capture.request == request
        if is_handled or step < (request >> CAPTURE_STEP_BITS) - 1:
            return
        _capture = _Capture(request)
    elif profiler.State.is_programs:  # on another thread; stopping now would end that profile
        return
    if _capture and _capture.thread == threading.get_ident():
        _attempt(_capture.advance, step)


def _give_way() -> None:
    if _capture and not _capture.is_over:
        _attempt(_capture.give_way)


def _end_at_exit() -> None:
    if _capture and not _capture.is_over and _capture.thread == threading.get_ident():
        _attempt(_capture.finish, "the program ended first")


def _reset_after_fork() -> None:
    global _capture
    _capture = None


def install(feature: Feature) -> None:
    profiler.on_programs_start.append(_give_way)
    os.register_at_fork(after_in_child=_reset_after_fork)
    atexit.register(_end_at_exit)
    declare_inherited_fact(captures_kernels=True)
