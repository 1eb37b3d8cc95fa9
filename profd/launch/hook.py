"""Runs the `on_finding` command with none of the daemon's capabilities, and within a time limit.

    python -m profd.launch.hook FOLDER COMMAND...

It is a process of its own, so that the limit holds even if the daemon ends meanwhile. If the
command fails, it exits with a line that says how.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

from profd import memfd

TIME_LIMIT_S = 30
_MAX_QUOTED = 300  # bytes of the command's stderr
_READ_SIZE = 65536
_POLL_S = 0.05
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522  # version 3, with two words for each of three sets


def _drop_capabilities() -> None:
    """Drops every capability, so that not even a child that runs as root can get one back."""
    libc = ctypes.CDLL(None, use_errno=True)
    header, empty_sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    no_new_privileges = map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    # The ambient set is emptied along with the others.
    if libc.prctl(*no_new_privileges) or libc.capset(header, empty_sets):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def run(folder: str, command: list[str], finding: bytes, time_limit: float) -> str | None:
    """Runs the command with the finding on its stdin. Returns how it failed, if it did."""
    # Unlike a pipe, a file cannot block us if the command never reads its input.
    with open(memfd.create(b"finding"), "w+b") as given:
        given.write(finding)
        given.seek(0)
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            return f"cannot run {error.filename or command[0]}: {error.strerror}"
    with process:
        errors = _wait_and_read_stderr(process, time.monotonic() + time_limit)
        if (code := process.poll()) is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return f"it was killed after {time_limit:g} s"
    how = f"it exited with code {code}" if code > 0 else f"it was killed by signal {-code}"
    return (f"{how}: {errors}" if errors else how) if code else None


def _wait_and_read_stderr(process: "subprocess.Popen[bytes]", deadline: float) -> str:
    """Waits until the process exits or the deadline passes, and returns the end of its stderr.

    It does not wait for the pipe to close, since a child of the process may keep that open.
    """
    assert process.stderr
    pipes, text = [process.stderr.fileno()], b""
    while time.monotonic() < deadline:
        has_ended = process.poll() is not None
        for pipe in select.select(pipes, [], [], 0 if has_ended else _POLL_S)[0]:
            data = os.read(pipe, _READ_SIZE)
            pipes, text = pipes if data else [], (text + data)[-_MAX_QUOTED:]
        if has_ended:
            break
    return " ".join(text.decode(errors="replace").split())


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the daemon blocks some
    _drop_capabilities()
    sys.exit(run(sys.argv[1], sys.argv[2:], sys.stdin.buffer.read(), TIME_LIMIT_S))


if __name__ == "__main__":
    main()
