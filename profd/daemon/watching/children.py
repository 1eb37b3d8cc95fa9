"""Runs one of profd's modules as a child of the daemon, without holding up the event loop."""

import subprocess
import sys
from collections.abc import Mapping

import anyio

from profd.errors import Error


async def run_module(
    words: list[str], text: bytes, environment: Mapping[str, str], outlives: bool = False
) -> None:
    """Runs `python -m WORDS` with `text` on stdin, and waits for it to exit.

    If the child fails, this raises Error with the last line of its stderr. If the caller is
    cancelled, the child is killed, unless `outlives` is set.
    """

    def start() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-m", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=environment,
            cwd="/",
            start_new_session=True,  # so that a Ctrl-C for the daemon does not reach it
        )

    try:
        process = await anyio.to_thread.run_sync(start)
    except OSError as error:
        raise Error(f"it did not start: {error.strerror}") from None
    try:
        _, errors = await anyio.to_thread.run_sync(
            process.communicate, text, abandon_on_cancel=True
        )
    finally:
        if not outlives:
            process.kill()
    if process.returncode:
        lines = errors.decode(errors="replace").strip().splitlines()
        raise Error(lines[-1] if lines else f"it ended with status {process.returncode}")
