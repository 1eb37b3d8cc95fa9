"""Repeats profd's ranges to Nsight Systems or VTune. It is loaded only when one is attached."""

from __future__ import annotations

import atexit
import json
import os
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from profd.client import _hooks
from profd.colors import default_color

End = Callable[[], object]
_STEP = -1  # in place of a handle


class Style(NamedTuple):
    name: str
    domain: str
    category: str | None
    color: int


class Tool(Protocol):
    def push(self, style: Style) -> End: ...
    def start(self, style: Style) -> End: ...
    def mark(self, style: Style) -> None: ...


class Nsight:
    def __init__(self) -> None:
        self._nvtx = import_module("nvtx")

    def _arguments(self, style: Style) -> tuple[object, ...]:
        return style.name, 0xFF000000 | style.color, style.domain, style.category

    def push(self, style: Style) -> End:
        self._nvtx.push_range(*self._arguments(style))
        return lambda: self._nvtx.pop_range(style.domain)

    def start(self, style: Style) -> End:
        handle = self._nvtx.start_range(*self._arguments(style))
        return lambda: self._nvtx.end_range(handle)

    def mark(self, style: Style) -> None:
        self._nvtx.mark(*self._arguments(style))


class VTune:
    def __init__(self) -> None:
        self._itt = import_module("ittapi")

    def push(self, style: Style) -> End:
        return self._begin(self._itt.nested_task, style)

    def start(self, style: Style) -> End:
        return self._begin(self._itt.overlapped_task, style)

    def mark(self, style: Style) -> None:
        self.push(style)()

    @staticmethod
    def _begin(kind: Callable[..., Any], style: Style) -> End:
        task = kind(style.name, domain=style.domain)
        task.begin()
        end: End = task.end
        return end


class _Open:
    def __init__(self, ends: list[End]) -> None:
        self.ends, self.has_ended = ends, False

    def end(self) -> None:
        for end in self.ends:
            end()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pushed: list[_Open] = []


class Mirror:
    """profd/client/native/mirror.c calls it. A color of -1 is none."""

    def __init__(self, nsight: bool, vtune: bool) -> None:
        self._kinds: list[Callable[[], Tool]] = [*[Nsight] * nsight, *[VTune] * vtune]
        self._tools: list[Tool] | None = None
        self._open: dict[int, tuple[_Open, bool]] = {}
        self._thread = _Thread()
        os.register_at_fork(after_in_child=self._forget_parents)
        atexit.register(self.end, _STEP)

    def begin(
        self,
        handle: int,
        name: str,
        given_name: str | None,
        domain: str | None,
        category: str | None,
        color: int,
        is_on_thread: bool,
    ) -> None:
        self._pop_ended()
        style = _style(name, given_name, domain, category, color)
        tools = self.load()
        opened = _Open([tool.push(style) if is_on_thread else tool.start(style) for tool in tools])
        self._open[handle] = opened, is_on_thread
        if is_on_thread:
            self._thread.pushed.append(opened)

    def end(self, handle: int) -> None:
        if found := self._open.pop(handle, None):
            opened, is_on_thread = found
            opened.has_ended = True
            if is_on_thread:
                self._pop_ended()
            else:
                opened.end()

    def mark(self, name: str | None, domain: str | None, category: str | None, color: int) -> None:
        for tool in self.load():
            tool.mark(_style(name, name, domain, category, color))

    def step(self, goes_on: bool) -> None:
        self.end(_STEP)
        if goes_on:
            self.begin(_STEP, "step", "step", None, "step", -1, is_on_thread=False)

    def _pop_ended(self) -> None:
        """A tool can end only the innermost, so one that ended out of order waits for its turn."""
        pushed = self._thread.pushed
        while pushed and pushed[-1].has_ended:
            pushed.pop().end()

    def load(self) -> list[Tool]:
        """Not before the first range: nvtx imports NumPy, which a program may want to set up."""
        if self._tools is None:
            tools = []
            for kind in self._kinds:
                try:
                    tools.append(kind())
                except ImportError as error:
                    warning = f"its ranges are not repeated to the attached profiler: {error}"
                    _hooks.declare_fact(
                        json.dumps({"pid": os.getpid(), "warning": warning}).encode()
                    )
            self._tools = tools
        return self._tools

    def _forget_parents(self) -> None:
        self._open, self._thread = {}, _Thread()


def _style(
    name: str | None, given_name: str | None, domain: str | None, category: str | None, color: int
) -> Style:
    color = default_color(given_name or "unnamed") if color < 0 else color
    # In NVTX's default domain, our pops could end the program's own ranges.
    return Style(name or "unnamed", domain or "profd", category or None, color)
