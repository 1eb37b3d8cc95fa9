"""Runs an integration's code once the program has imported a module, and never imports it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from profd.integrations.patching import Feature

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames


class _Finder:
    """Leaves the finding to the others on sys.meta_path, and wraps the loader that they return."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[ModuleType], None]] = {}  # by the module's name
        self._searching: set[str] = set()  # another finder may ask all the others, as this one does

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._searching:
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        self._searching.add(name)
        try:
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec and isinstance(spec.loader, SourceFileLoader):  # which serves this module alone
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                if callback := self.callbacks.pop(name, None):
                    callback(module)

            loader.exec_module = exec_module
        return spec


_finder = _Finder()


def when_imported(name: str, feature: Feature, install: Callable[[Any], None]) -> None:
    """Has `feature` attempt `install(module)` after the import, or now if that has begun."""
    if module := sys.modules.get(name):
        feature.attempt(install, module)
        return
    _finder.callbacks[name] = lambda module: feature.attempt(install, module)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
