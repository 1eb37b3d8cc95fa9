"""Records each call of a module, and of a compiled function, as a range.

This is the slow path, which names a call and finds its ModuleCallSite. Once a forward pass repeats
the previous one, native/fast_path.c records the calls inside the model without coming here.
"""

import contextlib
import functools
import inspect
import time
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from profd.client import _native
from profd.evidence import WITHOUT_LAYERS
from profd.integrations.patching import LAYERS, Context, Feature, Guard, is_on
from profd.integrations.torch import (
    _layers,
    compiler,
    evaluation,
    gpu_time,
    layer_period,
    model_calls,
    names,
    periodic,
    steps,
)
from profd.integrations.torch.model import Arguments, Model
from profd.integrations.torch.names import ModuleInfo

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_MAX_CALL_SITES = 16_000  # that are cached for one module, to bound memory


class ModuleCallSite(_layers.ModuleCallSite):
    """A module under one name and one caller, with what is needed to name the modules it calls."""

    __slots__ = ("__weakref__", "chain", "info", "key", "name", "without_layers")
    chain: "tuple[ModuleCallSite, ...]"  # its callers, the outermost first, and then itself
    info: ModuleInfo
    key: "tuple[str, ModuleCallSite | None, bool]"  # in `info.call_sites`
    name: str
    without_layers: Context  # the range of a call whose layers are left out, if it has no caller

    @classmethod
    def create(
        cls, info: ModuleInfo, name: str, caller: "ModuleCallSite | None", args: dict[str, Any]
    ) -> "ModuleCallSite":
        forward_method = getattr(type(info.module()), "forward", None)
        code = None  # a compiled or scripted module has no `forward` of its own
        if isinstance(forward_method, FunctionType) and forward_method is not Module.forward:
            code = getattr(inspect.unwrap(forward_method), "__code__", None)
        forward = _native.named_op(name, info.type, args, code)
        backward = _native.named_op(f"{name}.backward", f"{info.type}.backward", None, code)
        is_compiled = "compiled" in args
        site = cls(forward, backward, caller, is_compiled)
        site.info = info
        site.name = name
        site.key = name, caller, is_compiled
        if not caller:
            site.without_layers = _native.named_op(name, info.type, args, code, WITHOUT_LAYERS)
        site.chain = (*caller.chain, site) if caller else (site,)
        return site

    def may_recur(self) -> bool:
        """False if it or a caller has gone, as a slice of a Sequential has after its one call."""
        return all(
            each.info.module() is not None and each.info.call_sites.get(each.key) is each
            for each in self.chain
        )


class _Route(NamedTuple):
    """How a module is named when a given call site calls it."""

    parent_index: int  # in the call stack, of the innermost caller that it is a submodule of
    path: str  # from that module to this one
    sites: dict[tuple[int, bool], ModuleCallSite]  # by its earlier calls there, and `is_compiled`


def _parameter_count(module: Module) -> int | None:
    """Returns None for a lazy module that has not run, and while torch.jit.trace is recording."""
    no_overrides = torch._C.DisableTorchFunction()  # the program must not see these tensor calls
    with contextlib.suppress(ValueError, RuntimeError, TypeError), Guard(no_overrides):
        parameters = {
            id(each): each
            for _, submodule in names.named_modules(module)
            for each in submodule._parameters.values()
            if each is not None
        }.values()
        if not torch._C._get_tracing_state() and not any(map(is_lazy, parameters)):
            return sum(int(parameter.numel()) for parameter in parameters)
    return None


def _prune_caches(info: ModuleInfo) -> None:
    """Drops the call sites that cannot recur, so that temporary callers do not leak."""
    kept = {key: site for key, site in info.call_sites.copy().items() if site.may_recur()}
    info.call_sites = kept if len(kept) < _MAX_CALL_SITES else {}
    info.routes = {}
    info.cache_limit = 2 * len(info.call_sites) + names.MIN_CACHE_LIMIT


def _call_site_of(
    module: Module, name: str, caller: ModuleCallSite | None, is_compiled: bool
) -> ModuleCallSite:
    info = names.info_of(module)
    is_compiled = is_compiled or info.is_compiled
    site: ModuleCallSite | None = info.call_sites.get((name, caller, is_compiled))
    if site:
        return site
    count = _parameter_count(module)
    args: dict[str, Any] = {"parameters": count}
    if is_compiled:
        args["compiled"] = True
    site = ModuleCallSite.create(info, name, caller, args)
    if len(info.call_sites) + len(info.routes) > info.cache_limit:
        _prune_caches(info)
    if count is not None:  # otherwise the next call counts again
        info.call_sites[site.key] = site
    return site


def _find_route(info: ModuleInfo, callers: tuple[ModuleCallSite, ...]) -> _Route:
    for index, caller in reversed(list(enumerate(callers))):
        if (path := caller.info.path_to(info)) is not None:
            route = info.routes[callers[-1]] = _Route(index, path, {})
            return route
    # Either it has just been added, or it belongs to no caller and is named after its class.
    path = callers[-1].info.search_again_for(info) or info.type
    return _Route(len(callers) - 1, path, {})


def _around_module(
    module: Module, arguments: Arguments, is_compiled: bool = False
) -> Context | None:
    stack = _layers.call_stack()
    if stack.hidden_depth:
        return None
    caller: ModuleCallSite | None = stack.innermost
    if not caller:
        steps.note_work()
        model_calls.note_module(module, arguments)
        return evaluation.around_call(_around_outermost(module, is_compiled))
    began = time.monotonic_ns()
    site = _inner_site(module, stack, caller, is_compiled)
    layer_period.add_cost(began)
    return site


def _inner_site(
    module: Module, stack: "_layers.CallStack", caller: ModuleCallSite, is_compiled: bool
) -> ModuleCallSite:
    if caller.info.is_parallel:  # such as DistributedDataParallel, which is no part of names
        return _model_site(module, caller, is_compiled)
    info = names.info_of(module)
    parent_index, path, sites = info.routes.get(caller) or _find_route(info, caller.chain)
    number = stack.count_call(parent_index, path)
    if site := sites.get((number, is_compiled)):
        if not is_compiled:  # a compiled call never takes the fast path
            stack.predict(site, module, parent_index, path, number)
        return site
    name = names.numbered(f"{caller.chain[parent_index].name}.{path}", number)
    site = _call_site_of(module, name, caller, is_compiled)
    if site.key in info.call_sites and number < _MAX_CALL_SITES:
        sites[number, is_compiled] = site
    return site


def _model_site(
    module: Module, parallel_wrapper: ModuleCallSite | None, is_compiled: bool
) -> ModuleCallSite:
    model = names.info_for_naming(module)
    names.apply_edits(model)
    return _call_site_of(module, model.standalone_name(), parallel_wrapper, is_compiled)


def _around_outermost(module: Module, is_compiled: bool) -> Context | None:
    """A model's own call is recorded in every step, but not one that a checkpoint repeats."""
    periodic.run_if_due(is_between_layers=True)
    is_repeat = torch._C._current_graph_task_id() != -1
    is_recorded = is_on(LAYERS) and (not is_repeat or layer_period.in_backward())
    if not is_recorded or not module._modules:
        gpu_time.note_launches()
    if not is_recorded:
        return _hiding_modules(contextlib.nullcontext())
    site = _model_site(module, None, is_compiled)
    if not module._modules:
        return site
    context: Context = site
    if not (is_repeat or is_compiled or site.info.is_compiled):
        context = layer_period.in_call(site.info.calls, site, _hiding_modules(site.without_layers))
    return gpu_time.timed(context, site.name)


def install(feature: Feature) -> None:
    """Patches the call of every module."""
    original = Module._call_impl
    feature.patch(
        Module,
        "_call_impl",
        lambda module, /, *args, **kwargs: _around_module(module, (args, kwargs)),
    )
    on_runtime_error = compiler.skip_with_callees(feature.on_runtime_error)
    _layers.install_fast_path(Module._call_impl, original, on_runtime_error)
    # Wrapping an empty function gives the hook a wrapper's protection.
    hook = feature.wrap(lambda *_: None, names.note_submodule)
    torch.nn.modules.module.register_module_module_registration_hook(hook)


def install_for_compile(feature: Feature) -> None:
    """Patches torch.compile, to record compiled functions and the results of `Module.compile`.

    `torch.compile(module)` needs nothing more, since it returns a module.
    """
    original = torch.compile

    def compile(*args: Any, **kwargs: Any) -> Any:
        given: Any = args[0] if args else kwargs.get("model")
        module = given.__self__ if isinstance(given, MethodType) else None
        method = given.__func__ if isinstance(module, Module) else None
        if method is Module._call_impl and args and hasattr(given, "__wrapped__"):
            # Module.compile() passes profd's wrapper. Compile PyTorch's own method instead.
            args = MethodType(given.__wrapped__, module), *args[1:]
        compiled = original(*args, **kwargs)
        if given is None or compiled is given or not isinstance(compiled, FunctionType):
            return compiled
        if method in (Module.__call__, Module._call_impl):
            return feature.wrap(
                compiled, lambda *args, **kwargs: _around_module(module, (args, kwargs), True)
            )
        qualified_name = str(getattr(given, "__qualname__", type(given).__name__))
        name = qualified_name.rpartition("<locals>.")[2]
        region = _native.range(name, category="compiled", args={"compiled": True})
        model = Model(name)
        return feature.wrap(
            compiled,
            lambda *args, **kwargs: _around_compiled_function(region, model, (args, kwargs)),
        )

    torch.compile = functools.wraps(original)(compiler.skip(compile))


def _around_compiled_function(
    region: Context, model: Model, arguments: Arguments
) -> Context | None:
    stack = _layers.call_stack()
    if stack.hidden_depth:
        return None
    if not stack.innermost:
        periodic.run_if_due(is_between_layers=True)
        steps.note_work()
        gpu_time.note_launches()
        model_calls.note_function(model, arguments)
    return evaluation.around_call(_hiding_modules(region) if is_on(LAYERS) else None)


def _hiding_modules(context: Context) -> Iterator[None]:
    """Enters `context`, and keeps the modules that are called within it from being recorded."""
    stack = _layers.call_stack()
    with Guard(context):
        stack.hidden_depth += 1
        try:
            yield
        finally:
            stack.hidden_depth -= 1
