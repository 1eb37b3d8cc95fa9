"""Records each compilation by torch.compile, with its reason, and hits of the recompile limit.

Dynamo's `_compile` handles one function. It finds why the function's earlier versions do not fit,
checks the limit, and then compiles. The results of the first two are taken as they pass.
"""

import contextlib
import inspect
import re
import threading
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch

from profd.client import _native
from profd.integrations.compilation import Function, end_range
from profd.integrations.imports import when_imported
from profd.integrations.patching import API, Context, Feature, is_on
from profd.integrations.torch import compiler
from profd.integrations.torch.feature import TorchFeature

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MAX_REASON_LENGTH = 200  # characters
_MAX_REMEMBERED = 4096  # functions, since a program may generate code for ever
# A reason begins with the id of the version that does not fit, and may end in a long comment.
_REASON_EXTRAS = re.compile(r"^\d+/\d+: |\s+# .*")


class _Compilation:
    """One call of dynamo's `_compile`."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.reason: str | None = None
        self.span: _native.range | None = None

    def running(self) -> Iterator[None]:
        outer, _thread.compilation = _thread.compilation, self
        try:
            yield
        finally:
            _thread.compilation = outer
            if self.span:
                end_range(self.span)


class _Thread(threading.local):
    compilation: _Compilation | None = None


_thread = _Thread()
_functions: dict[int | None, Function] = {}  # by dynamo's id, to name their backward passes


def _unwrapped_code(code: CodeType, variables: Mapping[str, Any]) -> CodeType:
    """Looks through a wrapper, whose name would be the same for every function that it wraps."""
    if code.co_filename.endswith("_dynamo/external_utils.py"):  # as for PyTorch's own modules
        function = variables.get("fn")
        if isinstance(function, torch.nn.Module):
            function = type(function).forward
    else:  # perhaps a decorator of a module's `forward`
        function = getattr(type(variables.get("self")), "forward", None)
        if getattr(function, "__code__", None) is not code:
            return code
    if inspect.isfunction(function) or inspect.ismethod(function):
        return getattr(inspect.unwrap(function), "__code__", code)
    return code


def _around_compile(
    code: CodeType, _: object, variables: Mapping[str, Any], *__: Any, **___: Any
) -> Context | None:
    if not is_on(API):
        return None
    return _Compilation(Function.of_code(_unwrapped_code(code, variables), "torch")).running()


def _note_reasons(reasons: list[str], *_: Any, **__: Any) -> None:
    """Keeps the first reason, which is about the most recently used compiled version."""
    if _thread.compilation and reasons:
        first_line = reasons[0].strip().partition("\n")[0]
        _thread.compilation.reason = _REASON_EXTRAS.sub("", first_line)[:_MAX_REASON_LENGTH]


def _note_limit_check(result: tuple[bool, str], *_: Any, **__: Any) -> None:
    if not (compilation := _thread.compilation):
        return
    function = compilation.function
    is_exceeded, setting = result
    if is_exceeded:
        function.mark_recompile_limit(getattr(torch._dynamo.config, setting), compilation.reason)
    elif not compilation.span:
        compilation.span = function.begin_range()
        function.mark_compilation(compilation.reason)
        if len(_functions) >= _MAX_REMEMBERED:
            _functions.clear()
        _functions[_dynamo_function_id()] = function


def _dynamo_function_id() -> int | None:
    """Returns the id of the function whose forward or backward is being compiled."""
    return getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", None)


def _patch_dynamo(convert_frame: Any) -> None:
    # These are plain Features, whose wrappers are not turned off while the compiler runs.
    framework = f"PyTorch {torch.__version__}"
    ranges = Feature("compilation ranges", framework)
    reasons = Feature("reasons for recompilation", framework)

    def either(name: str, older_name: str) -> str:
        return older_name if hasattr(convert_frame, older_name) else name

    check_limit = either("exceeds_recompile_limit", "exceeds_cache_size_limit")
    ranges.patch(convert_frame, check_limit, on_result=_note_limit_check)
    ranges.patch(convert_frame, "_compile", _around_compile)
    find_reasons = either(
        "get_and_maybe_log_recompilation_reasons", "get_and_maybe_log_recompilation_reason"
    )
    reasons.attempt(lambda: reasons.patch(convert_frame, find_reasons, on_result=_note_reasons))


def _begin_backward() -> _native.range | None:
    function = _functions.get(_dynamo_function_id())
    return function.begin_range("backward") if function and is_on(API) else None


def _patch_backward(runtime_wrappers: Any, feature: Feature) -> None:
    """A backward pass is compiled when it first runs. It belongs to its forward's compilation."""
    original = runtime_wrappers.track_graph_compiling

    # Dynamo is still looking for frames to compile if compiled code has called backward.
    end = compiler.skip_with_callees(end_range)

    @compiler.skip_with_callees
    def begin() -> _native.range | None:
        return None if _thread.compilation else feature.attempt(_begin_backward)

    @contextlib.contextmanager
    @compiler.skip
    def track_graph_compiling(*args: Any, **kwargs: Any) -> Iterator[None]:
        span = begin()
        try:
            with original(*args, **kwargs):
                yield
        finally:
            if span:
                end(span)

    runtime_wrappers.track_graph_compiling = track_graph_compiling


def install(feature: Feature) -> None:
    when_imported("torch._dynamo.convert_frame", feature, _patch_dynamo)
    backward = TorchFeature("compilation ranges for backward")
    when_imported(
        "torch._functorch._aot_autograd.runtime_wrappers",
        backward,
        lambda module: _patch_backward(module, backward),
    )
