"""Prints the watcher's findings about the job of `profctl run`, while it runs."""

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


def _print_findings(socket: Path, job: str, began: float, is_over: threading.Event) -> None:
    printed = set()
    while not is_over.wait(_POLL_S):
        # A new connection each time, since the daemon may be restarted.
        with contextlib.suppress(Error), control.Daemon(socket) as daemon:
            findings = daemon.ask(protocol.ListFindings(), control.QUICK_TIMEOUT)["findings"]
            for each in sorted(findings, key=lambda each: each["reported_at"]):
                key = each["id"], each["reported_at"]
                is_news = key not in printed and each["reported_at"] >= began
                if each["evidence"]["job"] == job and is_news and not is_over.is_set():
                    printed.add(key)
                    note(finding_line(each))


@contextlib.contextmanager
def printing_findings(socket: Path, job: str, began: float) -> Iterator[None]:
    """`began` is the job's start, in Unix seconds."""
    is_over = threading.Event()
    thread = threading.Thread(target=_print_findings, args=(socket, job, began, is_over))
    thread.daemon = True
    # The thread inherits this mask, so that every signal goes to the one that relays them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(RuntimeError):  # at a limit on threads
        thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        is_over.set()
