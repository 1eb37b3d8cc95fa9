"""Makes each Python process under `profctl run` a client, then runs the real sitecustomize.

Any Python may run this, with or without profd installed, so it asks little of the language.
"""

import os
import sys


def _connect() -> None:
    try:
        from profd.client._native import connect
    except Exception:
        import ctypes

        connect = ctypes.CDLL(os.environ["_PROFD_LIBRARY"]).profd_core_connect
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
