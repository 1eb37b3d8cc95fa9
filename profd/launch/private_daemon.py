"""Runs a daemon for a single command, on a socket that other programs do not look for.

`profctl run` uses one if no daemon is recording, or if the command needs other daemon settings.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from profd import config, control
from profd.errors import Error

_MAX_FOLDER_LENGTH = 70  # of the temporary folder; a socket's whole path has at most 107 bytes
_EXIT_TIMEOUT = 10  # seconds before the daemon is killed; the next one repairs what it leaves
_KILL_TIMEOUT = 0.5  # seconds
_FOLDER_PREFIX = "profd-run-"


def _command(socket: Path, settings: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Returns the daemon's command line, with the settings as flags, and its environment.

    The settings are loaded here, where a relative path still means what the user meant.
    """
    from_environment, _warnings = config.read_environment(os.environ)
    loader = config.Sources(system=False, flags={**from_environment, **settings})
    shown = loader.load(environment={}).shown() | {
        "socket": socket,
        "autostart": True,
        "metrics_address": "",
    }
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PROFD_")}
    if shown["on_finding"]:  # it may hold a secret, and anyone can read a command line
        environment["PROFD_ON_FINDING"] = str(shown.pop("on_finding"))
        environment["_PROFD_HOOK_FOLDER"] = os.getcwd()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in shown.items()]
    return [sys.executable, "-m", "profd.daemon.main", "--user", "--private", *flags], environment


def own_private_sockets() -> list[Path]:
    """Lists the sockets of this user's private daemons, newest first, without connecting."""
    try:
        lines = Path("/proc/net/unix").read_text(errors="replace").splitlines()
    except OSError:
        return []
    paths = {Path(line.split(maxsplit=7)[-1]) for line in lines if f"/{_FOLDER_PREFIX}" in line}
    created = {}
    for path in paths:
        if control.is_own_folder(path.parent):
            with suppress(OSError):  # its command may have just ended
                created[path] = path.lstat().st_mtime_ns
    return sorted(created, key=created.__getitem__, reverse=True)


class PrivateDaemon:
    """Starts a daemon, or raises Error or OSError. Close it when the command has ended.

    The daemon ignores signals, since a scheduler sends them to every process of a job, and the
    command's last moments are the ones that matter. It stops on a line from its stdin. If stdin
    closes instead, as when profctl is killed, it stops after its last client.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.has_own_folder = "output_dir" in settings
        parent = tempfile.gettempdir()
        self._folder = tempfile.mkdtemp(
            prefix=_FOLDER_PREFIX, dir=parent if len(parent) < _MAX_FOLDER_LENGTH else "/tmp"
        )
        self.socket = Path(self._folder) / "profd.sock"
        with ExitStack() as on_failure:
            on_failure.callback(shutil.rmtree, self._folder, ignore_errors=True)
            command, environment = _command(self.socket, settings)
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd="/",
                env=environment,
                start_new_session=True,  # so that Ctrl-Z does not suspend it
            )
            on_failure.callback(self.kill)
            # A sitecustomize of the user's may print first.
            if not any(line.endswith(b"ready\n") for line in self._process.stdout or ()):
                raise Error("the private daemon did not start")
            on_failure.pop_all()

    def resume_if_stopped(self) -> bool:
        """Undoes a SIGSTOP, and returns whether there was one."""
        flags = os.WSTOPPED | os.WNOHANG
        if self._process.poll() is None and os.waitid(os.P_PID, self._process.pid, flags):
            self._process.send_signal(signal.SIGCONT)
            return True
        return False

    def kill(self) -> None:
        """Waits only briefly: a hung disk can keep even a killed process from ending."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_TIMEOUT)

    def close(self) -> None:
        """Has it finish its files and exit."""
        try:
            if self._process.poll() is None:
                self._process.communicate(b"stop\n", _EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.kill()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
