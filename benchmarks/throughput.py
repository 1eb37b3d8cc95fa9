"""The daemon's CPU for each range, the rate that it holds on one core, and its memory."""

import json
import os
import statistics
import sys
import time
from contextlib import closing

from benchmarks.paths import PROGRAMS, command_of
from benchmarks.report import show
from benchmarks.usage import cpu_seconds, private_megabytes
from profd.trace.format import read_end
from tests.support import nvml
from tests.support.host import Host

SECONDS = float(os.environ.get("BENCH_SECONDS", 60))
RATE = int(os.environ.get("BENCH_RATE", 600_000))
_ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))


def _viztracer_ns_per_call(host):
    """The best of three runs, each of a million calls."""
    # VizTracer writes the file's name into every event. With -c that name is short and constant.
    command = sys.executable, "-c", (PROGRAMS / "viztracer_save.py").read_text()
    return min(json.loads(host.run(*command).stdout) for _ in range(3)) * 1000


def _ranges_written(host):
    """The number of ranges in the host's traces, and the bytes that those take on disk."""
    total = size = 0
    for path in host.files():
        with path.open("rb") as file:
            total += sum(part.ranges for part in read_end(file).presence.values())
        size += path.stat().st_size
    return total, size


def _record(host, driver, seconds, rate, kind, has_summaries=True):
    """Returns the daemon's ns of CPU for each range, the ranges sent, their seconds, and its MB."""
    *others, last = sorted(os.sched_getaffinity(0))
    daemon = host.daemon(
        wrapper=[
            "taskset",
            "-c",
            last,
            *([] if has_summaries else command_of("daemon_without_summaries")),
        ],
        env=driver.environment,
        gpu_period="100ms",
        max_total_size="100GB",
    )
    before = cpu_seconds(daemon)
    memory = []
    producer = host.spawn(*command_of("producer", seconds, rate, kind))
    os.sched_setaffinity(producer.pid, others or [last])
    while producer.poll() is None:
        memory.append(private_megabytes(daemon))
        time.sleep(0.25)
    sent, seconds = map(float, producer.finish().split())
    daemon.dump()
    if has_summaries:
        daemon.wait_for_summaries()
    cost = (cpu_seconds(daemon) - before) / sent * 1e9
    daemon.stop()
    return cost, sent, seconds, memory


def _costs(driver, *variants):
    """Each variant's ns for a range, in each round. They take turns, as the machine's speed drifts.

    A variant is a kind of load, and whether the daemon makes summaries.
    """
    costs = [[] for _ in variants]
    for _ in range(_ROUNDS):
        for (kind, has_summaries), found in zip(variants, costs, strict=True):
            with closing(Host()) as host:
                cost, sent, *_ = _record(host, driver, SECONDS / 4, RATE, kind, has_summaries)
                found.append(cost * sent / _ranges_written(host)[0])
    return costs


def _ratio(costs, others):
    return statistics.median(cost / other for cost, other in zip(costs, others, strict=True))


def _driver(host):
    return nvml.Driver(nvml.build(host.root / "nvml"), host.root / "nvml.script")


def measure_summaries(host):
    whole, without = _costs(_driver(host), ("layers", True), ("layers", False))
    show("Daemon CPU for a layer's range, with no summaries", statistics.median(without), "ns")
    show("  summaries add", 100 * (_ratio(whole, without) - 1), "%", at_most=25)


def measure_args(host):
    peer = _viztracer_ns_per_call(host)
    kinds = ((kind, True) for kind in ("bare", "layers", "integers"))
    bare, layers, integers = _costs(_driver(host), *kinds)
    show("Daemon CPU for a bare range", statistics.median(bare), "ns")
    show("  VizTracer's save with orjson, uncompressed", peer, "ns")
    show("  profd against it", statistics.median(bare) / peer, "x", at_most=0.5)
    show("A layer's range, against a bare one", _ratio(layers, bare), "x", at_most=1.3)
    show("One with a changing integer, against a bare one", _ratio(integers, bare), "x", at_most=2)


def measure(host):
    cost, sent, seconds, memory = _record(host, _driver(host), SECONDS, RATE, "layers")
    written, size = _ranges_written(host)

    show(
        f"Layers' ranges a second, held for {SECONDS:g} s on one core",
        written / seconds,
        "/s",
        at_least=500_000,
    )
    show("  lost", int(sent - written), "", at_most=0)
    show("Daemon CPU for each range, compressed, written and summarized", cost, "ns")
    show("Disk for each range", size / written, "bytes")
    show("Private memory of the daemon's processes, peak", max(memory), "MB", at_most=200)
    show("  peak in the first tenth", max(memory[: len(memory) // 10 + 1]), "MB")
