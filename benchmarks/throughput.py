"""The daemon's CPU for each range, the rate that it holds on one core, and its memory."""

import json
import os
import sys
import time

from benchmarks.report import show
from benchmarks.usage import cpu_seconds, private_megabytes
from profd.trace.format import read_end
from tests.support import nvml

SECONDS = float(os.environ.get("BENCH_SECONDS", 60))
RATE = int(os.environ.get("BENCH_RATE", 1_000_000))

# Three levels deep, with 100 names, in bursts of 1,000.
PRODUCER = """
names = [f"layer{i}" for i in range(97)]
sent, began = 0, time.monotonic()
while (elapsed := time.monotonic() - began) < SECONDS:
    time.sleep(max(0, sent / RATE - elapsed))
    for _ in range(10):
        with profd.range("batch"):
            with profd.range("load"):
                pass
            with profd.range("forward"):
                for name in names:
                    with profd.range(name):
                        pass
    sent += 1000
print(sent, time.monotonic() - began)
"""

VIZTRACER = """
import time, orjson, viztracer
def layer(): pass
tracer = viztracer.VizTracer(tracer_entries=1_100_000, verbose=0)
tracer.start()
for _ in range(1_000_000): layer()
tracer.stop()
began = time.process_time()
tracer.save("viztracer.json")
print(time.process_time() - began)
"""


def _ranges_written(host):
    total = size = 0
    for path in host.files():
        with path.open("rb") as file:
            total += sum(part.ranges for part in read_end(file).presence.values())
        size += path.stat().st_size
    return total, size


def measure(host):
    peer = (
        min(json.loads(host.run(sys.executable, "-c", VIZTRACER).stdout) for _ in range(3)) * 1000
    )
    driver = nvml.Driver(nvml.build(host.root / "nvml"), host.root / "nvml.script")
    *others, last = sorted(os.sched_getaffinity(0))
    daemon = host.daemon(
        wrapper=["taskset", "-c", last],
        env=driver.environment,
        gpu_period="100ms",
        max_total_size="100GB",
    )
    before, memory = cpu_seconds(daemon), []
    producer = host.python(f"SECONDS, RATE = {SECONDS}, {RATE}\n{PRODUCER}")
    os.sched_setaffinity(producer.pid, others or [last])
    while producer.poll() is None:
        memory.append(private_megabytes(daemon))
        time.sleep(0.25)
    sent, seconds = map(float, producer.finish().split())
    daemon.dump()
    cost = (cpu_seconds(daemon) - before) / sent * 1e9
    written, size = _ranges_written(host)

    show(
        f"Ranges a second, held for {SECONDS:g} s on one core",
        written / seconds,
        "/s",
        at_least=500_000,
    )
    show("  lost", int(sent - written), "", at_most=0)
    show("Daemon CPU for each range, compressed and written", cost, "ns")
    show("  VizTracer's save with orjson, uncompressed", peer, "ns")
    show("  profd against it", cost / peer, "x", at_most=0.65)
    show("Disk for each range", size / written, "bytes")
    show("Private memory of the daemon's processes, peak", max(memory), "MB", at_most=200)
    show("  peak in the first tenth", max(memory[: len(memory) // 10 + 1]), "MB")
