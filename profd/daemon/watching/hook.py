"""Gives new findings to the `on_finding` command, at a limited rate. profd.launch.hook runs it."""

import logging
import os
import shlex
import time
from collections import deque

import anyio
import msgspec
from anyio.abc import TaskGroup

from profd.config import Config
from profd.daemon.observers.findings import Entry, Findings
from profd.daemon.watching.children import run_module
from profd.errors import Error

log = logging.getLogger(__name__)

_MAX_RUNS = 10  # for one user in _PERIOD_S, so that no one's findings crowd out another's
_PERIOD_S = 60
_MAX_AT_ONCE = 8  # commands that run at the same time, for all users together
# The command must not inherit the daemon's own settings, or its channel to systemd.
_HIDDEN_VARIABLES = ("PROFD_", "OPENBLAS_NUM_THREADS", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_")


class Hook:
    """Owned by the event loop."""

    def __init__(self, findings: Findings, tasks: TaskGroup) -> None:
        self.running = 0
        self._findings, self._tasks = findings, tasks
        self._runs: deque[tuple[float, int]] = deque()  # the time and uid of each recent run
        self._limiter = anyio.CapacityLimiter(_MAX_AT_ONCE)

    def give(self, entry: Entry, config: Config) -> None:
        """Starts the command for a finding, unless its user has reached the rate limit."""
        if not config.on_finding:
            return
        now, uid = time.monotonic(), entry.owner.uid
        while self._runs and self._runs[0][0] < now - _PERIOD_S:
            self._runs.popleft()
        if sum(each == uid for _, each in self._runs) >= _MAX_RUNS:
            self._fail(f"was not run for a {entry.check}: the limit is {_MAX_RUNS} runs a minute")
            return
        self._runs.append((now, uid))
        self.running += 1
        self._tasks.start_soon(self._run, msgspec.json.encode(entry.describe()) + b"\n", config)

    async def _run(self, finding: bytes, config: Config) -> None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_HIDDEN_VARIABLES)}
        environment["PROFD_SOCKET"] = str(config.socket)
        folder = environment.pop("_PROFD_HOOK_FOLDER", ".")  # where `profctl run` was started
        try:
            words = ["profd.launch.hook", os.path.abspath(folder), *shlex.split(config.on_finding)]
            async with self._limiter:
                await run_module(words, finding, environment, outlives=True)
            self._findings.hook_problem = None
        except (Error, OSError) as error:
            self._fail(f"failed: {error}")
        finally:
            self.running -= 1

    def _fail(self, why: str) -> None:
        self._findings.hook_problem = f"on_finding {why}"
        log.warning("on_finding %s", why)
