"""Makes each Python process under `profctl run` a client, then runs the real sitecustomize.

Any Python may run this, with or without profd installed, so it asks little of the language.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BORROWED = "_profd_client"


def _borrow_client() -> "Any":
    """For a Python that lacks profd: the part of it that suits every CPython from 3.10 on."""
    library = os.environ["_PROFD_LIBRARY"]
    if sys.implementation.name != "cpython" or sys.hexversion < 0x030A0000 or "t" in sys.abiflags:
        import ctypes

        return ctypes.CDLL(library).profd_core_connect
    package = sys.modules[_BORROWED] = type(sys)(_BORROWED)
    package.__path__ = [os.path.dirname(library)]
    __import__(_BORROWED + ".watch")
    package.watch.start({})
    return package._hooks.connect


def _connect() -> None:
    try:
        __import__("profd")
    except Exception:
        connect = _borrow_client()
    else:  # a profd from before there was a sampler has it in _native
        client = sys.modules["profd.client"]
        connect = getattr(client, "_hooks", client._native).connect
    connect()
    os.register_at_fork(after_in_child=connect)


def _borrow_package() -> None:
    """For a Python that lacks profd, but is of the version that profd was built for."""
    from importlib import machinery, util

    client = os.path.dirname(os.environ["_PROFD_LIBRARY"])
    if os.path.exists(client + "/_native" + machinery.EXTENSION_SUFFIXES[0]):
        spec = util.spec_from_file_location("profd", os.path.dirname(client) + "/__init__.py")
        assert spec and spec.loader
        sys.modules["profd"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["profd"])


def _instrument_torch() -> None:
    try:
        if "profd" not in sys.modules:
            _borrow_package()
        __import__("profd.torch").torch.instrument()
    except Exception as error:
        import json

        why = "--torch needs this version of profd installed in " + sys.executable
        fact = {"pid": os.getpid(), "warning": why + ": " + str(error)[:200]}
        for package in ("profd.client", _BORROWED):
            hooks = sys.modules.get(package + "._hooks")
            if hasattr(hooks, "declare_fact") and hooks:
                hooks.declare_fact(json.dumps(fact).encode())
                return


class _TorchWatcher:
    """Finds nothing itself, and leaves no trace once the program has imported torch."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        loader = getattr(spec, "loader", None)  # type: Any
        if type(loader).__name__ == "SourceFileLoader":

            def exec_module(module: "Any") -> None:
                del loader.exec_module
                loader.exec_module(module)
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
                _instrument_torch()

            loader.exec_module = exec_module
        return spec


def _step_aside() -> None:
    """Leaves sys.path and sys.modules as they would have been without this file."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)  # the import in progress expects one


try:
    if os.environ.get("_PROFD_TORCH"):
        sys.meta_path.insert(0, _TorchWatcher())
    _connect()
except Exception:
    pass  # the program comes first
_step_aside()
