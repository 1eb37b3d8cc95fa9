"""Polls one GPU, in the poller: decides when each probe is due, and handles NVML's errors."""

import time
from dataclasses import dataclass
from typing import Any

import pynvml as nvml

from profd.sources.gpu.pids import PidCheck
from profd.sources.gpu.probes import Probe, probes_for, process_memory
from profd.sources.gpu.report import Identity, Reading

# The probe's next variant is tried.
_UNSUPPORTED = {
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    nvml.NVML_ERROR_INVALID_ARGUMENT,
    26,  # DEPRECATED, which older bindings do not name
}
# The counter keeps its last value, unless it is a rate.
_NOTHING_NEW = {
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_NO_DATA,
    nvml.NVML_ERROR_TIMEOUT,
    nvml.NVML_ERROR_INSUFFICIENT_SIZE,
}
# This GPU is not polled again.
_GPU_FAILED = {
    nvml.NVML_ERROR_GPU_IS_LOST,
    nvml.NVML_ERROR_RESET_REQUIRED,
    nvml.NVML_ERROR_INSUFFICIENT_POWER,
    nvml.NVML_ERROR_IRQ_ISSUE,
    nvml.NVML_ERROR_CORRUPTED_INFOROM,
}
# The poller exits, and the daemon starts another.
_DRIVER_GONE = {
    nvml.NVML_ERROR_UNINITIALIZED,
    nvml.NVML_ERROR_DRIVER_NOT_LOADED,
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    nvml.NVML_ERROR_GPU_NOT_FOUND,
}
_RETRY_UNSUPPORTED = 60.0  # seconds before a probe with no working variant is tried again
_BASE_BACKOFF = 0.05  # seconds; doubled for each failure in a row
_MAX_BACKOFF = 2.0  # seconds
_MAX_PASSING_FAILURES = 5  # a call that has worked can answer NOT_SUPPORTED for a moment
_STALE_HANDLE_TIMEOUT = 3.0  # seconds in which every call fails, before the poller is replaced
_PROCESS_PERIOD = 1.0  # seconds between reads of a GPU's list of processes


class DriverError(Exception):
    """NVML is unusable. Only a new process can recover, since the library cannot be reloaded."""


def explain(error: Any) -> str:
    """Describes an NVMLError for the user."""
    advice = {
        nvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver (libnvidia-ml.so.1 was not found)",
        nvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
        nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
            "the NVIDIA library and kernel module differ in version; a reboot usually fixes that"
        ),
        nvml.NVML_ERROR_NO_PERMISSION: "no permission to use the NVIDIA driver",
    }
    return advice.get(error.value, f"NVML error {error.value}: {error}")


def _driver_version() -> str | None:
    try:
        return str(nvml.nvmlSystemGetDriverVersion()) or None
    except (UnicodeDecodeError, nvml.NVMLError):
        return None


@dataclass
class _Schedule:
    """Which of a probe's variants is in use, and when to read it next."""

    probe: Probe
    variant: int = 0
    due: float = 0
    failures: int = 0
    has_worked: bool = False


class Device:
    """One GPU. It remembers what it has reported, so that a reading holds only changes."""

    def __init__(self, index: int, poll_period: float) -> None:
        self.handle = nvml.nvmlDeviceGetHandleByIndex(index)
        try:
            name = nvml.nvmlDeviceGetName(self.handle)
        except (UnicodeDecodeError, nvml.NVMLError):  # some WSL drivers garble it
            name = "unknown model"
        self.identity = Identity(
            index, nvml.nvmlDeviceGetUUID(self.handle), name, _driver_version()
        )
        self.failed = False
        self._slack = poll_period / 2  # or jitter would make a probe miss every other poll
        self._schedules = [_Schedule(probe) for probe in probes_for(self.handle, poll_period)]
        self._values: dict[str, float] = {}
        self._processes: dict[int, int | None] | None = None
        self._pid_check = PidCheck()
        self._has_local_pids = True
        self._processes_due = 0.0
        self._failing_since: float | None = None
        self._successful_reads = 0

    def poll(self) -> Reading:
        """Reads the probes that are due. Raises DriverError."""
        reading = Reading(self.identity.uuid, time.monotonic_ns())
        if self.failed:
            return reading
        now = reading.at / 1e9
        self._successful_reads = 0
        try:
            for schedule in self._schedules:
                if schedule.due <= now:
                    self._read(schedule, reading, now)
            if self._processes_due <= now:
                self._read_processes(reading, now)
        except nvml.NVMLError as error:
            self.failed = True
            reading.failure = explain(error)
        self._check_handle(reading, now)
        return reading

    def _read(self, schedule: _Schedule, reading: Reading, now: float) -> None:
        probe = schedule.probe
        variant = probe.variants[schedule.variant]
        schedule.due = now + variant.period - self._slack
        try:
            values = variant.read()
        except nvml.NVMLError as error:
            _raise_if_fatal(error)
            if probe.is_rate or error.value not in _NOTHING_NEW:
                self._leave_gap(probe.counters, reading, explain(error))
            if error.value not in _NOTHING_NEW:
                _back_off(schedule, error.value, now)
            return
        schedule.failures = 0
        schedule.has_worked = True
        self._successful_reads += 1
        if not values:
            self._leave_gap(probe.counters, reading, "the last two readings give no rate")
        for counter, value in zip(probe.counters, values, strict=False):
            if value is None:
                self._leave_gap((counter,), reading, "the driver has no value")
            elif value != self._values.get(counter):
                reading.values[counter] = self._values[counter] = value

    def _leave_gap(self, counters: tuple[str, ...], reading: Reading, reason: str) -> None:
        for counter in counters:
            if self._values.pop(counter, None) is not None:
                reading.gaps[counter] = reason

    def _read_processes(self, reading: Reading, now: float) -> None:
        self._processes_due = now + _PROCESS_PERIOD - self._slack
        try:
            processes = process_memory(self.handle)
        except nvml.NVMLError as error:
            _raise_if_fatal(error)
            if error.value in _NOTHING_NEW:
                return
            processes = dict.fromkeys(self._processes or ())
        are_local = self._pid_check.are_local(processes)
        if (processes, are_local) != (self._processes, self._has_local_pids):
            reading.processes = self._processes = processes
            reading.has_local_pids = self._has_local_pids = are_local

    def _check_handle(self, reading: Reading, now: float) -> None:
        """Raises DriverError once every call has failed for a while, as with a stale handle."""
        if self._successful_reads or self.failed:
            self._failing_since = None
        elif reading.gaps and self._failing_since is None:
            self._failing_since = now
        elif self._failing_since is not None and now - self._failing_since > _STALE_HANDLE_TIMEOUT:
            raise DriverError(f"every NVML call for GPU {self.identity.index} fails")


def _raise_if_fatal(error: Any) -> None:
    if error.value in _DRIVER_GONE:
        raise DriverError(explain(error))
    if error.value in _GPU_FAILED:
        raise error


def _back_off(schedule: _Schedule, code: int, now: float) -> None:
    schedule.failures += 1
    may_recover = schedule.has_worked and schedule.failures <= _MAX_PASSING_FAILURES
    if code in _UNSUPPORTED and not may_recover:
        schedule.variant = (schedule.variant + 1) % len(schedule.probe.variants)
        schedule.failures = 0
        schedule.has_worked = False
        schedule.due = now if schedule.variant else now + _RETRY_UNSUPPORTED
    else:
        pause = min(_BASE_BACKOFF * 2 ** min(schedule.failures, 10), _MAX_BACKOFF)
        schedule.due = max(schedule.due, now + pause)
