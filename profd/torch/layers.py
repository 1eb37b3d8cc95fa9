"""Each call of a module as an operator."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, TracebackType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from profd.client import _native
from profd.torch import chores, gpu_time, names, steps
from profd.torch.patching import LAYERS, Feature, Span, hide_from_compiler, is_on

_MOST_REMEMBERED = 40_000
_MOST_PLACES = 20_000  # of one module


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[Place, dict[str, int]]] = []  # with how often each part has run
        self.compiled_depth = 0  # a compiler runs modules of its own, such as its graphs
        # Autograd numbers its nodes as a thread makes them. From each of these numbers on, they
        # were made by that place.
        self.numbers: list[int] = []
        self.makers: list[Place | None] = []


thread = _Thread()
_next_node: Callable[[], int] | None = None


def follow_nodes() -> None:
    global _next_node
    _next_node = torch._C._autograd._get_sequence_nr


def _note_maker(place: "Place | None") -> None:
    if _next_node:
        number, numbers, makers = _next_node(), thread.numbers, thread.makers
        if numbers and numbers[-1] == number:
            makers[-1] = place
            return
        if len(numbers) >= _MOST_REMEMBERED:
            del numbers[: _MOST_REMEMBERED // 4], makers[: _MOST_REMEMBERED // 4]
        numbers.append(number)
        makers.append(place)


class Place:
    """A layer under one name and one caller. Every pass there uses the same object."""

    def __init__(
        self, known: names.Known, name: str, caller: "Place | None", args: dict[str, Any]
    ) -> None:
        self.known, self.name, self._is_compiled = known, name, "compiled" in args
        self.chain: tuple[Place, ...] = (*caller.chain, self) if caller else (self,)
        code = getattr(getattr(type(known.module()), "forward", None), "__code__", None)
        self._forward = _native.layer(name, known.type, args, code)
        self.backward = _native.layer(f"{name}.backward", f"{known.type}.backward", None, code)

    def __enter__(self) -> None:
        self._forward.__enter__()
        thread.calls.append((self, {}))
        thread.compiled_depth += self._is_compiled
        _note_maker(self)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        is_failure = kind and kind.__name__ != "_StopRecomputationError"
        self._forward.__exit__(kind if is_failure else None, None, None)
        calls = thread.calls
        del calls[-1:]
        thread.compiled_depth -= self._is_compiled
        _note_maker(calls[-1][0] if calls else None)


def _parameter_count(module: Module) -> int | None:
    """None for a lazy module that has yet to run, and while torch.jit.trace would notice."""
    with contextlib.suppress(ValueError, RuntimeError, TypeError), torch._C.DisableTorchFunction():
        if not torch._C._get_tracing_state() and not any(map(is_lazy, module.parameters())):
            return sum(int(parameter.numel()) for parameter in module.parameters())
    return None


def _name_within_callers(known: names.Known) -> str:
    calls = thread.calls
    for caller, counts in reversed(calls):  # noqa: B007
        if (path := caller.known.path_to(known)) is not None:
            break
    else:
        caller, counts = calls[-1]
        path = caller.known.search_again_for(known) or known.type
    number = counts.get(path, 0)
    counts[path] = number + 1
    return names.numbered(f"{caller.name}.{path}", number)


def _place_of(module: Module, name: str, caller: Place | None, is_compiled: bool) -> Place:
    known = names.known(module)
    if place := known.places.get((name, caller)):
        return place  # type: ignore[no-any-return]
    count = _parameter_count(module)
    args = {"parameters": count, **({"compiled": True} if is_compiled or known.is_compiled else {})}
    place = Place(known, name, caller, args)
    if len(known.places) >= _MOST_PLACES:
        known.places.clear()
    if count is not None:
        known.places[name, caller] = place
    return place


def _describe(module: Module, is_compiled: bool) -> Span | None:
    calls = thread.calls
    if thread.compiled_depth:
        return None
    if calls and not calls[-1][0].known.is_parallel:
        return _place_of(
            module, _name_within_callers(names.known(module)), calls[-1][0], is_compiled
        )
    chores.do_if_due(is_between_layers=not calls)
    steps.note_work()
    if not is_on(LAYERS):
        return None
    name = names.named_as(module).own_name()
    place = _place_of(module, name, calls[-1][0] if calls else None, is_compiled)
    is_model = not calls and bool(module._modules)
    return gpu_time.around(place, name) if is_model else place


def install(feature: Feature) -> None:
    feature.patch(Module, "_call_impl", lambda module, /, *_, **__: _describe(module, False))
    note_part = feature.wrap(lambda *_: None, names.note_part)
    torch.nn.modules.module.register_module_module_registration_hook(note_part)


def install_for_compile(feature: Feature) -> None:
    """A compiled module is a module still. A compiled function, or `Module.compile`, needs more."""
    original = torch.compile

    def compile(*args: Any, **kwargs: Any) -> Any:
        given: Any = args[0] if args else kwargs.get("model")
        module = given.__self__ if isinstance(given, MethodType) else None
        is_call = isinstance(module, Module) and given.__func__ is Module._call_impl
        if is_call and args and hasattr(given, "__wrapped__"):
            args = MethodType(given.__wrapped__, module), *args[1:]
        compiled = original(*args, **kwargs)
        if given is None or compiled is given or not isinstance(compiled, FunctionType):
            return compiled
        if is_call:
            return feature.wrap(compiled, lambda *_, **__: _describe(module, True))
        name = str(getattr(given, "__qualname__", type(given).__name__)).rpartition("<locals>.")[2]
        region = _native.range(name, category="compiled", args={"compiled": True})
        return feature.wrap(compiled, lambda *_, **__: _describe_function(region))

    hide_from_compiler(compile.__code__)
    torch.compile = functools.wraps(original)(compile)


def _describe_function(region: Span) -> Span | None:
    if not thread.calls:
        chores.do_if_due(is_between_layers=True)
        steps.note_work()
    return _compiled(region) if is_on(LAYERS) and not thread.compiled_depth else None


@contextlib.contextmanager
def _compiled(region: Span) -> Iterator[None]:
    with region:
        thread.compiled_depth += 1
        try:
            yield
        finally:
            thread.compiled_depth -= 1
