"""Tells the daemon of the program's code: its interpreter, its source, and what ended it.

`profctl run` also loads this into a Python that lacks profd, under another package's name. So it
and its helpers import one another only relatively.
"""

from . import _hooks, interpreter, source, uncaught, values


def start(task_hints: dict[str, int]) -> None:
    if not _hooks.is_enabled():
        return
    try:
        _hooks.declare_interpreter(interpreter.describe(task_hints))
        _hooks.listen(source.notice_code, uncaught.record)
        source.notice_modules()
    except Exception as error:  # the program's own audit hook may forbid any of this
        if values.is_the_programs_own(error):
            raise
