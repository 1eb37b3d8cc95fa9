"""What the daemon costs beside 8 busy stand-in GPUs and 8 idle clients."""

import os
import time

from benchmarks.paths import command_of
from benchmarks.report import show
from benchmarks.usage import cpu_seconds
from tests.support import nvml
from tests.support.host import until

SECONDS = float(os.environ.get("BENCH_SECONDS", 60))
_SECONDS_A_DAY = 86_400


def measure(host):
    driver = nvml.Driver(nvml.build(host.root / "nvml"), host.root / "nvml.script")
    driver.play(("count", nvml.ALL, 8), ("noise", nvml.ALL, 1))
    daemon = host.daemon(env=driver.environment, gpu_period="100ms", watch=True)
    for _ in range(8):
        host.spawn(*command_of("idle_client")).reached()
    until(lambda: len(daemon.status()["gpus"]) == 8)
    before = cpu_seconds(daemon)
    time.sleep(SECONDS)
    share = (cpu_seconds(daemon) - before) / SECONDS * 100
    show("CPU of the daemon and its poller", share, "% core", at_most=1.5)
    daemon.dump()
    megabytes = sum(path.stat().st_size for path in host.files()) / 1e6
    show("Disk", megabytes / SECONDS * _SECONDS_A_DAY, "MB/day")
