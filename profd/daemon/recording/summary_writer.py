"""The daemon's end of the child process that writes summaries, which is profd.summaries.writer."""

import contextlib
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from profd.summaries.jobs import Job, Reply

# How long the process may have a job without using any CPU time.
STALL_SECONDS = 10.0  # before `status` reports it
KILL_SECONDS = 30.0  # before it is killed and replaced


class SummaryWriter:
    """One thread gives it jobs. Any other may call `check` and `kill`, and read `problem`."""

    def __init__(self, daemon_folder: Path) -> None:
        self._folder = daemon_folder
        self._process: subprocess.Popen[bytes] | None = None
        self._progress: tuple[float, float] | None = None  # its CPU time, and when that last rose

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def problem(self) -> str | None:
        waited = self._seconds_stalled()
        return (
            f"their writer has made no progress for {waited:.0f} s"
            if waited > STALL_SECONDS
            else None
        )

    def do(self, job: Job) -> Reply | None:
        """Runs a job. Returns None if the process died, and raises OSError if it cannot start."""
        if self._process and self._process.poll() is not None:
            self.close()
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        self._progress = -1, time.monotonic()
        try:
            pickle.dump(job, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            reply: Reply = pickle.load(process.stdout)
            return reply
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            self.close()
            return None
        finally:
            self._progress = None

    def _start(self) -> "subprocess.Popen[bytes]":
        # The child inherits this mask, so a Ctrl-C that is meant for the daemon does not end it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGHUP])
        command = [sys.executable, "-m", "profd.summaries.writer", str(self._folder)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")

    def _seconds_stalled(self) -> float:
        progress = self._progress
        return time.monotonic() - progress[1] if progress else 0

    def check(self) -> None:
        """Kills the process if it has hung. One that gets any CPU time at all is only slow."""
        process, progress = self._process, self._progress
        if process and progress:
            with contextlib.suppress(psutil.Error):
                used = sum(psutil.Process(process.pid).cpu_times()[:2])
                if used > progress[0] and self._progress is progress:
                    self._progress = used, time.monotonic()
            if self._seconds_stalled() > KILL_SECONDS:
                self.kill()

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Makes the process exit, which frees its memory. The next job starts another."""
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                pass
