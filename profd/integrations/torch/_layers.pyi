"""The C behind layers.py and backward.py. native/layers.h gives an overview."""

from collections.abc import Callable, Iterable
from typing import Any, final, type_check_only

from typing_extensions import Self

from profd.client._native import range

class ModuleCallSite:
    """A module under one name and one caller. Entering it records a call of the module."""

    def __new__(
        cls, forward: range, backward: range, caller: ModuleCallSite | None, is_compiled: bool, /
    ) -> Self: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: type[BaseException] | None, /, *more: object) -> None: ...

@type_check_only
class CallStack:
    """The module calls that one thread is in."""

    innermost: Any  # a ModuleCallSite, or None
    hidden_depth: int  # how many of the open calls are ones within which no module is recorded
    node_owner_count: int  # 0 if no autograd node of this thread can be traced to a module

    def count_call(self, index: int, path: str, /) -> int:
        """Counts a call of the submodule at `path`, within the open call at `index`.

        Returns how often that submodule had been called there before.
        """

    def predict(
        self, site: ModuleCallSite, module: object, index: int, path: str, number: int, /
    ) -> None:
        """Tells the fast path to expect `site` at this point of the next forward pass.

        It will use `site` if the call is of `module`, and `count_call(index, path)` gives `number`.
        """

@final
class BackwardTracker:
    """An autograd hook that keeps the backward ranges of the running node's modules open.

    Called with a ModuleCallSite, it moves to that module's range, and called without, out of all.
    It acts only while it is entered, and leaving it ends its ranges.
    """

    def __call__(self, /, *site_and_gradients: object) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: type[BaseException] | None, /, *more: object) -> None: ...

def call_stack() -> CallStack:
    """This thread's call stack."""

def install_fast_path(
    wrapper: Callable[..., Any],
    original: Callable[..., Any],
    on_runtime_error: Callable[[Any], None],
    /,
) -> None:
    """Makes predicted calls of `wrapper`, which wraps Module._call_impl, skip its Python code."""

def measure_cost(is_wanted: bool, /) -> int:
    """Starts or stops timing this extension's work for layers. Returns the ns so far."""

def set_node_counter(address: int, /) -> None:
    """Takes the address of a C function that returns the next autograd node's sequence number."""

def find_boundaries(roots: Iterable[Any], /) -> list[tuple[int, Any, ModuleCallSite | None]]:
    """Finds the boundaries between modules in the autograd graph behind the nodes `roots`.

    Returns (sequence number, node, owner), in the order in which backward runs them, for each node
    whose owner differs from the previous node's, and for the last node.
    """
