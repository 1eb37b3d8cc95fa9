"""Names each module by its path in its model, such as `GPT.layers.0.attn`.

A name stays the same from one forward pass to the next, and follows edits to the model. Here a
"model" is a module that is named after its class, and whose submodules are named after it.
layers.py builds the names of ranges from these.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from profd.integrations.torch import _layers
from profd.integrations.torch.layer_period import Iterations
from profd.integrations.torch.model import Model

MIN_CACHE_LIMIT = 8  # entries in a module's caches before layers.py first prunes them
_MAX_NUMBER = 9999  # in a name's `#N`; higher ones share `#many`, which bounds the names
_MAX_FAILED_SEARCHES = 3  # for submodules of one module, since each search walks all of it
_MAX_EDITS = 32  # that are followed in one model, since each renames all its submodules
_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class ModuleInfo:
    """What profd knows of one module. It is not on the module, so copies and pickles lack it."""

    def __init__(self, module: Module) -> None:
        # The callback runs no Python code, in which a Ctrl-C would be swallowed.
        self.module = weakref.ref(module, functools.partial(_infos.pop, id(module)))
        self.is_compiled = _is_compiled(module)
        self.is_parallel = isinstance(module, _PARALLEL)
        self.type = type(_unwrapped(module)).__name__
        self.parent: ModuleInfo | None = None  # the first module that it was made a submodule of
        self.is_indexed = False  # it has `_paths`, or is in another module's
        self.as_model: Model | None = None  # model_calls.py sets it at an outermost call

        # The caches of layers.py, and how large they may grow together before they are pruned.
        self.call_sites: dict[Any, Any] = {}
        self.routes: dict[Any, Any] = {}
        self.cache_limit = MIN_CACHE_LIMIT

        self._paths: dict[ModuleInfo, str] | None = None  # of its submodules, at any depth
        self._list_lengths: list[tuple[ModuleInfo, int]] = []  # of the _LISTS among it and those
        self._model_and_name: tuple[ModuleInfo, str] | None = None
        self._failed_searches = 0
        self._edits = 0

    @functools.cached_property
    def calls(self) -> Iterations:
        """Its calls from outside all modules, for layer_period."""
        return Iterations()

    def path_to(self, submodule: "ModuleInfo") -> str | None:
        """Returns a path such as `layers.0.attn`, or None if that is not a submodule of this."""
        return (self._find_paths() if self._paths is None else self._paths).get(submodule)

    def _find_paths(self) -> dict["ModuleInfo", str]:
        module = self.module()
        submodules = named_modules(_unwrapped(module)) if module is not None else ()
        self._paths = paths = {info_of(each): path for path, each in submodules if path}
        for each in self, *paths:
            each.is_indexed = True
        self._list_lengths = [
            (each, each._length()) for each in (self, *paths) if isinstance(each.module(), _LISTS)
        ]
        return paths

    def search_again_for(self, submodule: "ModuleInfo") -> str | None:
        """As `path_to`, but also finds a submodule that has been added since the last search.

        It stops searching after a few failures, since some modules call a temporary module in
        every forward pass.
        """
        if self._failed_searches >= _MAX_FAILED_SEARCHES:
            return None
        path = self._find_paths().get(submodule)
        if path is None:
            self._failed_searches += 1
        return path

    def standalone_name(self) -> str:
        """Returns the name for a call from outside all modules.

        That is its name in its model, whose own methods, such as generate(), call submodules
        without calling the model. A module that is in no model becomes one.
        """
        for candidate in self._root(), self:
            if not self._model_and_name or self._model_and_name[0].module() is None:
                candidate._become_model()
        assert self._model_and_name
        return self._model_and_name[1]

    def _root(self) -> "ModuleInfo":
        """Returns the outermost parent that is still alive. Parents may form a cycle."""
        chain = [self]
        while (parent := chain[-1].parent) and parent.module() is not None and parent not in chain:
            chain.append(parent)
        return chain[-1]

    @property
    def _is_model(self) -> bool:
        return self._model_and_name is not None and self._model_and_name[0] is self

    def _become_model(self) -> None:
        """Names it after its class, unless it is a model already, and names its submodules."""
        if not self._is_model:
            self._model_and_name = self, numbered(self.type, self._claim_model_number())
        assert self._model_and_name
        paths = {} if self.is_parallel else self._find_paths()
        for submodule, path in paths.items():
            submodule._model_and_name = self, f"{self._model_and_name[1]}.{path}"

    def _claim_model_number(self) -> int:
        """Takes the lowest number that no other live model of its class has."""
        models = _models[self.type]
        for number in itertools.count():
            holder = models.get(number, self)
            if holder is self or holder.module() is None:
                break
        models[number] = self
        return number

    def _length(self) -> int:
        return len(getattr(self.module(), "_modules", ()))

    def resized_lists(self) -> list["ModuleInfo"]:
        """Returns the ModuleLists and Sequentials within it whose length has changed.

        They are polled because no hook reports `insert` or `del`, and torch.compile cannot trace a
        wrapper of those.
        """
        return [each for each, length in self._list_lengths if each._length() != length]

    def contains_any(self, modules: set["ModuleInfo"]) -> bool:
        return self in modules or not modules.isdisjoint(self._paths or ())

    def invalidate(self) -> bool:
        """Forgets the names and parameter counts that an edit may have changed.

        Returns False, and keeps them, if the module has been edited too often.
        """
        self._list_lengths = []
        if self._edits == _MAX_EDITS:
            return False
        for submodule in self._paths or ():
            if submodule._model_and_name and submodule._model_and_name[0] is self:
                submodule._model_and_name = None
        self.call_sites = {}
        self.routes = {}
        self._paths = None
        self._failed_searches = 0
        self._edits += 1
        if self._is_model:
            self._become_model()
        return True


_infos: dict[int, ModuleInfo] = {}  # by the module's id
_edited: set[ModuleInfo] = set()  # since a model was last called
_models: defaultdict[str, dict[int, ModuleInfo]] = defaultdict(dict)  # by type and number


def _is_compiled(module: Module) -> bool:
    """Whether it is torch.compile's wrapper. The class's own module is slow to import."""
    return type(module).__name__ == "OptimizedModule"


def _unwrapped(module: Module) -> Module:
    return module._orig_mod if _is_compiled(module) else module


def named_modules(model: Module) -> Iterator[tuple[str, Module]]:
    """As Module.named_modules(), which a model may override, and which needs hashable modules."""
    seen: set[int] = set()
    stack: list[tuple[str, Module | None]] = [("", model)]
    while stack:
        path, module = stack.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            prefix = f"{path}." if path else ""
            stack += reversed([(f"{prefix}{key}", each) for key, each in module._modules.items()])


def info_of(module: Module) -> ModuleInfo:
    info = _infos.get(id(module))
    if info is None:
        info = _infos[id(module)] = ModuleInfo(module)
    return info


def info_for_naming(module: Module) -> ModuleInfo:
    """As `info_of`, but a compiled model gives the one that it wraps, whose name it shares."""
    return info_of(_unwrapped(module))


def apply_edits(called: ModuleInfo) -> None:
    """Invalidates every module that holds an edited one. Call it before a forward pass."""
    global _edited
    edited, _edited = _edited.union(called.resized_lists()), set()
    if not edited:
        return
    infos = _infos.copy().values()
    invalidated = [each.invalidate() for each in infos if each.contains_any(edited)]
    if any(invalidated):
        for each in infos:
            # These wrappers have a parameter count, but no paths by which to notice the edit.
            if each.is_parallel or each.is_compiled:
                each.call_sites = {}


def note_submodule(parent: Module, name: str, submodule: Module | None) -> None:
    """PyTorch's hook for each assignment of a submodule."""
    parent_info = _infos.get(id(parent))
    # Within a module's call it is not an edit, since some assign one in every forward pass.
    stack = _layers.call_stack()
    if parent_info and parent_info.is_indexed and not (stack.innermost or stack.hidden_depth):
        _edited.add(parent_info)
    is_wrapper = isinstance(parent, _PARALLEL) or _is_compiled(parent)
    if submodule is not None and not is_wrapper:
        info = info_of(submodule)
        if not info.parent or info.parent.module() is None:
            info.parent = info_of(parent)


def numbered(name: str, number: int) -> str:
    """Returns `name` for number 0, and `name#1`, `name#2` and so on for the others."""
    if not number:
        return name
    return f"{name}#{number if number <= _MAX_NUMBER else 'many'}"


def without_wrappers(model: Module) -> Module:
    """Returns the model within the wrappers of torch.compile and of data parallelism."""
    model = _unwrapped(model)
    return _unwrapped(model.module) if isinstance(model, _PARALLEL) else model


def name_model(model: Module) -> None:
    """Names a model and its submodules now, rather than at its first call."""
    info_of(without_wrappers(model)).standalone_name()
