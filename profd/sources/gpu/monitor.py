"""The daemon's side of GPU polling: keeps one poller running, and turns its reports to gauges."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import anyio
import msgspec
from anyio.abc import Process as Child
from anyio.streams.buffered import BufferedByteReceiveStream

from profd.events import FIRST_GPU_PID, Label, Process
from profd.sources.gauges import Gauges
from profd.sources.gpu.report import THROTTLE_REASONS, UNITS, Identity, Reading, Report

log = logging.getLogger(__name__)

_LABELS = {name: Label(name, "gpu", unit=unit) for name, unit in UNITS.items()}
_START_TIMEOUT = 60.0  # a driver with no persistence daemon takes seconds for each GPU
_SILENCE_TIMEOUT = 5.0
_EXIT_GRACE = 2.0
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 300.0
_decode_report = msgspec.json.Decoder(Report).decode


@dataclass
class Gpu:
    identity: Identity
    gauges: Gauges
    unconnected: Gauges  # the memory of processes that are no client's, for administrators
    processes: dict[int, int | None] = field(default_factory=dict)
    failure: str | None = None
    memory_gauges: dict[int, tuple[Gauges, Label]] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        counters = {label.name: value for label, value in self.gauges.values().items()}
        return msgspec.structs.asdict(self.identity) | {
            "counters": counters,
            "failure": self.failure,
        }


class GpuMonitor:
    def __init__(
        self, host: str, period: float, gauges_of_client: Callable[[int], Gauges | None]
    ) -> None:
        self.gpus: dict[str, Gpu] = {}
        self.problem: str | None = "starting"
        self._host, self._period = host, period
        self._gauges_of_client = gauges_of_client
        self._polling = anyio.CancelScope()

    def set_period(self, period: float) -> None:
        if period != self._period:
            self._period = period
            self._polling.cancel()

    async def run(self) -> None:
        while True:
            with anyio.CancelScope() as self._polling:
                if self._period:
                    await self._keep_polling()
                self._set_problem("turned off: gpu_period is 0", logging.INFO)
                self._end_gauges("polling was turned off")
                self.gpus = {}
                await anyio.sleep_forever()

    async def _keep_polling(self) -> None:
        pause = _FIRST_RETRY
        while True:
            began = time.monotonic()
            try:
                await self._run_poller()
            except OSError as error:
                self._set_problem(f"cannot start the poller: {error.strerror}")
            self._end_gauges(self.problem or "")
            if time.monotonic() - began > _LONGEST_RETRY:
                pause = _FIRST_RETRY
            await anyio.sleep(pause)
            pause = min(pause * 4, _LONGEST_RETRY)

    async def _run_poller(self) -> None:
        command = [sys.executable, "-m", "profd.sources.gpu.poller", str(self._period)]
        child = await anyio.open_process(command, stderr=None, cwd="/", start_new_session=True)
        try:
            await self._listen(child)
        finally:
            with anyio.CancelScope(shield=True):
                await _stop(child)
        await child.aclose()  # one that is stuck in the driver gets no replacement until it exits

    async def _listen(self, child: Child) -> None:
        assert child.stdout
        lines, timeout = BufferedByteReceiveStream(child.stdout), _START_TIMEOUT
        while True:
            try:
                with anyio.fail_after(timeout):
                    report = _decode_report(await lines.receive_until(b"\n", 1 << 22))
            except TimeoutError:
                self._set_problem(
                    f"NVML has not answered for {timeout:g} s: the driver may be hung"
                )
                self._end_gauges("NVML does not answer", int(time.monotonic_ns() - timeout * 1e9))
                return
            except msgspec.DecodeError:
                continue  # the driver printed something
            except (anyio.IncompleteRead, anyio.DelimiterNotFound):
                self._set_problem("the poller ended unexpectedly")
                return
            if report.gpus is not None:
                self._adopt(report.gpus, report.problem)
            elif report.problem:
                self._set_problem(report.problem, logging.WARNING if self.gpus else logging.INFO)
                return
            for reading in report.readings:
                self._record(self.gpus[reading.uuid], reading)
            timeout = _SILENCE_TIMEOUT

    def _set_problem(self, problem: str, level: int = logging.WARNING) -> None:
        if problem != self.problem:
            log.log(level, "no GPU counters: %s", problem)
        self.problem = problem

    def _adopt(self, identities: list[Identity], problem: str | None) -> None:
        gpus: dict[str, Gpu] = {}
        for identity in identities:
            known = self.gpus.get(identity.uuid)
            # A GPU keeps its place in the trace when a new driver numbers it differently.
            taken = {gpu.gauges.process.pid for gpu in (*self.gpus.values(), *gpus.values())}
            pid = FIRST_GPU_PID + identity.index
            while pid in taken:
                pid += 1
            name = f"GPU {identity.index}: {identity.name}"
            process = Process(pid, name, self._host, uuid=identity.uuid)
            gpu = gpus[identity.uuid] = known or Gpu(identity, Gauges(process), Gauges(process))
            gpu.identity, gpu.failure = identity, None
        self.gpus, self.problem = gpus, problem
        log.info("polling %s", ", ".join(gpu.gauges.process.name for gpu in gpus.values()))
        if problem:
            log.warning("%s", problem)

    def _record(self, gpu: Gpu, reading: Reading) -> None:
        for counter, value in reading.values.items():
            gpu.gauges.set(_LABELS[counter], value, reading.at)
        for reason in set(reading.gaps.values()):
            missing = [_LABELS[name] for name, why in reading.gaps.items() if why == reason]
            gpu.gauges.gap(missing, reading.at, reason)
        if mask := int(reading.values.get("throttle_reasons", 0)):
            reasons = [name for bit, name in THROTTLE_REASONS.items() if mask & bit]
            gpu.gauges.mark(Label("throttled", "gpu"), reading.at, {"reasons": reasons})
        for xid in reading.xids:
            log.warning("GPU %d reports Xid %d", gpu.identity.index, xid)
            gpu.gauges.mark(Label(f"Xid {xid}", "gpu"), reading.at, {"xid": xid})
        if reading.processes is not None:
            gpu.processes = reading.processes
        self._record_memory(gpu, reading.at)
        if reading.failure:
            log.error("GPU %d has failed: %s", gpu.identity.index, reading.failure)
            gpu.gauges.mark(Label("GPU failed", "gpu"), reading.at, {"reason": reading.failure})
            gpu.failure = reading.failure
            _end_gauges(gpu, reading.at, reading.failure)

    def _record_memory(self, gpu: Gpu, at: int) -> None:
        """Under the process itself if it is a client, so that only its owner sees it."""
        for pid in gpu.memory_gauges.keys() - gpu.processes.keys():
            gauges, label = gpu.memory_gauges.pop(pid)
            gauges.set(label, 0, at)
            gauges.forget(label)
        for pid, size in gpu.processes.items():
            own = self._gauges_of_client(pid)
            name = f"gpu{gpu.identity.index}_memory" if own else f"process_memory {pid}"
            place = own or gpu.unconnected, Label(name, "memory", unit="bytes")
            gauges, label = gpu.memory_gauges.get(pid, place)
            if size is None or (gauges, label) != place:
                gauges.forget(label)
            if size is not None:
                gpu.memory_gauges[pid] = place
                place[0].set(place[1], size, at)

    def _end_gauges(self, reason: str, at: int | None = None) -> None:
        for gpu in self.gpus.values():
            _end_gauges(gpu, at or time.monotonic_ns(), reason)


def _end_gauges(gpu: Gpu, at: int, reason: str) -> None:
    gpu.gauges.gap(list(_LABELS.values()), at, reason)
    for gauges, label in gpu.memory_gauges.values():
        gauges.forget(label)
    gpu.memory_gauges, gpu.processes = {}, {}


async def _stop(child: Child) -> None:
    """Gently first: killing a monitor in mid-call has been seen to freeze a GPU."""
    for stop in (child.terminate, child.kill):
        with contextlib.suppress(ProcessLookupError), anyio.move_on_after(_EXIT_GRACE):
            stop()
            await child.wait()
        if child.returncode is not None:
            await child.aclose()
            return
