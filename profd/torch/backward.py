"""The backward pass, and each layer's part of it.

Autograd runs its nodes in the reverse of the order in which they were made. So a hook is needed
only where one layer's nodes give way to another's, and no tensor is touched.
"""

import functools
import sys
import threading
from bisect import bisect_right
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch

from profd.client import _native
from profd.torch import communication, gpu_time, layers, steps
from profd.torch.layers import Place
from profd.torch.patching import API, LAYERS, Feature, Span, hide_from_compiler, is_on

_WHOLE = _native.range("backward", category="backward")
_NOT_NUMBERED = 2**63  # nodes that accumulate a gradient run as soon as they can


def _nodes_behind(outputs: Sequence[Any]) -> list[tuple[int, Any]]:
    """With their numbers, in the order in which they will run."""
    firsts = (getattr(each, "grad_fn", None) or getattr(each, "node", None) for each in outputs)
    nodes = list(filter(None, firsts))
    seen, numbered = {None, *nodes}, {}
    for node in nodes:
        if (number := node._sequence_nr()) < _NOT_NUMBERED:
            numbered[number] = node
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)
    return sorted(numbered.items(), reverse=True)


class _Pass:
    def __init__(self, whole: Span | None, keeps_graph: bool) -> None:
        self._whole, self._keeps_graph = whole, keeps_graph
        self._hooks: list[Any] = []
        self._has_ended = False
        self._is_outermost = torch._C._current_graph_task_id() == -1  # a checkpoint's is not
        self._open: dict[int, tuple[Place, ...]] = {}  # by thread: each device has its own

    def hook(self, outputs: Sequence[Any]) -> None:
        numbers, makers = layers.thread.numbers, layers.thread.makers
        nodes = _nodes_behind(outputs) if numbers else []
        current = None
        for number, node in nodes:
            index = bisect_right(numbers, number) - 1
            if (maker := makers[index] if index >= 0 else None) is not current:
                current = maker
                chain = maker.chain if maker else ()
                self._hooks.append(node.register_prehook(functools.partial(self._move_to, chain)))
        if current:
            self._hooks.append(nodes[-1][1].register_hook(functools.partial(self._move_to, ())))

    def _move_to(self, chain: tuple[Place, ...], *gradients: object) -> None:
        if self._has_ended:  # the pass stopped short of this node, and another has reached it
            return
        thread = threading.get_ident()
        before, shared = self._open.get(thread, ()), 0
        self._open[thread] = chain
        for old, new in zip(before, chain, strict=False):
            if old is not new:
                break
            shared += 1
        for place in reversed(before[shared:]):
            place.backward.__exit__(None, None, None)
        for place in chain[shared:]:
            place.backward.__enter__()

    def __enter__(self) -> None:
        if self._whole:
            self._whole.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._has_ended = True
        if self._is_outermost:
            communication.note_backward_end()
        while self._open:
            for place in reversed(self._open.popitem()[1]):
                place.backward.__exit__(kind, None, None)
        if self._whole:
            self._whole.__exit__(kind, error, traceback)
        for hook in self._hooks if self._keeps_graph or kind else ():
            hook.remove()
        self._hooks = []


def _is_being_compiled() -> bool:
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiled_autograd, "compiled_autograd_enabled", False))


def install(feature: Feature) -> None:
    by_layer = Feature("backward ranges of layers")
    by_layer.attempt(layers.follow_nodes)
    hide_from_compiler(_Pass._move_to.__code__, with_callees=True)

    def describe(
        outputs: Sequence[Any], _: object = None, keeps_graph: bool = True, *__: Any, **___: Any
    ) -> Span:
        steps.note_backward()
        span = _Pass(gpu_time.around(_WHOLE, "backward") if is_on(API) else None, keeps_graph)
        if is_on(LAYERS) and not _is_being_compiled():
            by_layer.attempt(span.hook, outputs)
        return span

    feature.patch(torch.autograd, "_engine_run_backward", describe)
