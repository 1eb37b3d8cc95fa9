"""Records JAX's compilations, through the listeners of jax.monitoring.

JAX reports three stages: it traces a function, lowers it, and compiles it. Any of them may be the
last, or be skipped because its result is cached, so each is a range. Only the third makes a mark.
"""

import functools
import inspect
import re
import sys
import threading
from types import CodeType, FrameType

import jax

from profd.client import _native
from profd.integrations.compilation import Function, end_range
from profd.integrations.patching import API, Feature, is_on

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

# By JAX's event, which it reports as a scalar when a stage begins, and as a duration when it ends.
_STAGES = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}
_WRAPPED_NAME = re.compile(r"\w+\((.*)\)")  # the later stages say `jit(name)`
_MAX_FRAMES_SEARCHED = 8  # from a listener up to the part of JAX that is tracing a function
_MAX_REMEMBERED = 4096  # functions, since a program may make up names for ever


class _Thread(threading.local):
    depth = 0  # of the open stages, since tracing one function may trace or compile others
    span: _native.range | None = None  # of the outermost


_thread = _Thread()
_traced: dict[str, Function] = {}  # the latest with each of JAX's names, which are not qualified


def _find_traced_function(name: str) -> Function:
    """A listener gets only a name, so this takes the function from the frame that is tracing it."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_MAX_FRAMES_SEARCHED):
        if frame is None:
            break
        if "fun" in frame.f_code.co_varnames:
            function = frame.f_locals.get("fun")
            while isinstance(function, functools.partial):
                function = function.func
            if inspect.isfunction(function) or inspect.ismethod(function):
                code = getattr(inspect.unwrap(function), "__code__", None)
                if function.__name__ == name and isinstance(code, CodeType):
                    return Function.of_code(code, "jax", function.__qualname__)
            break
        frame = frame.f_back
    return Function(name, "jax")


def _function_in(stage: str, name: str) -> Function:
    if stage == "trace":
        if len(_traced) >= _MAX_REMEMBERED:
            _traced.clear()
        function = _traced[name] = _find_traced_function(name)
        return function
    if match := _WRAPPED_NAME.fullmatch(name):
        name = match[1]
    return _traced.get(name) or Function(name, "jax")


def _begin(stage: str, name: str) -> None:
    _thread.depth += 1
    if _thread.depth == 1 and is_on(API):
        function = _function_in(stage, name)
        _thread.span = function.begin_range(stage)
        if stage == "compile":
            function.mark_compilation()


def _end() -> None:
    _thread.depth = max(_thread.depth - 1, 0)
    if not _thread.depth and _thread.span:
        span, _thread.span = _thread.span, None
        end_range(span)


def install(feature: Feature) -> None:
    def on_scalar(event: str, *_: object, fun_name: object = "?", **__: object) -> None:
        if event in _STAGES:
            feature.attempt(_begin, _STAGES[event], str(fun_name))

    def on_duration(event: str, *_: object, **__: object) -> None:
        if event in _STAGES:
            _end()  # even if the feature has failed, so that no range stays open

    jax.monitoring.register_event_duration_secs_listener(on_duration)
    jax.monitoring.register_scalar_listener(on_scalar)
