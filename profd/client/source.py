"""Hands over the text of the user's own files, as it is when they begin to run.

The daemon decides by `send_source` whether any of it reaches a trace.
"""

import os
import sys

# Bound now: a program's tests may replace them with mocks, which count their calls.
from io import FileIO
from os import stat
from stat import S_ISREG
from time import monotonic_ns

from . import _hooks, values

_LARGEST_FILE = 1 << 20
_INSTALLED = ("/site-packages/", "/dist-packages/")
_NOT_THE_USERS = (
    os.path.dirname(os.__file__) + "/",
    os.path.dirname(os.path.dirname(__file__)) + "/",
    os.path.dirname(sys.executable or "/bin/") + "/",
    "<",
)
_sent: dict[str, tuple[int, int]] = {}  # the time and size of each


def notice_modules() -> None:
    for module in list(sys.modules.values()):
        if type(module) is type(sys):  # a lazy one would load at a touch
            _notice(module.__dict__.get("__file__"))


def notice_code(code: object) -> None:
    _notice(getattr(code, "co_filename", None))


def _notice(path: object) -> None:
    if type(path) is not str or path.startswith(_NOT_THE_USERS):
        return
    try:
        if _is_python(path) and not any(folder in path for folder in _INSTALLED):
            _send(path)
    except Exception as error:
        if values.is_the_programs_own(error):
            raise


def _is_python(path: str) -> bool:
    """Templates and settings files are compiled under their own names too."""
    return path.endswith(".py") or path.rpartition("/")[2] == sys.argv[0].rpartition("/")[2]


def _send(path: str) -> None:
    status = stat(path)
    version = status.st_mtime_ns, status.st_size
    if _sent.get(path) == version or not S_ISREG(status.st_mode):  # reading a pipe would empty it
        return
    _sent[path] = version
    if status.st_size > _LARGEST_FILE:
        _hooks.declare_source(b"")
    elif status.st_size:
        with FileIO(path) as file:
            text = _as_utf8(file.readall())
        _hooks.declare_source(monotonic_ns().to_bytes(8, "little") + path.encode() + b"\0" + text)


def _as_utf8(data: bytes) -> bytes:
    try:
        data.decode()
    except UnicodeDecodeError:
        from importlib.util import decode_source

        return decode_source(data).encode()
    return data
