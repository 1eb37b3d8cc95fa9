"""Sends, receives and collectives, seen in the dispatcher, where DDP's own calls pass too."""

import atexit
import contextlib
import functools
import os
import sys
import time
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from profd.client import _native
from profd.torch import gpu_time
from profd.torch.patching import COMMUNICATION, Feature, Span, hide_from_compiler, is_on

_IS_PROFD_WRAPPER = True  # so that call sites are those of its callers

# c10d's name for each, and ours.
_OPERATIONS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "gather_": "gather",
    "scatter_": "scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "monitored_barrier_": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
_SETTLING, _LONGEST_EXIT, _LONGEST_FAILING_EXIT = 0.02, 60, 1


class _Launch(NamedTuple):
    handle: int
    is_queued: bool  # on a GPU, as by NCCL, whose work counts as done once it is queued
    is_async: bool
    interval: gpu_time.Interval | None
    at: int
    is_in_backward: bool


@dataclass
class _Calls:
    counts: Counter[tuple[Any, ...]] = field(default_factory=Counter)  # alike on all ranks
    unordered: set[tuple[str, int]] = field(default_factory=set)  # tags received from anyone
    awaited: dict[int, tuple[_Launch, Any]] = field(default_factory=dict)  # by the id of their work
    with_callbacks: set[int] = field(default_factory=set)  # handles
    until_backward_ends: list[_Launch] = field(default_factory=list)
    just_launched: Any = None  # keeps the work's Python object until the program has it too
    library: Any = None


_calls = _Calls()


def _bytes_in(tensors: Any) -> int:
    if isinstance(tensors, list | tuple):
        return sum(map(_bytes_in, tensors))
    if tensors.is_sparse:
        return _bytes_in([tensors._indices(), tensors._values()])
    return int(tensors.numel() * tensors.element_size())


def _first(tensors: Any) -> Any:
    """Among nested lists, some of which may be empty."""
    if not isinstance(tensors, list | tuple):
        return tensors
    return next((each for each in map(_first, tensors) if each is not None), None)


def _is_queued(tensor: Any, group: Any) -> bool:
    return (
        getattr(tensor, "is_cuda", False) and "gloo" not in group._get_backend(tensor.device).name()
    )


def _global_rank(group: Any, rank: int) -> int:
    with contextlib.suppress(ValueError, RuntimeError):  # the group is not torch.distributed's
        return int(dist.get_global_rank(group, rank))
    return rank


def _name_of(group: Any) -> str:
    with contextlib.suppress(RuntimeError):
        return str(group.group_name)
    return ""


def _launch(name: str, given: dict[str, Any]) -> _Launch | None:
    """It counts even while the switch is off, so that ranks go on agreeing."""
    let_go()
    tensors = [
        value
        for argument, value in given.items()
        if argument.startswith(("input", "tensor", "output"))
    ]
    if getattr(_first(tensors), "is_meta", False):  # it reaches no other rank
        return None
    group = dist.ProcessGroup.unbox(given["process_group"])
    args: dict[str, Any] = {"group": _name_of(group), "group_size": group.size()}
    key: tuple[Any, ...] = (args["group"],)
    if "tag" in given:
        own, peer = group.rank(), given.get("dst", given.get("src"))
        key += (own, peer) if name == "send" else (peer, own)
        key += (given["tag"],)
        args |= {"peer": None if peer is None else _global_rank(group, peer), "tag": given["tag"]}
        if peer is None:
            _calls.unordered.add((args["group"], given["tag"]))
    elif "root_rank" in given:
        args["peer"] = _global_rank(group, given["root_rank"])
    args["sequence"] = _calls.counts[key]
    _calls.counts[key] += 1
    if not is_on(COMMUNICATION):
        return None

    inputs = next((given[argument] for argument in given if argument.startswith("input")), None)
    has_inputs = inputs is not None and not (isinstance(inputs, list) and not inputs)
    args["bytes"] = 0 if name == "barrier" else _bytes_in(inputs if has_inputs else tensors[0])
    flow: dict[str, Any] = {}
    if "tag" in given and (name == "send" or (args["group"], given["tag"]) not in _calls.unordered):
        flow["flow_out" if name == "send" else "flow_in"] = " ".join(
            map(str, (*key, args["sequence"]))
        )
    is_queued = _is_queued(_first(tensors), group)
    interval = gpu_time.begin(name, args) if is_queued else None
    handle = _native.start_range(name, category="communication", args=args, **flow)
    return _Launch(
        handle,
        is_queued,
        given.get("async_op", True),
        interval,
        time.monotonic_ns(),
        torch._C._current_graph_task_id() != -1,
    )


def _end(handle: int, timed: str, at: int | None = None, error: type | None = None) -> None:
    failure = {"error": error.__name__} if error else {}
    _native.end_range_with(handle, {"timed": timed, **failure}, at or 0)


def _on_done(handle: int, future: Any) -> None:
    """On one of the backend's threads."""
    try:
        future.value()
    except Exception as error:
        _end(handle, "completion", error=type(error))
    else:
        _end(handle, "completion")
    _calls.with_callbacks.discard(handle)


def _future_of(work: Any) -> Any:
    with contextlib.suppress(RuntimeError):
        return work and work.get_future()
    return None


def _follow(launch: _Launch, result: Any) -> None:
    """NCCL's future gets no callback, which would make one of the program's streams wait."""
    boxed = result[-1] if isinstance(result, tuple) else result
    work = None if boxed is None else dist.Work.unbox(boxed)
    if launch.is_queued and (not launch.interval or (work is None and launch.is_async)):
        _give_up(launch)
    elif work is None:  # it is done, or it ran on the caller's own stream
        _finish(launch, "completion")
    elif not launch.is_queued and (future := _future_of(work)):
        _calls.with_callbacks.add(launch.handle)
        future.add_done_callback(functools.partial(_on_done, launch.handle))
    else:  # waiting for it ourselves would hang the program's own wait
        forget = functools.partial(_on_released, id(work))
        _calls.awaited[id(work)] = launch, weakref.ref(work, forget)
        _calls.just_launched = work


def _finish(launch: _Launch, timed: str) -> None:
    """Now; or on a GPU, once the current stream has got this far."""
    if launch.interval:
        launch.interval.on_end = lambda at: _end(
            launch.handle, timed if at else "launch", at or launch.at
        )
        gpu_time.finish(launch.interval)
    else:
        _end(launch.handle, timed)


def _give_up(launch: _Launch, error: type | None = None) -> None:
    _end(launch.handle, "launch", None if error else launch.at, error)
    if launch.interval:
        gpu_time.abandon(launch.interval)


def _on_released(key: int, _: object) -> None:
    if found := _calls.awaited.pop(key, None):
        if found[0].interval and found[0].is_in_backward:  # as DDP's, which C++ waits for
            _calls.until_backward_ends.append(found[0])
        else:
            _give_up(found[0])


def let_go() -> None:
    _calls.just_launched = None


def note_backward_end() -> None:
    let_go()
    while _calls.until_backward_ends:
        _finish(_calls.until_backward_ends.pop(0), "wait")


class _Waiting:
    def __init__(self, work: Any) -> None:
        self._key = id(work)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if found := _calls.awaited.pop(self._key, None):
            if kind:
                _give_up(found[0], kind)
            else:
                _finish(found[0], "wait")
        let_go()


def _describe_wait(work: Any, /, *_: Any, **__: Any) -> Span | None:
    return _Waiting(work) if id(work) in _calls.awaited else None


def _kernel(operation: Any, name: str, feature: Feature) -> Any:
    arguments = [argument.name for argument in operation._schema.arguments]
    own_key = torch._C.DispatchKey.BackendSelect

    def kernel(keys: Any, *args: Any) -> Any:
        launch = feature.attempt(_launch, name, dict(zip(arguments, args, strict=False)))
        try:
            result = operation.redispatch(keys.remove(own_key), *args)
        except BaseException as error:
            if launch:
                _give_up(launch, type(error))
            raise
        if launch:
            feature.attempt(_follow, launch, result)
        return result

    hide_from_compiler(kernel.__code__, with_callees=True)
    return kernel


def _let_callbacks_finish() -> None:
    """A backend's thread that wants the GIL once Python has begun to end aborts the process."""
    patience = _LONGEST_FAILING_EXIT if hasattr(sys, "last_value") else _LONGEST_EXIT
    deadline = time.monotonic() + patience
    while _calls.with_callbacks and time.monotonic() < deadline:
        time.sleep(_SETTLING)
    if _calls.counts:
        time.sleep(_SETTLING)  # the callback's own thread has yet to let go of it


def install(feature: Feature) -> None:
    if not dist.is_available():
        return
    feature.patch(dist.Work, "wait", _describe_wait)
    _calls.library = torch.library.Library("c10d", "IMPL")
    for own_name, name in _OPERATIONS.items():
        if operation := getattr(torch.ops.c10d, own_name, None):
            kernel = _kernel(operation.default, name, feature)
            _calls.library.impl(own_name, kernel, "BackendSelect", with_keyset=True)
    os.register_at_fork(after_in_child=_calls.with_callbacks.clear)
    atexit.register(_let_callbacks_finish)
