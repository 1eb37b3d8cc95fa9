"""Records the backward pass, and each module's part of it.

Autograd runs its nodes in the reverse of the order in which they were made, and the forward pass
noted which module made each. So a hook is needed only on the nodes at the boundaries between
modules, which native/backward.c finds. None of the program's tensors is touched.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch

from profd.client import _native
from profd.evidence import WITHOUT_LAYERS
from profd.integrations.patching import API, LAYERS, Context, Feature, Guard, is_on
from profd.integrations.torch import _layers, completion, gpu_time, layer_period, model_calls, steps
from profd.integrations.torch.feature import TorchFeature
from profd.integrations.torch.gpu_events import Phase

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_BACKWARD = _native.range("backward", category="backward")
_WITHOUT_LAYERS = _native.range("backward", category="backward", domain=WITHOUT_LAYERS)
_PEEK_SYMBOL = "_ZN2at15sequence_number4peekEv"  # at::sequence_number::peek()


class _Thread(threading.local):
    hook_carrier: Any = None
    newest_node = -1  # the highest sequence number in any of the thread's backward passes


_thread = _Thread()


def _hook_carrier() -> Any:
    """Returns this thread's dummy tensor. `_register_hook_dict` takes its hooks from a tensor."""
    if _thread.hook_carrier is None:
        with Guard(torch._C._DisableTorchDispatch()), Guard(torch._C._DisableFuncTorch()):
            _thread.hook_carrier = torch.empty(0, device="cpu")
    return _thread.hook_carrier


class _BackwardPass:
    def __init__(self) -> None:
        self._handles: list[Any] = []  # of the hooks to remove when it ends
        self._tracker = _layers.BackwardTracker()

    def add_hooks(self, outputs: Sequence[Any], consumes_graph: bool) -> None:
        """Hooks the boundaries. `consumes_graph` says that every node will run and be freed."""
        if not _layers.call_stack().node_owner_count:
            return
        # An output is a tensor or a GradientEdge.
        roots = (getattr(each, "grad_fn", None) or getattr(each, "node", None) for each in outputs)
        boundaries = _layers.find_boundaries(filter(None, roots))
        if not boundaries:
            return
        newest_before = _thread.newest_node
        _thread.newest_node = max(newest_before, boundaries[0][0])
        current_owner = None
        with Guard(torch._C.DisableTorchFunction()):
            carrier = _hook_carrier()
            for number, node, owner in boundaries:
                if owner is current_owner:
                    continue
                current_owner = owner
                hook = MethodType(self._tracker, owner) if owner else self._tracker
                # The first way is far cheaper, but its hook cannot be removed. A node that has
                # outlived one pass may outlive any number, and would collect a hook in each.
                if consumes_graph and number > newest_before:
                    carrier._backward_hooks = {0: hook}
                    node._register_hook_dict(carrier)
                else:
                    self._handles.append(node.register_prehook(hook))
        _, last_node, last_owner = boundaries[-1]
        if last_owner:  # its ranges end once the last node has run
            self._handles.append(last_node.register_hook(self._tracker))

    def running(self, whole_pass: Context, is_outermost: bool) -> Iterator[None]:
        with Guard(whole_pass), Guard(self._tracker):
            try:
                yield
            finally:
                if is_outermost:
                    completion.note_backward_end()
                while self._handles:
                    self._handles.pop().remove()


def _uses_compiled_autograd() -> bool:
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiled_autograd, "compiled_autograd_enabled", False))


def _phase_of(outputs: Sequence[Any]) -> Phase:
    """A pass on the CPU is not Phase.BACKWARD, since it cannot show whether the GPU keeps up."""
    with Guard(torch._C.DisableTorchFunction()):
        is_on_gpu = any(getattr(each, "is_cuda", False) for each in outputs)
    return Phase.BACKWARD if is_on_gpu else Phase.LAUNCHING


def _find_node_counter() -> None:
    """The counter is read twice for each module call, so C calls it directly, without pybind11."""
    peek = ctypes.CDLL(torch._C.__file__)[_PEEK_SYMBOL]
    _layers.set_node_counter(ctypes.cast(peek, ctypes.c_void_p).value or 0)


def install(feature: Feature) -> None:
    layer_feature = TorchFeature("backward ranges of layers")
    layer_feature.attempt(_find_node_counter)

    def around(
        outputs: Sequence[Any],
        gradients: object = None,
        keeps_graph: bool = True,
        creates_graph: bool = False,
        inputs: Sequence[Any] = (),
        *_: Any,
        **__: Any,
    ) -> Context:
        steps.note_work(is_backward=True)
        model_calls.note_backward()
        backward = _BackwardPass()
        own_range = _BACKWARD
        if is_on(LAYERS) and not layer_period.in_backward():
            own_range = _WITHOUT_LAYERS
        elif is_on(LAYERS) and not _uses_compiled_autograd():
            began = time.monotonic_ns()
            consumes_graph = not keeps_graph and not inputs
            layer_feature.attempt(backward.add_hooks, outputs, consumes_graph)
            layer_period.add_cost(began)
        if is_on(API):
            whole_pass = gpu_time.timed(own_range, "backward", _phase_of(outputs))
        else:
            whole_pass = nullcontext()
        is_outermost = torch._C._current_graph_task_id() == -1  # a checkpoint runs an inner pass
        return backward.running(whole_pass, is_outermost)

    feature.patch(torch.autograd, "_engine_run_backward", around)
