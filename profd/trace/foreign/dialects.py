"""Rewrites the lines that only MXNet, JAX or torch.profiler would write, in profd's own terms."""

import re

import msgspec

from profd.events import STEP
from profd.gpu_names import (
    COPY,
    CUDA_CALL,
    CUDA_CALLS,
    GPU_ANNOTATION,
    GPU_WAIT,
    KERNEL,
    ON_A_STREAM,
    PROFILER_STEP,
    SET,
)
from profd.kernel_names import short_name
from profd.trace.foreign.parsing import Key, Line

# torch.profiler's categories until 2021, and what they are called now.
_OLD_CATEGORIES = {
    "Kernel": KERNEL,
    "Memcpy": COPY,
    "Memset": SET,
    "Runtime": CUDA_CALL,
    "Operator": "cpu_op",
}
_LAUNCH_FLOWS = ("ac2g", "async_cpu_to_gpu", "async")  # categories, from the newest to the oldest
_CORRELATION = re.compile(rb'"correlation": ?(\d+)')
_PROFILERS_OWN = ("Spans", "Traces", "")  # the pids under which it says when it was recording

Launches = list[tuple[Line, Line]]  # a call on the CPU, and what it had the GPU do


def without_mxnet_duplicates(lines: list[Line]) -> list[Line]:
    """Drops the async range that MXNet writes for each operator, besides the one on a thread."""
    on_threads = {
        (line.name, line.tid) for line in lines if line.ph == "B" and line.cat == "operator"
    }
    return [
        line
        for line in lines
        if not (line.cat == "operator" and line.ph in "be" and (line.name, line.id) in on_threads)
    ]


def rewrite_jax_steps(lines: list[Line]) -> None:
    """Makes steps of the ranges of JAX's StepTraceAnnotation, which have the arg `step_num`."""
    for line in lines:
        if line.ph == "X" and not line.cat and b'"step_num"' in bytes(line.args):
            args = line.decoded_args()
            line.cat = STEP[1]
            line.args = msgspec.Raw(msgspec.json.encode(args | {"step": args.get("step_num")}))


def rewrite_torch_profilers(lines: list[Line]) -> tuple[list[Line], Launches]:
    """Returns the lines without the flows from launches, and the launches instead."""
    ranges = [line for line in lines if line.ph == "X"]
    for line in ranges:
        if line.cat in _OLD_CATEGORIES and b'xternal id"' in bytes(line.args):
            line.cat = _OLD_CATEGORIES[line.cat]
        if (line.name or "").startswith(PROFILER_STEP) and line.cat not in ON_A_STREAM:
            line.cat = STEP[1]
    _shorten_kernel_names([line for line in ranges if line.cat == KERNEL])
    programs = {line.pid for line in ranges if line.cat in CUDA_CALLS}
    programs = programs or {line.pid for line in ranges if line.cat == "cpu_op"}
    if len(programs) == 1:
        _move_to_program(lines, *programs)
    calls = {
        number: line
        for line in ranges
        if line.cat in CUDA_CALLS and (number := _correlation_of(line)) is not None
    }
    on_streams = ((_correlation_of(line), line) for line in ranges if line.cat in ON_A_STREAM)
    launches = [(calls[number], line) for number, line in on_streams if number in calls]
    kept = [
        line
        for line in lines
        if not (line.cat in _LAUNCH_FLOWS and line.ph in "sf" and line.id in calls)
    ]
    # Of two ranges with the same times, the first is the outer.
    return sorted(kept, key=lambda line: line.cat != GPU_ANNOTATION), launches


def _correlation_of(line: Line) -> int | None:
    """The number that a launch shares with its kernels."""
    match = _CORRELATION.search(line.args)
    return int(match[1]) if match else None


def _shorten_kernel_names(kernels: list[Line]) -> None:
    short_names: dict[str | None, str] = {}
    for line in kernels:
        if line.name not in short_names:
            short_names[line.name] = short_name(line.name or "")
            args = line.decoded_args() | {"full_name": line.name}
            line.args = msgspec.Raw(msgspec.json.encode(args))
        line.name = short_names[line.name]


def _move_to_program(lines: list[Line], pid: Key) -> None:
    """torch.profiler draws each GPU as a process. profd draws its streams under the program."""
    for line in lines:
        if line.ph == "X" and line.cat in ON_A_STREAM:
            stream = f"cuda:{line.pid} stream {str(line.tid).removeprefix('stream ')}"
            line.pid, line.tid = pid, f"{stream} waits" if line.cat == GPU_WAIT else stream
        elif line.pid in _PROFILERS_OWN and line.ph != "M":
            line.pid, line.tid = pid, "PyTorch Profiler"
