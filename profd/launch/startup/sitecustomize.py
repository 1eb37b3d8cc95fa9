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


try:  # noqa: SIM105
    _connect()
except Exception:
    pass  # the program comes first
_step_aside()
