"""The source of GPU counters: keeps one poller process running, and turns its reports to gauges."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from io import FileIO
from typing import Any

import anyio
import msgspec
from anyio.abc import Process as Child

from profd.config import Config
from profd.events import FIRST_GPU_PID, Label, Process
from profd.sources.data_source import Audience, DataSource
from profd.sources.gauges import Gauges
from profd.sources.gpu.report import THROTTLE_REASONS, UNITS, Identity, Reading, Report

log = logging.getLogger(__name__)

_LABELS = {name: Label(name, "gpu", unit=unit) for name, unit in UNITS.items()}
_START_TIMEOUT = 60.0  # seconds; a driver with no persistence daemon takes seconds for each GPU
_SILENCE_TIMEOUT = 5.0  # seconds; a healthy poller reports at least once a second
_POLLS_PER_WAKE = 15  # the pipe holds that many reports of 16 GPUs
_MAX_SLEEP = 1.5  # seconds between reads of the pipe, so that a silent poller is noticed
_EXIT_GRACE = 2.0  # seconds that the poller gets to exit, before and after it is killed
_FIRST_RETRY_DELAY = 1.0  # seconds before a failed poller is restarted
_MAX_RETRY_DELAY = 300.0  # seconds; a host with no driver goes on retrying at this period
_decode_report = msgspec.json.Decoder(Report).decode


@dataclass
class Gpu:
    """What the daemon knows of one GPU."""

    identity: Identity
    gauges: Gauges
    unconnected: Gauges  # the memory of processes that are no client's, for administrators
    processes: dict[int, int | None] = field(default_factory=dict)  # pid -> bytes, if known
    has_local_pids: bool = True  # if false, a pid in `processes` says nothing of who it is
    failure: str | None = None
    is_present: bool = True  # one that has gone stays listed, for its pid and its last marks
    # Where the memory of each pid is recorded.
    memory_gauges: dict[int, tuple[Gauges, Label]] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        """Returns its entry in the reply to `status`."""
        counters = {label.name: value for label, value in self.gauges.values().items()}
        return msgspec.structs.asdict(self.identity) | {
            "counters": counters,
            "failure": self.failure,
        }


class GpuMonitor(DataSource):
    """Owned by the event loop. Other threads may read `gpus`, which is replaced, never changed."""

    def __init__(
        self, host: str, period: float, gauges_of_client: Callable[[int], Gauges | None]
    ) -> None:
        """`gauges_of_client` gives the gauges on which to record a pid's GPU memory, if any."""
        self.gpus: dict[str, Gpu] = {}  # by UUID
        self.problem: str | None = "starting"
        self._host = host
        self._period = period
        self._gauges_of_client = gauges_of_client
        self._polling = anyio.CancelScope()
        self.poller_pid: int | None = None
        self._pipe: FileIO | None = None
        self._partial_line = b""
        self._last_output_at = 0.0

    def prepare(self, config: Config) -> None:
        if config.gpu_period != self._period:
            self._period = config.gpu_period
            self._polling.cancel()  # `run` then starts a poller with the new period
        self.read_reports()

    def gauges(self, audience: Audience) -> Sequence[Gauges]:
        if audience is Audience.PUBLIC:
            return [gpu.gauges for gpu in self.gpus.values()]
        if audience is Audience.PRIVATE:
            return [gpu.unconnected for gpu in self.gpus.values()]
        return ()

    async def run(self) -> None:
        while True:
            with anyio.CancelScope() as self._polling:
                if self._period:
                    await self._keep_polling()
                self._set_problem("turned off: gpu_period is 0", logging.INFO)
                self._end_gauges("polling was turned off")
                for gpu in self.gpus.values():
                    gpu.is_present = False
                await anyio.sleep_forever()

    async def _keep_polling(self) -> None:
        delay = _FIRST_RETRY_DELAY
        while True:
            began = time.monotonic()
            try:
                await self._run_poller()
            except OSError as error:
                self._set_problem(f"cannot start the poller: {error.strerror}")
            self._end_gauges(self.problem or "")
            if time.monotonic() - began > _MAX_RETRY_DELAY:
                delay = _FIRST_RETRY_DELAY
            await anyio.sleep(delay)
            delay = min(delay * 4, _MAX_RETRY_DELAY)

    async def _run_poller(self) -> None:
        command = [sys.executable, "-m", "profd.sources.gpu.poller", str(self._period)]
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        with open(reading, "rb", buffering=0) as pipe:
            with open(writing, "wb") as stdout:
                child = await anyio.open_process(
                    command, stdout=stdout, stderr=None, cwd="/", start_new_session=True
                )
            self.poller_pid = child.pid
            try:
                await self._listen(pipe)
            finally:
                self._pipe = self.poller_pid = None
                with anyio.CancelScope(shield=True):
                    await _stop(child)
        await child.aclose()  # one that is stuck in the driver gets no replacement until it exits

    async def _listen(self, pipe: FileIO) -> None:
        """Reads reports until the poller ends, reports a problem, or falls silent."""
        self._pipe = pipe
        self._partial_line = b""
        self._last_output_at = time.monotonic()
        timeout = _START_TIMEOUT
        with anyio.move_on_after(timeout):
            await anyio.wait_readable(pipe)
        while True:
            self.read_reports()
            if not self._pipe:
                return
            if time.monotonic() - self._last_output_at >= timeout:
                self._set_problem(
                    f"NVML has not answered for {timeout:g} s: the driver may be hung"
                )
                self._end_gauges("NVML does not answer", int(self._last_output_at * 1e9))
                return
            timeout = _SILENCE_TIMEOUT
            await anyio.sleep(min(_POLLS_PER_WAKE * self._period, _MAX_SLEEP))

    def read_reports(self) -> None:
        """Reads the reports that are waiting in the pipe.

        They are left there until someone needs them, since waking up for each report would cost
        more than handling it.
        """
        while self._pipe and (data := self._pipe.read(1 << 16)) is not None:
            self._last_output_at = time.monotonic()
            if not data:
                self._pipe = None
                self._set_problem("the poller ended unexpectedly")
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError):  # the driver printed something
                    self._handle_report(_decode_report(line))

    def _handle_report(self, report: Report) -> None:
        if report.gpus is not None:
            self._adopt(report.gpus, report.problem)
        elif report.problem:
            self._pipe = None
            self._set_problem(report.problem, logging.WARNING if self.gpus else logging.INFO)
        for reading in report.readings:
            self._record(self.gpus[reading.uuid], reading)

    def _set_problem(self, problem: str, level: int = logging.WARNING) -> None:
        if problem != self.problem:
            log.log(level, "no GPU counters: %s", problem)
        self.problem = problem

    def _adopt(self, identities: list[Identity], problem: str | None) -> None:
        """Takes the list of GPUs that a new poller has found."""
        gpus: dict[str, Gpu] = {}
        for identity in identities:
            known = self.gpus.get(identity.uuid)
            # A GPU keeps its pid in the trace when a new driver numbers it differently.
            taken = {gpu.gauges.process.pid for gpu in (*self.gpus.values(), *gpus.values())}
            pid = FIRST_GPU_PID + identity.index
            while pid in taken:
                pid += 1
            name = f"GPU {identity.index}: {identity.name}"
            process = Process(pid, name, self._host, uuid=identity.uuid)
            gpu = gpus[identity.uuid] = known or Gpu(identity, Gauges(process), Gauges(process))
            gpu.identity = identity
            versions = (("driver", identity.driver),) if identity.driver else ()
            for gauges in gpu.gauges, gpu.unconnected:  # a new poller may have found a new driver
                gauges.process = msgspec.structs.replace(gauges.process, versions=versions)
            gpu.failure = None
        self.gpus = self.gpus | gpus
        self.problem = problem
        for uuid, gpu in self.gpus.items():
            gpu.is_present = uuid in gpus
        log.info("polling %s", ", ".join(gpu.gauges.process.name for gpu in gpus.values()))
        if problem:
            log.warning("%s", problem)

    def _record(self, gpu: Gpu, reading: Reading) -> None:
        for counter, value in reading.values.items():
            gpu.gauges.set(_LABELS[counter], value, reading.at)
        for reason in dict.fromkeys(reading.gaps.values()):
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
            gpu.has_local_pids = reading.has_local_pids
        if gpu.processes or gpu.memory_gauges:
            self._record_memory(gpu, reading.at)
        if reading.failure:
            log.error("GPU %d has failed: %s", gpu.identity.index, reading.failure)
            gpu.gauges.mark(Label("GPU failed", "gpu"), reading.at, {"reason": reading.failure})
            gpu.failure = reading.failure
            _end_gauges(gpu, reading.at, reading.failure)

    def _record_memory(self, gpu: Gpu, at: int) -> None:
        """Records each process's memory. A client's goes to its owner's files, and no others."""
        for pid in gpu.memory_gauges.keys() - gpu.processes.keys():
            gauges, label = gpu.memory_gauges.pop(pid)
            gauges.set(label, 0, at)
            gauges.forget(label)
        for pid, size in gpu.processes.items():
            own = self._gauges_of_client(pid) if gpu.has_local_pids else None
            name = f"gpu{gpu.identity.index}_memory" if own else f"process_memory {pid}"
            gauges = own or gpu.unconnected
            label = Label(name, "memory", unit="bytes")
            old_gauges, old_label = gpu.memory_gauges.get(pid, (gauges, label))
            if size is None or (old_gauges, old_label) != (gauges, label):
                old_gauges.forget(old_label)
            if size is not None:
                gpu.memory_gauges[pid] = gauges, label
                gauges.set(label, size, at)

    def _end_gauges(self, reason: str, at: int | None = None) -> None:
        for gpu in self.gpus.values():
            _end_gauges(gpu, at or time.monotonic_ns(), reason)


def _end_gauges(gpu: Gpu, at: int, reason: str) -> None:
    gpu.gauges.gap(list(_LABELS.values()), at, reason)
    for gauges, label in gpu.memory_gauges.values():
        gauges.forget(label)
    gpu.memory_gauges = {}
    gpu.processes = {}


async def _stop(child: Child) -> None:
    """Closes its stdin first: killing a monitor in mid-call has been seen to freeze a GPU."""
    assert child.stdin
    await child.stdin.aclose()
    with anyio.move_on_after(_EXIT_GRACE):
        await child.wait()
    with contextlib.suppress(ProcessLookupError), anyio.move_on_after(_EXIT_GRACE):
        if child.returncode is None:
            child.kill()
        await child.wait()
        await child.aclose()
