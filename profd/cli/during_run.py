"""Prints the warnings and the watcher's findings about the job of `profctl run`, while it runs."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from profd import control, protocol
from profd.cli.terminal import note
from profd.errors import Error
from profd.text import finding_line

_POLL_S = 1.5


class _NoticePrinter:
    """Prints each warning and finding of one job once."""

    def __init__(self, job: str, began: float) -> None:
        self._job, self._began = job, began
        self._printed: set[object] = set()
        self.is_over = threading.Event()

    def _print(self, key: object, text: str) -> None:
        if key not in self._printed and not self.is_over.is_set():
            self._printed.add(key)
            note(text)

    def print_findings(self, daemon: control.Daemon) -> None:
        findings = daemon.ask(protocol.ListFindings(), control.QUICK_TIMEOUT)["findings"]
        for each in sorted(findings, key=lambda each: each["reported_at"]):
            if each["evidence"]["job"] == self._job and each["reported_at"] >= self._began:
                self._print((each["id"], each["reported_at"]), finding_line(each))

    def print_warnings(self, daemon: control.Daemon) -> None:
        """Prints which parts of --torch or --asgi do not work, once for all the ranks."""
        for client in daemon.ask(protocol.Status(), control.QUICK_TIMEOUT)["clients"]:
            for warning in client["warnings"] if client["job"] == self._job else ():
                if not warning.startswith("PROFD_"):  # `run` has checked those variables itself
                    self._print(warning, warning)


def _follow(socket: Path, printer: _NoticePrinter, has_watcher: bool, is_private: bool) -> None:
    polls = 0
    while not printer.is_over.wait(_POLL_S):
        polls += 1
        # A new connection each time, since the daemon may be restarted.
        with contextlib.suppress(Error), control.Daemon(socket) as daemon:
            # Warnings come as a job starts, so they are asked for less and less often. A private
            # daemon logs them to the same stderr.
            if polls.bit_count() == 1 and not is_private:
                printer.print_warnings(daemon)
            if has_watcher:
                printer.print_findings(daemon)


@contextlib.contextmanager
def printing_notices(
    socket: Path, job: str, began: float, has_watcher: bool, is_private: bool
) -> Iterator[None]:
    """Polls the daemon on a thread while the block runs.

    `began` is the job's start, in Unix seconds.
    """
    printer = _NoticePrinter(job, began)
    thread = threading.Thread(target=_follow, args=(socket, printer, has_watcher, is_private))
    thread.daemon = True
    # The thread inherits this mask, so that every signal goes to the one that relays them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(RuntimeError):  # at a limit on threads
        thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        printer.is_over.set()
