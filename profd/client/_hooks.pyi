"""The stable-ABI extension that watch.py and its helpers use. It is built from native/hooks.c."""

from collections.abc import Callable
from typing import Any, Final

# For building details, from clients/c/core.h.
DETAIL_ARG: Final[int]
ITEM_TAG_SHIFT: Final[int]

def listen(on_exec: Callable[[Any], None], on_uncaught: Callable[..., None], /) -> None:
    """Installs handlers for the audit events `exec` and `sys.excepthook`, the first time only."""

def catch_fatal_signals(offsets: tuple[int, ...], faulthandlers_signals: int, /) -> None:
    """Has a crash record its thread's stack. watch.py lists the offsets.

    The second argument has a bit for each signal whose handler, if it is Python's, is faulthandler.
    """

def precede_fatal_handlers() -> None:
    """Catches SIGSEGV, SIGBUS and SIGFPE again, ahead of handlers that only report and die."""

def addresses() -> tuple[int, int, int]:
    """Returns the addresses of the interpreter, its first thread state and the current one."""

# These publish a declaration, in the format that `enum profd_declaration` in core.h gives.
def declare_interpreter(json: bytes, /) -> None: ...
def declare_source(path_and_text: bytes, /) -> None: ...
def declare_fact(json: bytes, /) -> None: ...
def frame(caller: int, function: bytes, file: bytes, line: int, /) -> int:
    """Returns the stack that is `caller` plus one frame, or 0 if the table of frames is full."""

def mark_exception(stack: int, details: bytes, /) -> None:
    """Records the mark "uncaught exception"."""

def is_enabled() -> bool:
    """Returns false if PROFD_DISABLE is set."""

def connect() -> None:
    """Tries to connect to the daemon now, rather than at the first event. It never blocks."""
