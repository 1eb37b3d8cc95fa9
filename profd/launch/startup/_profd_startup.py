"""Makes this Python process a client. sitecustomize.py calls it, under `profctl run`.

Any Python 3 may run this file, with or without profd installed, so it must avoid newer syntax.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The name under which profd/client is imported where the profd package is not installed.
_STANDALONE_PACKAGE = "_profd_client"
_DECLARE_FACT = 3  # PROFD_DECLARE_FACT in clients/c/core.h


def _load_c_library(path: str) -> "Any":
    """Loads it, and declares Python's version as profd/client/watch.py does."""
    import ctypes

    class Text(ctypes.Structure):  # profd_text
        _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))

    library = ctypes.CDLL(path)
    fact = ('{"pid":0,"versions":{"python":"' + sys.version.split()[0] + '"}}').encode()
    library.profd_core_declare(_DECLARE_FACT, Text(fact, len(fact)))
    return library


def _load_standalone_client() -> "Any":
    """Loads a client from profctl's own installation, and returns its function that connects.

    This is for a Python that lacks profd. CPython 3.10 and later, with the GIL, can load the part
    of the client that provides Python stacks. Any other gets only the C library.
    """
    library = os.environ["_PROFD_LIBRARY"]
    if sys.implementation.name != "cpython" or sys.hexversion < 0x030A0000 or "t" in sys.abiflags:
        return _load_c_library(library).profd_core_connect
    package = sys.modules[_STANDALONE_PACKAGE] = type(sys)(_STANDALONE_PACKAGE)
    package.__path__ = [os.path.dirname(library)]
    __import__(_STANDALONE_PACKAGE + ".watch")
    package.watch.start({})
    return package._hooks.connect


def _connect() -> None:
    try:
        __import__("profd")
    except Exception:
        connect = _load_standalone_client()
    else:  # an older profd has no _hooks, and has connect() in _native
        client = sys.modules["profd.client"]
        connect = getattr(client, "_hooks", client._native).connect
    connect()
    os.register_at_fork(after_in_child=connect)


class _LaunchersProfd:
    """Finds profctl's own copy of profd, for a Python that has none."""

    def __init__(self) -> None:
        self._client = os.path.dirname(os.environ["_PROFD_LIBRARY"])

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "profd":
            return None
        from importlib import machinery, util

        if not os.path.exists(self._client + "/_native" + machinery.EXTENSION_SUFFIXES[0]):
            return None  # that copy was not built for this version of Python
        return util.spec_from_file_location(name, os.path.dirname(self._client) + "/__init__.py")


def _install_command() -> str:
    """The command that gives this Python the same profd as profctl's, from where that came."""
    import glob
    import json
    import shlex

    packages = os.path.dirname(os.path.dirname(os.path.dirname(os.environ["_PROFD_LIBRARY"])))
    source = "profd"
    for path in glob.glob(glob.escape(packages) + "/profd-*.dist-info/direct_url.json"):
        with open(path) as file:
            origin = json.load(file)
        source = ("git+" if "vcs_info" in origin else "") + origin["url"]
    return shlex.quote(sys.executable) + " -m pip install " + shlex.quote(source)


def _instrument_for_flag(name: str) -> None:
    """Starts the integration that --torch or --asgi asks for, or tells the daemon why it cannot."""
    try:
        module = "profd.torch" if name == "torch" else "profd.integrations." + name
        __import__(module, fromlist=["instrument"]).instrument()
    except Exception as error:
        import json

        if isinstance(error, ImportError) and (error.name or "profd").startswith("profd"):
            why = " needs this version of profd installed in Python " + sys.version.split()[0]
            why += " (" + str(error)[:200] + "). To mend that: " + _install_command()
        else:
            why = " could not start: " + type(error).__name__ + ": " + str(error)[:200]
        fact = {"pid": os.getpid(), "warning": "--" + name + why}
        for package in ("profd.client", _STANDALONE_PACKAGE):
            hooks = sys.modules.get(package + "._hooks")
            if hasattr(hooks, "declare_fact") and hooks:
                hooks.declare_fact(json.dumps(fact).encode())
                return


def _instrument_if_possible(integration: str) -> None:
    import contextlib

    # No flag asked for this integration, so its absence is not worth a warning.
    with contextlib.suppress(Exception):
        __import__("profd.integrations." + integration, fromlist=["instrument"]).instrument()


class _ImportHook:
    """Instruments a framework right after the program imports it, and then removes itself.

    The other finders on sys.meta_path do the finding. This only wraps the loader that they return.
    """

    def __init__(self, framework: str, instrument: "Any") -> None:
        self._framework = framework
        self._instrument = instrument

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != self._framework:
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        loader = getattr(spec, "loader", None)  # type: Any
        if type(loader).__name__ == "SourceFileLoader":

            def exec_module(module: "Any") -> None:
                del loader.exec_module
                loader.exec_module(module)
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
                self._instrument(self._framework)

            loader.exec_module = exec_module
        return spec


def _when_imported(name: str, instrument: "Any") -> None:
    if name in sys.modules:
        instrument(name)
    else:
        sys.meta_path.insert(0, _ImportHook(name, instrument))


def _instrument_server(_: str) -> None:
    _instrument_for_flag("asgi")
    _instrument_if_possible("event_loop")


def start() -> None:
    if os.environ.get("_PROFD_TORCH"):
        sys.meta_path.insert(0, _ImportHook("torch", _instrument_for_flag))
    if os.environ.get("_PROFD_ASGI"):
        for name in "uvicorn", "hypercorn":
            sys.meta_path.insert(0, _ImportHook(name, _instrument_server))
    sys.meta_path.insert(0, _ImportHook("jax", _instrument_if_possible))
    _connect()
    if "profd" in sys.modules:  # profctl's own profd is not loaded just for these integrations
        for name in "multiprocessing", "threading":
            _when_imported(name, _instrument_if_possible)
        for name in "asyncio", "uvloop":
            _when_imported(name, lambda _: _instrument_if_possible("event_loop"))
    else:  # first, or a folder named profd beside the script would be taken for the package
        sys.meta_path.insert(0, _LaunchersProfd())
