"""Records the exception that ends a thread. The program goes on, and may then wait for it."""

import contextlib
import threading

from profd.client import _native, uncaught
from profd.evidence import THREAD_EXCEPTION

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames


def _record(args: threading.ExceptHookArgs) -> None:
    if isinstance(error := args.exc_value, Exception):
        function, file, line = uncaught.frames_of(error)[-1]
        facts = {"error": type(error).__name__, "message": uncaught.message_of(error)}
        location = {"function": function, "file": file, "line": line}
        _native.mark(THREAD_EXCEPTION[0], category=THREAD_EXCEPTION[1], args=facts | location)


def instrument() -> None:
    original = threading.excepthook

    def excepthook(args: threading.ExceptHookArgs, /) -> None:
        with contextlib.suppress(Exception):
            _record(args)
        original(args)

    threading.excepthook = excepthook
