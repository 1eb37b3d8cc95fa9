"""Serves /metrics for Prometheus, on the event loop.

The library's own server is not used, since it would start a thread for each connection.
"""

import contextlib
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import anyio
from anyio.abc import SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from profd.daemon.observers.histograms import BOUNDS, Histograms
from profd.daemon.observers.job_metrics import JobMetrics
from profd.errors import Error
from profd.events import Loss
from profd.sources.gpu.monitor import GpuMonitor
from profd.sources.gpu.report import UNITS

_MAX_CONNECTIONS = 8  # at a time, so that scrapers cannot use up the daemon's descriptors
_MAX_REQUEST_BYTES = 16384
_TIMEOUT = 5.0  # seconds for one request and its response
_ACCEPT_RETRY_DELAY = 0.1  # seconds after accept() has failed
_CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
# Prometheus wants base units: a unit in the trace -> the metric's suffix, and the factor.
_BASE_UNITS = {
    "%": ("_ratio", 0.01),
    "bytes": ("_bytes", 1),
    "bytes/s": ("_bytes_per_second", 1),
    "W": ("_watts", 1),
    "J": ("_joules", 1),
    "C": ("_celsius", 1),
    "MHz": ("_hertz", 1e6),
    "mask": ("", 1),
    "errors": ("_errors", 1),
}
_CUMULATIVE = ("J", "errors")  # the units of GPU counters that only grow


class DaemonTotals(NamedTuple):
    """The daemon's figures about itself."""

    recording: bool
    clients: int
    trace_bytes: int
    lost: Counter[str]  # by cause


def listen(address: str) -> socket.socket:
    """Listens on HOST:PORT. Raises Error."""
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except OSError as error:
        raise Error(f"cannot serve metrics on {address}: {error}; change metrics_address") from None


class _Collector(Collector):
    """Runs on a worker thread."""

    def __init__(
        self,
        totals: Callable[[], DaemonTotals],
        gpus: GpuMonitor,
        histograms: Histograms,
        jobs: JobMetrics,
    ) -> None:
        self._jobs = jobs
        self._totals = totals
        self._gpu_monitor = gpus
        self._histograms = histograms

    def collect(self) -> Iterator[Metric]:
        totals = self._totals()
        yield GaugeMetricFamily("profd_recording", "1 while recording", totals.recording)
        yield GaugeMetricFamily("profd_clients", "Connected programs", totals.clients)
        yield GaugeMetricFamily(
            "profd_traces_bytes", "Size of the finished traces", totals.trace_bytes
        )
        lost = CounterMetricFamily("profd_lost_events", "Events lost, by cause", labels=["cause"])
        for cause in Loss:
            lost.add_metric([cause.name], totals.lost[cause.name])
        yield lost
        yield from self._gpus()
        yield self._durations()
        yield from self._jobs.collect()

    def _gpus(self) -> Iterator[Metric]:
        gpus = [gpu.describe() for gpu in self._gpu_monitor.gpus.values() if gpu.is_present]
        for counter, unit in UNITS.items():
            suffix, factor = _BASE_UNITS[unit]
            kind = CounterMetricFamily if unit in _CUMULATIVE else GaugeMetricFamily
            meaning = f"The GPU counter {counter}"
            family = kind(f"profd_gpu_{counter}{suffix}", meaning, labels=["gpu", "uuid", "model"])
            for gpu in gpus:
                if counter in gpu["counters"]:
                    labels = [str(gpu["index"]), gpu["uuid"], gpu["name"]]
                    family.add_metric(labels, round(gpu["counters"][counter] * factor, 6))
            if family.samples:
                yield family

    def _durations(self) -> Metric:
        family = HistogramMetricFamily(
            "profd_range_duration_seconds", "Finished ranges", labels=["uid", "name", "category"]
        )
        bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        for uid, name, category, counts, seconds in self._histograms.snapshot():
            family.add_metric(
                [str(uid), name, category], [*zip(bounds, counts, strict=True)], seconds
            )
        return family


async def serve(
    listener: socket.socket,
    totals: Callable[[], DaemonTotals],
    gpus: GpuMonitor,
    histograms: Histograms,
    jobs: JobMetrics,
) -> None:
    registry = CollectorRegistry()
    registry.register(_Collector(totals, gpus, histograms, jobs))
    ProcessCollector(registry=registry)
    ProcessCollector("profd_gpu_poller", lambda: gpus.poller_pid or 0, registry=registry)
    rendering = anyio.CapacityLimiter(1)

    async def respond(stream: SocketStream) -> None:
        request = await BufferedByteReceiveStream(stream).receive_until(
            b"\r\n\r\n", _MAX_REQUEST_BYTES
        )
        status, body = b"404 Not Found", b"GET /metrics\n"
        if request.startswith((b"GET /metrics ", b"GET /metrics?")):
            gpus.read_reports()
            status = b"200 OK"
            body = await anyio.to_thread.run_sync(generate_latest, registry, limiter=rendering)
        head = b"HTTP/1.1 %b\r\nContent-Type: %b\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"
        await stream.send(head % (status, _CONTENT_TYPE, len(body)) + body)

    async def respond_in_time(stream: SocketStream) -> None:
        failures = anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError, OSError
        try:
            async with stream:
                with anyio.move_on_after(_TIMEOUT), contextlib.suppress(*failures):
                    await respond(stream)
        finally:
            free_slots.release()

    free_slots = anyio.Semaphore(_MAX_CONNECTIONS)
    async with (
        await SocketListener.from_socket(listener) as server,
        anyio.create_task_group() as tasks,
    ):
        while True:
            await free_slots.acquire()
            try:
                tasks.start_soon(respond_in_time, await server.accept())
            except OSError:
                free_slots.release()
                await anyio.sleep(_ACCEPT_RETRY_DELAY)
