"""`@profd.range()`. The wrapper is the same kind of function as the one that it wraps."""

from __future__ import annotations

_IS_PROFD_WRAPPER = True  # so that stacks end at the callers of this file

TYPE_CHECKING = False  # spares every traced program the import of typing
if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Callable, Generator
    from typing import Any

    from profd.client._native import range as Range

    Function = Callable[..., Any]
    Recorder = Callable[[], Range]


def decorate(template: Range, function: Any) -> Any:
    import functools
    import inspect

    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(template, function.__func__))
    if isinstance(function, type) or not callable(function):
        return function  # a wrapper would change what it is

    wrap: Callable[[Recorder, Function], Function] = _wrap_function
    if inspect.iscoroutinefunction(function):
        wrap = _wrap_coroutine
    elif inspect.isgeneratorfunction(function):
        wrap = _wrap_generator
    elif inspect.isasyncgenfunction(function):
        wrap = _wrap_async_generator

    name = str(getattr(function, "__qualname__", type(function).__name__))
    # A suspended generator's range would otherwise enclose whatever its consumer does.
    own_track = wrap in (_wrap_generator, _wrap_async_generator)
    code = getattr(inspect.unwrap(function), "__code__", None)
    named = template._copy(name.rpartition("<locals>.")[2], own_track, code)
    return functools.wraps(function)(wrap(named._copy, function))


def _wrap_function(record: Recorder, function: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with record():
            return function(*args, **kwargs)

    return wrapper


def _wrap_coroutine(record: Recorder, function: Function) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with record():
            return await function(*args, **kwargs)

    return wrapper


def _wrap_generator(record: Recorder, function: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with record():
            return (yield from function(*args, **kwargs))

    return wrapper


def _wrap_async_generator(record: Recorder, function: Function) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with record():
            generator = function(*args, **kwargs)
            resumption = _first_resumption(generator)
            while True:
                try:
                    item = await resumption
                except StopAsyncIteration:
                    return
                try:
                    resumption = generator.asend((yield item))
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as error:
                    resumption = generator.athrow(error)

    return wrapper


def _first_resumption(generator: AsyncGenerator[Any, Any]) -> Any:
    """Hides the generator from the event loop, which would close it alongside its wrapper."""
    import sys

    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
