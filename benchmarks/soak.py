"""One daemon under mixed load and faults. Fails if its memory or descriptors grow.

python -m benchmarks.soak [MINUTES]
"""

import contextlib
import random
import shutil
import signal
import socket
import statistics
import sys
import time
import urllib.request
from collections import Counter

import psutil

from benchmarks.paths import command_of
from benchmarks.usage import own_private_megabytes, private_megabytes
from tests.support import nvml
from tests.support.frames import exchange, send_lines
from tests.support.host import Host, until

PARTS = 12  # the run's last part is compared with its second, since the first is the warm-up
MAX_GROWTH_MB = 10
MAX_DESCRIPTOR_GROWTH = 4
STEADY_CLIENTS = "trainer", "server", "hung"  # these run throughout


class Faults:
    """Each public method is one thing that can happen."""

    def __init__(self, host, daemon, driver, port):
        self._host = host
        self._daemon = daemon
        self._driver = driver
        self._port = port

    def _run(self, client):
        self._host.spawn(*command_of("soak_clients", client)).communicate()

    def client_comes_and_goes(self):
        self._run("brief")

    def client_is_killed(self):
        self._run("killed")

    def messages(self):
        starts = [{"type": "range_start", "id": n, "name": f"f{n}", "task": n} for n in range(2000)]
        send_lines(
            self._host.socket, starts + [{"type": "range_stop", "id": n} for n in range(1500)]
        )

    def garbage(self):
        exchange(self._host.socket, random.randbytes(5000))

    def daemon_is_stopped(self):
        self._daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        self._daemon.process.send_signal(signal.SIGCONT)

    def output_is_deleted(self):
        if random.random() < 0.1:  # seldom, so that retention has work too
            shutil.rmtree(self._host.output_dir, ignore_errors=True)

    def gpu_fails(self):
        fault = random.choice(
            [("error:*", 0, 15), ("error:*", nvml.ALL, 1), ("hang:PowerUsage", 1, 1)]
        )
        self._driver.play(("noise", nvml.ALL, 1), fault)
        time.sleep(1)
        self._driver.play(("noise", nvml.ALL, 1))

    def poller_is_restarted(self):
        self._daemon.configure(gpu_period=random.choice(["90ms", "100ms", "110ms"]))

    def reload(self):
        self._daemon.process.send_signal(signal.SIGHUP)

    def dump(self):
        self._daemon.dump()

    def scrape(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(f"http://127.0.0.1:{self._port}/metrics").close()


def soak(host, seconds):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    driver = nvml.Driver(nvml.build(host.root / "nvml"), host.root / "nvml.script")
    daemon = host.daemon(
        env=driver.environment,
        gpu_period="100ms",
        dump_period="5s",
        watch=True,
        max_total_size="50MB",
        metrics_address=f"127.0.0.1:{port}",
    )
    steady = [host.spawn(*command_of("soak_clients", name)) for name in STEADY_CLIENTS]
    until(lambda: len(daemon.status()["clients"]) == len(steady))
    faults = Faults(host, daemon, driver, port)
    happened = Counter()
    names = [name for name in vars(Faults) if not name.startswith("_")]
    process = psutil.Process(daemon.process.pid)
    medians = []

    print("minutes  private MB: median  peak   descriptors: median  peak   the daemon alone, MB")
    for part in range(PARTS):
        deadline = time.monotonic() + seconds / PARTS
        samples = []
        while time.monotonic() < deadline:
            name = random.choice(names)
            happened[name] += 1
            getattr(faults, name)()
            time.sleep(1)
            with contextlib.suppress(psutil.NoSuchProcess):  # a poller has just ended
                alone = own_private_megabytes(process)
                samples.append((private_megabytes(daemon), process.num_fds(), alone))
        memory, descriptors, own = zip(*samples, strict=True)
        medians.append(tuple(map(statistics.median, (memory, descriptors, own))))
        print(
            f"{(part + 1) * seconds / PARTS / 60:7.1f} {medians[-1][0]:19.1f} {max(memory):5.1f}"
            f" {medians[-1][1]:21.0f} {max(descriptors):5} {medians[-1][2]:22.1f}",
            flush=True,
        )
    print(f"{happened.total()} events: {dict(happened)}\nlost: {daemon.status()['lost']}")
    assert all(program.poll() is None for program in steady), "a traced program has died"
    assert medians[-1][0] - medians[1][0] <= MAX_GROWTH_MB, "the daemon's memory grew"
    assert medians[-1][1] - medians[1][1] <= MAX_DESCRIPTOR_GROWTH, "the daemon's descriptors grew"
    print("flat")


if __name__ == "__main__":
    random.seed(0)
    with contextlib.closing(Host()) as host:
        soak(host, 60 * float(sys.argv[1]) if sys.argv[1:] else 1800)
