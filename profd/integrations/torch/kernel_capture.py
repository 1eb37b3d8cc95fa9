"""Captures the kernels of a few steps with PyTorch's profiler, when the daemon asks for them.

The profiler warms up for one step, and then records only the GPU's activity, so that operators run
as they always do. Everything happens between steps, on the thread that takes them.
profd/daemon/recording/kernel_capture.py is the other side.
"""

import atexit
import contextlib
import enum
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from profd.client import _native, tools, values
from profd.client._layout import CAPTURE_STEP_BITS
from profd.evidence import CAPTURING_KERNELS, KERNELS_CAPTURED
from profd.integrations.patching import OPS, Feature, Guard, declare_inherited_fact, is_on
from profd.integrations.torch import devices, gpu_time, kernel_records, profiler

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MAX_SECONDS = 20  # after which no more steps are begun, since the records stay in memory
_GPU_TIMEOUT = 30  # seconds to wait for the GPU to finish the steps
_BRIEF_GPU_TIMEOUT = 2  # the same, if the capture is cut short
_POLL_PERIOD = 0.0005  # seconds
_MAX_PROBLEM_LENGTH = 300  # characters
_PAUSE = _native.range("pause to capture kernels", category="profd")
_DISPLACED = "the program started a profiler of its own, which ended the capture"
_NO_KERNELS = (
    "torch.profiler gave no kernels: another tool may be using CUPTI, or the driver may restrict "
    "profiling. The job's stderr may say more"
)


def _is_in_backward() -> bool:
    """The profiler's state belongs to a thread, and autograd restores that after each node."""
    return bool(torch._C._current_graph_task_id() != -1)


def _has_overflowed() -> bool:
    """Older versions of PyTorch cannot tell."""
    return bool(getattr(profiler.bindings, "_is_kineto_stopped", bool)())


def _why_impossible() -> str | None:
    is_injected = os.environ.get("CUDA_INJECTION64_PATH")
    if is_injected or tools.other_nvtx_tool(os.environ.get("NVTX_INJECTION64_PATH")):
        return "it runs under Nsight Systems or a like tool, which has its kernels already"
    if devices.current() is None:
        return "it has not used a GPU"
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return f"PyTorch {torch.__version__} was built without a profiler for its GPUs"
    if _is_in_backward():
        return "its optimizer runs within backward; call profd.step() at the top of its loop"
    if is_on(OPS):
        return "profile_ops is using PyTorch's profiler; turn that off with `profctl config`"
    if not profiler.is_free():
        return "it is running a profiler of its own; try again when that has ended"
    return None


def _wait_for_gpus(timeout: float) -> bool:
    """Returns whether they finished. A device's synchronize() could wait for ever, as for a receive
    that a later step is to match.
    """
    deadline = time.monotonic() + timeout
    streams = [torch.cuda.current_stream(device) for device in devices.in_use()]
    while not all(stream.query() for stream in streams):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_PERIOD)
    return True


class _Stage(enum.Enum):
    ASKED = enum.auto()
    WARMING_UP = enum.auto()
    RECORDING = enum.auto()
    OVER = enum.auto()


class _Capture:
    """One request, from when the profiler warms up until the report is made."""

    def __init__(self, request: int) -> None:
        self.request = request
        self.thread = threading.get_ident()
        self.stage = _Stage.ASKED
        self._first_step, self._wanted = divmod(request, 1 << CAPTURE_STEP_BITS)
        self._began = self._recording_since = time.monotonic()
        self._is_displaced = False  # by a profile on another thread
        self._report: dict[str, Any] = {"steps": 0, "kernels": 0, "lost": 0, "paused_ms": 0.0}
        self._arguments = profiler.config("KINETO"), {torch.profiler.ProfilerActivity.CUDA}

    def advance(self, step: int) -> None:
        """Call it when a step has begun."""
        if self.stage is _Stage.ASKED:
            self._warm_up()
        elif _native.capture_request() != self.request:
            self.finish("the capture was cancelled")
        elif self._is_displaced:
            self.finish(_DISPLACED)
        elif self.stage is _Stage.RECORDING:
            self._count(step)
        elif step >= self._first_step:
            self._first_step, self._recording_since = step, time.monotonic()
            with Guard(self._pausing()):
                profiler.bindings._enable_profiler(*self._arguments)
                self.stage = _Stage.RECORDING
            self._mark(CAPTURING_KERNELS)

    def _warm_up(self) -> None:
        if problem := _why_impossible():
            self._end(problem)
            return
        with Guard(self._pausing()):
            self.stage, profiler.State.is_reserved = _Stage.WARMING_UP, True
            profiler.bindings._prepare_profiler(*self._arguments)

    def _count(self, step: int) -> None:
        self._report["steps"] = step - self._first_step
        if _has_overflowed():
            self.finish("the profiler's buffers were full, so later kernels are missing")
        elif self._report["steps"] >= self._wanted:
            self.finish(None)
        elif time.monotonic() - self._recording_since > _MAX_SECONDS:
            self.finish(f"it stopped early, since a capture lasts at most {_MAX_SECONDS} s")

    def _pausing(self) -> Iterator[None]:
        began = time.monotonic()
        with Guard(_PAUSE):
            yield
        self._report["paused_ms"] += 1000 * (time.monotonic() - began)

    def _stop(self) -> Any:
        """Returns the profiler's result."""
        stage, self.stage, profiler.State.is_reserved = self.stage, _Stage.OVER, False
        if stage is _Stage.WARMING_UP:  # it can be stopped only once it has started
            profiler.bindings._enable_profiler(*self._arguments)
        return profiler.bindings._disable_profiler()

    def finish(self, problem: str | None) -> None:
        """A wait for the GPU that ends is no part of the pause, since that does the job's work."""
        if self.stage is _Stage.RECORDING and not gpu_time.is_capturing():
            timeout = _BRIEF_GPU_TIMEOUT if problem else _GPU_TIMEOUT
            if not _wait_for_gpus(timeout):
                self._report["paused_ms"] += 1000 * timeout
                problem = problem or f"its GPU had not finished those steps after {timeout} s"
            gpu_time.read_events()
        with Guard(self._pausing()):
            written = kernel_records.write(self._stop().events(), self._first_step)
        self._report |= {"kernels": written.kernels, "lost": written.lost}
        self._end(problem or written.problem or (None if written.kernels else _NO_KERNELS))

    def give_way(self) -> None:
        """Only the thread that started the profiler can stop it."""
        self._is_displaced = True
        if self.thread == threading.get_ident():
            self.finish(_DISPLACED)

    def abandon(self, error: BaseException) -> None:
        if self.stage in (_Stage.WARMING_UP, _Stage.RECORDING):
            with contextlib.suppress(Exception):
                self._stop()
        self._end(f"the capture failed: {type(error).__name__}: {error}"[:_MAX_PROBLEM_LENGTH])

    def _end(self, problem: str | None) -> None:
        self.stage = _Stage.OVER
        lasted_ms = 1000 * (time.monotonic() - self._began)
        self._mark(KERNELS_CAPTURED, **self._report, lasted_ms=lasted_ms, problem=problem)

    def _mark(self, label: tuple[str, str], **more: Any) -> None:
        args = {"request": self.request, "first_step": self._first_step, **more}
        _native.mark(label[0], category=label[1], args=args)


_capture: _Capture | None = None  # the latest


def _running() -> _Capture | None:
    return _capture if _capture and _capture.stage is not _Stage.OVER else None


def _attempt(capture: _Capture, work: Callable[..., None], *args: Any) -> None:
    """A failure ends only the capture. The program's own exceptions, such as Ctrl-C, go on."""
    try:
        work(*args)
    except BaseException as error:
        capture.abandon(error)
        if not isinstance(error, Exception) or values.is_the_programs_own(error):
            raise


def note_step() -> None:
    """Call it when a step has begun. With no request, it only reads one word."""
    global _capture
    request, running = _native.capture_request(), _running()
    if not (request or running) or gpu_time.is_capturing():  # a graph's capture comes first
        return
    step = _native.step_count() - 1
    with Guard(profiler.State.lock):
        if not running:
            is_new = not _capture or _capture.request != request
            if is_new and step >= (request >> CAPTURE_STEP_BITS) - 1:
                _capture = _Capture(request)
                _attempt(_capture, _capture.advance, step)
        # Stopping would end a profile that the program has since begun on another thread.
        elif not profiler.State.is_programs and _can_control(running):
            _attempt(running, running.advance, step)


def _can_control(capture: _Capture) -> bool:
    return capture.thread == threading.get_ident() and not _is_in_backward()


def _give_way() -> None:
    if running := _running():
        _attempt(running, running.give_way)


def _end_at_exit() -> None:
    if (running := _running()) and _can_control(running):
        _attempt(running, running.finish, "the program ended first")


def _reset_after_fork() -> None:
    global _capture
    _capture = None


def install(feature: Feature) -> None:
    profiler.on_programs_start.append(_give_way)
    os.register_at_fork(after_in_child=_reset_after_fork)
    atexit.register(_end_at_exit)
    declare_inherited_fact(captures_kernels=True)
