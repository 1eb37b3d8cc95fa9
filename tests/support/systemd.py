"""A real systemd of the test's own."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil

from tests.support.host import BIN, until
from tests.support.traces import require
from tests.support.users import PYTHON_FOLDERS, require_root

_UNSET = dict.fromkeys(["PROFD_SOCKET", "PROFD_OUTPUT_DIR", "PROFD_GPU_PERIOD", "PYTHONPATH"])


def _own_cgroup():
    mounts = [
        each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"
    ]
    require(mounts, "cgroup2")
    line = next(
        line
        for line in Path("/proc/self/cgroup").read_text().splitlines()
        if line.startswith("0::")
    )
    return Path(mounts[0] + line[3:])


class Systemd:
    def __init__(self, host):
        require_root()
        require(Path("/usr/lib/systemd/systemd").exists(), "systemd")
        self.host = host
        self._cgroup = _own_cgroup() / host.root.name
        self._cgroup.mkdir()
        script = Path(__file__).with_name("private-systemd.sh")
        self._boot = host.spawn("bash", script, self._cgroup, host.root, *PYTHON_FOLDERS)
        until(self._has_booted, "systemd to boot")

    def _has_booted(self):
        assert self._boot.poll() is None, self._boot.stderr.read()
        for self.init in psutil.Process(self._boot.pid).children():  # noqa: B020
            if self.init.name() == "systemd" and self.path("/run/systemd/private").exists():
                return self.spawn("systemctl", "is-active", "-q", "systemd-journald").wait() == 0
        return False

    def close(self):
        self.init.kill()
        self._boot.wait()

        def remove_cgroups():
            with contextlib.suppress(OSError):
                for folder, _, _ in os.walk(self._cgroup, topdown=False):
                    os.rmdir(folder)
                return True

        until(remove_cgroups)

    def path(self, inside):
        return Path(f"/proc/{self.init.pid}/root{inside}")

    def _words(self, user):
        words = ["nsenter", f"--target={self.init.pid}", "--all", f"--wdns={self.host.root}"]
        return (
            [*words, "setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
            if user
            else words
        )

    def spawn(self, *command, user=None, env=None):
        return self.host.spawn(*self._words(user), *command, env=_UNSET | (env or {}))

    def run(self, *command, user=None, env=None, code=0):
        return self.host.run(*self._words(user), *command, env=_UNSET | (env or {}), code=code)

    def profctl(self, *words, **options):
        return self.run(BIN / "profctl", *words, **options)

    def status(self, **options):
        return json.loads(self.profctl("status", "--json", **options).stdout)

    def property(self, name):
        return self.run(
            "systemctl", "show", "--value", f"--property={name}", "profd"
        ).stdout.strip()

    def override(self, *lines):
        """As `systemctl edit profd` would."""
        folder = self.path("/etc/systemd/system/profd.service.d")
        folder.mkdir(exist_ok=True)
        (folder / "override.conf").write_text("\n".join(["[Service]", *lines]))

    def journal(self, *flags):
        return self.run("journalctl", "--identifier=profd", "--output=cat", *flags).stdout

    def signal_daemon(self, number=signal.SIGKILL):
        """Returns whether one was running. Only this systemd's own children are looked at."""
        for child in self.init.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "profd.daemon.main" in child.cmdline():
                    child.send_signal(number)
                    return True
        return False

    def export(self, name="export.json.gz", **options):
        self.profctl("export", "-o", name, **options)
        return self.host.root / name
