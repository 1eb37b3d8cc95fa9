"""What the middleware and the loop's monitor cost a FastAPI server, and the watcher a daemon."""

import os
import signal
import socket
import statistics
import time

from benchmarks.paths import command_of
from benchmarks.report import show
from benchmarks.usage import cpu_clock, cpu_seconds
from tests.support.host import BIN

_SETS = 8  # of processes, since like ones differ by a percent or two
_ROUNDS = 40
_CONNECTIONS = 16
_REQUESTS = 20  # on each connection, in one round
_REQUEST = b"GET /items/7 HTTP/1.1\r\nHost: localhost\r\n\r\n"
_IDLE_SECONDS = 10
_WATCH_SECONDS = float(os.environ.get("BENCH_SECONDS", 600))


class _Server:
    def __init__(self, host, launcher):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = command_of("empty_server", listener.fileno())
            self.process = host.spawn(*launcher, *command, pass_fds=[listener.fileno()])
            self.pid, address = int(self.process.reached()), listener.getsockname()
        self._connections = [socket.create_connection(address) for _ in range(_CONNECTIONS)]

    def cpu_for_a_request(self):
        before = cpu_clock(self.pid)
        for _ in range(_REQUESTS):
            for connection in self._connections:
                connection.sendall(_REQUEST)
            for connection in self._connections:
                while not connection.recv(4096).endswith(b"null"):
                    pass
        return (cpu_clock(self.pid) - before) / _REQUESTS / _CONNECTIONS

    def close(self):
        for connection in self._connections:
            connection.close()
        os.killpg(self.process.pid, signal.SIGKILL)


def measure(host):
    """A plain server and a recorded one take requests in turn."""
    host.daemon(watch=True)
    launchers, ratios, plain_times = ([], [BIN / "profctl", "run", "--asgi", "--"]), [], []
    for number in range(_SETS):
        order = slice(None, None, 1 if number % 2 else -1)  # neither is always started first
        servers = [_Server(host, launcher) for launcher in launchers[order]][order]
        rounds = [[each.cpu_for_a_request() for each in servers] for _ in range(_ROUNDS + 5)][5:]
        ratios.append(statistics.median(recorded / plain for plain, recorded in rounds))
        plain_times += (plain for plain, _ in rounds)
        if not number:
            before = [cpu_clock(each.pid) for each in servers]
            time.sleep(_IDLE_SECONDS)
            idle = [cpu_clock(each.pid) - at for each, at in zip(servers, before, strict=True)]
        for each in servers:
            each.close()
    show(
        "CPU of an empty FastAPI request under uvicorn", statistics.median(plain_times) * 1e6, "µs"
    )
    show("`run --asgi` adds", (statistics.mean(ratios) - 1) * 100, "%", at_most=3)
    show("Its standard error", statistics.stdev(ratios) / _SETS**0.5 * 100, "%")
    show("The monitor adds to an idle server", (idle[1] - idle[0]) / _IDLE_SECONDS * 100, "% core")


def measure_watcher(host):
    """Two daemons at once, each with 8 ranks of its own. Only one of them watches."""
    daemons = []
    for watch in False, True:
        path, folder = host.root / f"{watch}.sock", host.root / str(watch)
        daemons.append(host.daemon(watch=watch, socket=path, output_dir=folder))
        for rank in range(8):
            variables = {"PROFD_SOCKET": path, "PROFD_JOB": "bench", "RANK": rank}
            host.spawn(*command_of("busy_rank"), env=variables)
    before = list(map(cpu_seconds, daemons))
    time.sleep(_WATCH_SECONDS)
    without, watching = (
        (cpu_seconds(daemon) - at) / _WATCH_SECONDS * 100
        for daemon, at in zip(daemons, before, strict=True)
    )
    show("CPU of the daemon and its children, with no watcher", without, "% core")
    show("The watcher adds", watching - without, "% core", at_most=0.5)
