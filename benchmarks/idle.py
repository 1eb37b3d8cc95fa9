"""What the daemon costs beside 8 busy stand-in GPUs and 8 idle clients."""

import os
import time

from benchmarks.paths import command_of
from benchmarks.report import show
from benchmarks.usage import cpu_seconds
from tests.support import nvml
from tests.support.host import until

SECONDS = float(os.environ.get("BENCH_SECONDS", 120))
WARM_UP = 75  # seconds, in which the writer starts, and the watcher rules out a hang
_SECONDS_A_DAY = 86_400


def _megabytes(host):
    return sum(path.stat().st_size for path in host.files()) / 1e6


def measure(host):
    driver = nvml.Driver(nvml.build(host.root / "nvml"), host.root / "nvml.script")
    driver.play(("count", nvml.ALL, 8), ("noise", nvml.ALL, 1))
    daemon = host.daemon(env=driver.environment, gpu_period="100ms", watch=True)
    for _ in range(8):
        host.spawn(*command_of("idle_client")).reached()
    until(lambda: len(daemon.status()["gpus"]) == 8)
    time.sleep(WARM_UP)
    daemon.dump()
    size_before = _megabytes(host)
    before = cpu_seconds(daemon)
    time.sleep(SECONDS)
    share = (cpu_seconds(daemon) - before) / SECONDS * 100
    show("CPU of the daemon and its children", share, "% core", at_most=1)
    daemon.dump()
    show("Disk", (_megabytes(host) - size_before) / SECONDS * _SECONDS_A_DAY, "MB/day")
