"""Patches a framework's functions so that a fault in profd never reaches the program.

An integration is a set of `Feature`s, each of which wraps some of the framework's functions. If a
feature's own code fails, that feature turns itself off and `profctl status` shows a warning, while
the program and the other features carry on. This module imports no framework.
"""

import functools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from profd.client import _hooks, _native, values
from profd.client._layout import SETTING_BITS
from profd.integrations._guard import Guard as Guard

T = TypeVar("T")
# What a Guard takes: a context manager, such as a range, or a generator that yields once.
Context = AbstractContextManager[Any, Any] | Iterator[None]
# Gets a call's arguments, and returns the context to run the call in, if any.
Around = Callable[..., Context | None]
# Gets a call's result, followed by its arguments.
OnResult = Callable[..., None]

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MAX_REASON_LENGTH = 300  # characters of an exception in a warning
_MAX_VERSION_LENGTH = 64  # characters; the daemon ignores a longer one

# The flags for `is_on`.
LAYERS = SETTING_BITS["profile_layers"]
OPS = SETTING_BITS["profile_ops"]
MEMORY = SETTING_BITS["profile_memory"]
API = SETTING_BITS["profile_api"]
COMMUNICATION = SETTING_BITS["profile_communication"]

# The environment variables that set each flag. The first that is set and not empty counts.
_VARIABLES = {
    LAYERS: ("PROFD_PROFILE_LAYERS", "PROFD_PROFILE_SYMBOLIC"),
    OPS: ("PROFD_PROFILE_OPS", "PROFD_PROFILE_IMPERATIVE"),
    MEMORY: ("PROFD_PROFILE_MEMORY",),
    API: ("PROFD_PROFILE_API",),
    COMMUNICATION: ("PROFD_PROFILE_COMMUNICATION",),
}


def _is_on_in_environment(flag: int) -> bool:
    for variable in _VARIABLES[flag]:
        if text := os.environ.get(variable):
            return text.strip().lower() not in ("false", "no", "off", "0")
    return flag != OPS  # the only one that is off by default


_ENVIRONMENT_FLAGS = sum(filter(_is_on_in_environment, _VARIABLES))


def is_on(flag: int) -> bool:
    """Whether a setting is on for this process. Until a daemon says, the environment decides."""
    return bool((_native.settings() or _ENVIRONMENT_FLAGS) & flag)


def declare_fact(**fact: str | int) -> None:
    """Tells the daemon this process's `title`, its `rank`, a `gpu` that it uses, or a `warning`.

    Each process sends a fact only once, so it is cheap to repeat the call.
    """
    _declare_once(os.getpid(), **fact)


@functools.cache
def _declare_once(pid: int, **fact: str | int) -> None:
    _hooks.declare_fact(json.dumps({"pid": pid, **fact}).encode())


def declare_inherited_fact(**fact: object) -> None:
    """Tells the daemon something that holds for this process, and for those that it forks."""
    _hooks.declare_fact(json.dumps({"pid": 0, **fact}).encode())


def declare_versions(**versions: str | None) -> None:
    """Tells the daemon the versions of software in this process."""
    known = {name: str(text)[:_MAX_VERSION_LENGTH] for name, text in versions.items() if text}
    declare_inherited_fact(versions=known)


def _no_context(*_: Any, **__: Any) -> None:
    return None


class Feature:
    """One part of an integration. Its first failure turns it off, and never reaches the program.

    Its warning reads "no `name` with `framework`: ...", so `framework` should include the version.
    """

    def __init__(self, name: str, framework: str) -> None:
        self.name = name
        self.framework = framework
        self.works = True

    def attempt(self, work: Callable[..., T], *args: Any) -> T | None:
        """Returns `work(*args)`, or None if that fails or the feature has failed before."""
        if self.works:
            try:
                return work(*args)
            except Exception as error:
                self._fail(error)
        return None

    def patch(
        self, owner: Any, name: str, around: Around = _no_context, on_result: OnResult | None = None
    ) -> None:
        """Replaces the function `name` of a class or module with its `wrap`."""
        setattr(owner, name, self.wrap(getattr(owner, name), around, on_result))

    def wrap(
        self, original: Callable[..., T], around: Around, on_result: OnResult | None = None
    ) -> Callable[..., T]:
        """Returns a function that calls `original` in the context that `around` gives for the call.

        A failure of `around` or `on_result` turns the feature off. The context's own code is not
        protected, so it should use `attempt` for whatever may fail. The result of `original`, or
        its exception, reaches the program unchanged.
        """
        is_tracing, compiler_state = self.compiler_checks()

        def feature() -> Feature:
            """torch.compile in 2.4 can trace a wrapper only if its closure holds only functions."""
            return self

        def wrapper(*args: Any, **kwargs: Any) -> T:
            if is_tracing() or compiler_state() is not None or not feature().works:
                return original(*args, **kwargs)
            context = None
            try:
                context = around(*args, **kwargs)
            except Exception as error:
                feature()._fail(error)
            try:
                if context is None:
                    result = original(*args, **kwargs)
                else:
                    with Guard(context):
                        result = original(*args, **kwargs)
            except RuntimeError as error:
                feature().on_runtime_error(error)
                raise
            if on_result:
                feature().attempt(functools.partial(on_result, result, *args, **kwargs))
            return result

        return functools.update_wrapper(wrapper, original)

    def compiler_checks(self) -> tuple[Callable[[], bool], Callable[[], object]]:
        """Override this if the framework compiles Python code, in which wrappers must do nothing.

        The first function says whether the compiler is tracing the caller. The second returns None
        unless compiled code is running.
        """
        return lambda: False, lambda: None

    @staticmethod
    def on_runtime_error(error: RuntimeError) -> None:
        """Override this to see each RuntimeError that a wrapped call raises. It must not fail."""

    def _fail(self, error: Exception) -> None:
        if values.is_the_programs_own(error):  # its signal handler raised it within our code
            raise error
        if isinstance(error, RecursionError):  # the program is about to get its own
            return
        self.works = False
        reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]
        declare_fact(warning=f"no {self.name} with {self.framework}: {reason}")
