"""Publishes the program's version, interpreter offsets, source files and crash to the daemon.

`profctl run` also loads this into Pythons that lack profd, under another package name (see
launch/startup/sitecustomize.py). So this module and those that it imports must use only relative
imports and the standard library, and no extension but _hooks.
"""

import sys

from . import _hooks, interpreter, source, uncaught, values

# The offsets that native/fatal_signals.c walks a stack by, in its order.
_OFFSETS_FOR_A_CRASH = (
    *("thread_link", "thread_frame", "frame_previous", "frame_code", "frame_instruction"),
    *("code_type", "code_bytecode", "code_name", "code_file"),
)


def _catch_crashes(offsets: dict[str, int]) -> None:
    faulthandler = sys.modules.get("faulthandler")
    faulthandlers_signals = 0
    if faulthandler and faulthandler.is_enabled():
        signals = __import__("_signal")  # importing `signal` would slow every start
        unhandled = (n for n in range(1, 32) if not callable(signals.getsignal(n)))
        faulthandlers_signals = sum(1 << number for number in unhandled)
    walk = tuple(offsets.get(name, 0) for name in _OFFSETS_FOR_A_CRASH)
    _hooks.catch_fatal_signals(walk, faulthandlers_signals)


def _declare_python_version() -> None:
    """Declares the version with pid 0, which makes the fact hold for forked children too."""
    version = sys.version.split()[0].encode()
    _hooks.declare_fact(b'{"pid":0,"versions":{"python":"%b"}}' % version)


def start(task_hints: dict[str, int]) -> None:
    """Publishes what is known now, and installs an audit hook for the rest."""
    if not _hooks.is_enabled():
        return
    try:
        _declare_python_version()
        offsets = interpreter.describe(task_hints)
        _hooks.declare_interpreter(repr(offsets).replace("'", '"').encode())  # without json
        if "thread_frame" in offsets:
            _catch_crashes(offsets)
        _hooks.listen(source.publish_file_of, uncaught.record)
        source.publish_loaded_modules()
    except Exception as error:  # the program's own audit hook may forbid any of this
        if values.is_the_programs_own(error):
            raise
