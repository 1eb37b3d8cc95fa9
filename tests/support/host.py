"""A private folder in which real daemons, programs and profctl run as processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from profd import control, identity, protocol
from profd.errors import Error
from profd.trace import folder
from tests.support.paths import PROGRAMS
from tests.support.requirements import require

BIN = Path(sys.executable).parent
TIMEOUT = 60  # seconds for anything that should be quick, with room for a busy machine
_WITH_LOOP_MONITOR = ("servers/", "analysis/healthy_server", "analysis/idle")


def until(condition, what="the condition", timeout=TIMEOUT, pause=0.02):
    """Polls `condition` every `pause` seconds, and returns its first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result


def files_under(root, pattern):
    """Finds files by name. Unlike `rglob`, it does not fail if a folder vanishes meanwhile."""
    paths = (Path(parent, name) for parent, _, names in os.walk(root) for name in names)
    return [path for path in paths if path.match(pattern)]


class Program(subprocess.Popen):
    """A process that a test can hold at each `wait()` of programs/lib/steering.py."""

    def reached(self):
        """Waits for the program's next line of output, and returns it."""
        line = self.stdout.readline()
        assert line, f"the program ended: {self.stderr.read()}"
        return line.strip()

    def go_on(self):
        """Lets the program return from `wait()`."""
        self.stdin.write("\n")
        self.stdin.flush()

    def advance(self):
        """Lets the program run to its next `wait()`, and returns what it printed there."""
        self.go_on()
        return self.reached()

    def finish(self, code=0):
        """Returns stdout. The program must exit with `code`, and print nothing to stderr."""
        output, errors = self.communicate(timeout=TIMEOUT)
        assert (self.returncode, errors) == (code, "")
        return output


class Daemon:
    """A running profd. Its methods send requests directly, without starting profctl."""

    def __init__(self, host, process, socket, log):
        self.host = host
        self.process = process
        self.socket = socket
        self._log = log

    @property
    def log(self):
        return self._log.read_text()

    def ask(self, request):
        with control.Daemon(self.socket) as daemon:
            return daemon.ask(request, TIMEOUT)

    def is_up(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(Error):
            return self.status()["pid"] == self.process.pid

    def status(self):
        return self.ask(protocol.Status())

    def open_ranges(self):
        return [
            each["name"] for client in self.status()["clients"] for each in client["open_ranges"]
        ]

    def dump(self):
        return [Path(path) for path in self.ask(protocol.Dump())["paths"]]

    def wait_for_summaries(self):
        """Waits until each trace that is finished by now has its summary."""
        paths = [Path(folder.summary_name(str(trace))) for trace in self.host.files()]
        until(lambda: all(path.exists() for path in paths), "the summaries")

    def ask_to_stop(self):
        """Stops the recording, not the process, and returns the finished files."""
        return [Path(path) for path in self.ask(protocol.Stop())["paths"]]

    @contextlib.contextmanager
    def stopped(self):
        """Suspends the daemon with SIGSTOP for the length of the block."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def configure(self, **settings):
        return self.ask(protocol.Configure(settings=settings))

    def stop(self):
        """Ends the process with SIGTERM. It must exit cleanly."""
        self.process.terminate()
        assert self.process.wait(TIMEOUT) == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


class Host:
    """A temporary folder with a socket path and an environment that point into it.

    `close` kills what was started here, checks the daemons' logs and removes the folder.
    """

    def __init__(self):
        # Not pytest's folder: its path is too long for a socket, and closed to other users.
        self.root = Path(tempfile.mkdtemp(prefix="profd-test-", dir="/tmp"))
        self.root.chmod(0o755)
        self.socket = self.root / "profd.sock"
        self.output_dir = self.root / "traces"
        (self.root / "empty.toml").touch()
        foreign = (
            "PROFD_",
            "XDG_",
            "KUBERNETES_",
            "NVTX_",
            "PYTHONUNBUFFERED",  # most machines lack it, so no test may depend on it
            *identity.RANK_VARIABLES,
            *identity.JOB_VARIABLES,
        )
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | {
            "HOME": str(self.root),
            "PROFD_SOCKET": str(self.socket),
            "PROFD_OUTPUT_DIR": str(self.output_dir),
            "PROFD_GPU_PERIOD": "0",
            "PROFD_WATCH": "false",  # the watcher finishes files, and most tests count files
        }
        self._processes = []
        self._daemons = []

    def close(self):
        self.kill_processes()
        try:
            self.check_logs()
        finally:
            shutil.rmtree(self.root, ignore_errors=True)

    def kill_processes(self):
        while self._processes:
            process = self._processes.pop(0)
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), process:
                pass

    def check_logs(self):
        """Fails if a daemon has logged a traceback or a Python warning."""
        for log in (daemon.log for daemon in self._daemons):
            assert "Traceback" not in log and "Warning" not in log, log

    def spawn(self, *command, env=None, **options):
        """Starts a command here, or skips the test if the command is not on PATH.

        `env` adds to the host's environment, and a value of None removes that variable.
        """
        if "/" not in str(command[0]):
            require(shutil.which(command[0]), command[0])
        merged = self.environment | (env or {})
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = Program(
            [str(word) for word in command],
            env={name: str(value) for name, value in merged.items() if value is not None},
            start_new_session=True,
            **{"text": True, "cwd": self.root, **pipes, **options},
        )
        self._processes.append(process)
        return process

    def run(self, *command, code=0, **options):
        """Runs a command to its end. It must exit with `code`."""
        process = self.spawn(*command, **options)
        output, errors = process.communicate(timeout=3 * TIMEOUT)
        assert process.returncode == code, errors
        return subprocess.CompletedProcess(command, code, output, errors)

    def profctl(self, *words, **options):
        return self.run(BIN / "profctl", *words, **options)

    def copy_program(self, name):
        """Copies tests/programs/NAME.py here, with the modules that programs share.

        Other users and containers can read the copy, and a test may edit it.
        """
        for module in (PROGRAMS / "lib").glob("*.py"):
            if not (self.root / module.name).exists():
                shutil.copy(module, self.root)
        source = PROGRAMS / f"{name}.py"
        if not (copy := self.root / source.name).exists():
            shutil.copy(source, copy)
        return copy

    def start(self, name, *arguments, **options):
        """Starts tests/programs/NAME.py.

        The event loop's monitor adds marks by chance, so most programs with a loop have it off.
        """
        program = self.copy_program(name)
        if b"asyncio" in program.read_bytes() and not name.startswith(_WITH_LOOP_MONITOR):
            options["env"] = {"PROFD_PROFILE_API": "false"} | (options.get("env") or {})
        return self.spawn(sys.executable, program, *arguments, **options)

    def daemon(self, *flags, wrapper=(), options=None, env=None, **settings):
        """Starts profd with `settings` as flags, and waits until it answers.

        `wrapper` is a command to run it under, and `options` are for Popen.
        """
        is_served = self.socket.is_symlink() and "socket" not in settings
        assert not is_served, "the shared daemon serves this host: use `daemon`, or another Host"
        log = self.root / f"daemon{len(self._daemons)}.log"
        words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command = (BIN / "profd", *flags, *words)
        if "config" not in settings:  # never the machine's own
            command += ("--config", self.root / "empty.toml")
        with log.open("w") as errors:
            process = self.spawn(*wrapper, *command, env=env, stderr=errors, **(options or {}))
        daemon = Daemon(self, process, Path(settings.get("socket", self.socket)), log)
        self._daemons.append(daemon)
        until(daemon.is_up, "the daemon to start")
        return daemon

    def files(self):
        """The finished traces, by name."""
        paths = files_under(self.output_dir, "*.json") + files_under(self.output_dir, "*.json.gz")
        return sorted(paths, key=lambda path: path.name)

    def partial_files(self):
        """The traces that are not finished."""
        return files_under(self.output_dir, f"*{folder.PARTIAL}")

    def summaries(self):
        """The stored summaries, by name."""
        return sorted(files_under(self.output_dir, "*.summary.parquet"), key=lambda path: path.name)

    def copy_output(self, to, without=()):
        """Copies the output folder, but not the scratch folders that come and go in it."""
        ignore = shutil.ignore_patterns(".scratch-*", *without)
        return shutil.copytree(self.output_dir, to, ignore=ignore)

    def rows(self, *words):
        """The parsed output of a profctl command with `--format json`."""
        return json.loads(self.profctl(*words, "--format", "json").stdout)

    def export(self, *words):
        """Runs `profctl export` into a new file, and returns its path."""
        path = self.root / f"export{len(list(self.root.glob('export*')))}.json.gz"
        self.profctl("export", *words, "-o", path)
        return path


class SharesOneHost:
    """A base for a class of tests that share one `host`, usually to examine one run."""

    @pytest.fixture(scope="class")
    @classmethod
    def host(cls):
        with contextlib.closing(Host()) as host:
            yield host
