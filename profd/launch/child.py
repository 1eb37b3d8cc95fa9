"""Running a command so that it behaves as if the shell had run it."""

import contextlib
import os
import signal
import sys
from collections.abc import Mapping
from typing import NoReturn

from profd.errors import Error

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
_SI_KERNEL = 0x80


class CannotRun(Error):
    def __init__(self, program: str, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError)
        super().__init__(
            f"cannot run {program}: {'command not found' if missing else error.strerror}"
        )
        self.exit_code = 127 if missing else 126


def run(command: list[str], environment: Mapping[str, str]) -> int:
    """Its exit code, or minus the signal that killed it."""
    awaited = _PASSED_ON | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        try:
            restored = [signal.SIGPIPE, signal.SIGXFSZ]  # Python ignores these; programs do not
            pid = os.posix_spawnp(
                command[0], command, environment, setsigmask=mask, setsigdef=restored
            )
        except OSError as error:
            raise CannotRun(command[0], error) from None
        while not (result := os.waitpid(pid, os.WNOHANG))[0]:
            received = signal.sigwaitinfo(awaited)
            if received.si_signo != signal.SIGCHLD and not _reached_child_too(received, pid):
                os.kill(pid, received.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass  # these were meant for the command
        return os.waitstatus_to_exitcode(result[1])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reached_child_too(received: signal.struct_siginfo, pid: int) -> bool:
    """The terminal sends Ctrl-C to the whole group, and a second one often means "quit now"."""
    from_keyboard = received.si_signo in (signal.SIGINT, signal.SIGQUIT)
    return from_keyboard and received.si_code == _SI_KERNEL and os.getpgid(pid) == os.getpgrp()


def exit_like(code: int) -> NoReturn:
    """A shell stops a loop only if the command died of SIGINT, not if it exited with 130."""
    if -code == signal.SIGINT:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(code if code >= 0 else 128 - code)
