"""Gives ranges their share of the GPU counters, from the GPUs that their process really used."""

import math
import re

import numpy as np

from profd.summaries.building.counters import Counter, Curve
from profd.summaries.tables import GPU_SUMS, Floats, Integers, Window
from profd.trace.format import Manifest

_FINEST_RESOLUTION = 10**8  # ns: NVML's own, however often it is asked
_MIN_FOREIGN_MEMORY = 2 * 10**9  # bytes in use on a GPU beyond the process's own


def _rate_of(energy: Counter) -> Curve | None:
    """Derives watts from an energy counter, or returns None if it has too few readings.

    A repeated first reading is skipped, as it is older than its time says. A fall in the counter
    means that the driver was reloaded, and becomes a gap.
    """
    curve, skipped = energy.curve, int(energy.is_repeated[0])
    times, joules = curve.times[skipped:], curve.values[skipped:]
    if len(times) < 3:
        return None
    watts = np.diff(joules) / np.diff(times).clip(1) * 1e9
    watts[watts < 0] = math.nan
    return Curve(curve.times, np.pad(watts, (skipped, 1), "edge"), curve.end)


def _max_at_once(memories: list[Curve], window: Window) -> int:
    """The most processes that held memory at one time."""
    if not memories:
        return 0
    times = np.concatenate([curve.times for curve in memories]).clip(*window)
    return int(np.sum([curve.at(times) > 0 for curve in memories], axis=0).max())


def _resolution(counters: dict[str, Counter]) -> int:
    """Returns the polling period in ns, judged by energy, which changes at every poll."""
    gaps = np.diff(counters["energy"].curve.times) if "energy" in counters else ()
    return max(int(np.median(gaps)) if len(gaps) > 2 else 0, _FINEST_RESOLUTION)


class ProcessGpus:
    """The GPUs of one process."""

    def __init__(self, gpus: list[dict[str, Counter]], is_shared: bool) -> None:
        self.facts = {
            "gpu_resolution": max(map(_resolution, gpus)),
            "gpu_is_shared": int(is_shared),
        }
        self._count = len(gpus)
        self._utilizations = [each["utilization"].curve for each in gpus if "utilization" in each]
        self._powers: list[Curve] = []
        for counters in gpus:
            if "energy" in counters and (rate := _rate_of(counters["energy"])):
                self._powers.append(rate)
            elif "power" in counters:
                self._powers.append(counters["power"].curve)

    def use_between(self, starts: Integers, stops: Integers) -> dict[str, Floats]:
        """Returns the columns GPU_SUMS for these intervals."""
        observed, busy, metered, energy = np.zeros((4, len(starts)))
        for curve in self._utilizations:
            known, area = curve.between(starts, stops)
            observed += known / self._count
            busy += area / (100 * self._count)
        for curve in self._powers:
            known, area = curve.between(starts, stops)
            metered += known / self._count
            energy += area / 1000  # from W ns to microjoules
        time = (stops - starts).astype(np.float64)
        return dict(zip(GPU_SUMS, (time, observed, busy, metered, energy), strict=True))


class Gpus:
    """The GPUs in one trace, by the pids that stand for them."""

    def __init__(
        self, counters: dict[int, dict[str, Counter]], manifest: Manifest, base: int
    ) -> None:
        """`base` is the time from which the manifest counts."""
        self._counters = counters
        self._manifest = manifest
        self._base = base
        self._gpus = {pid: each for pid, each in manifest.processes.items() if each.uuid}

    def used_by(self, pid: int) -> list[int]:
        """Those that the process itself reports, or else on which the driver saw its memory."""
        reported = [gpu for gpu in self._gpus if self._reports(pid, gpu)]
        return reported or [gpu for gpu in self._gpus if self._memory(pid, gpu)]

    def of_process(self, pid: int) -> ProcessGpus | None:
        if not (gpus := self.used_by(pid)):
            return None
        is_shared = any(self._is_shared(pid, gpu) for gpu in gpus)
        return ProcessGpus([self._counters.get(gpu, {}) for gpu in gpus], is_shared)

    def _reports(self, pid: int, gpu: int) -> bool:
        return self._gpus[gpu].uuid in self._manifest.processes[pid].gpus

    def _memory(self, pid: int, gpu: int) -> Curve | None:
        index = re.match(r"GPU (\d+)", self._gpus[gpu].name)
        found = index and self._counters.get(pid, {}).get(f"gpu{index[1]}_memory")
        is_there = self._gpus[gpu].host == self._manifest.processes[pid].host
        return found.curve if found and is_there and (found.curve.values > 0).any() else None

    def _is_shared(self, pid: int, gpu: int) -> bool:
        presence = self._manifest.presence
        here = presence[pid]
        for other in presence.keys() & self._manifest.processes.keys():
            there = presence[other]
            is_beside = other != pid and there.first < here.last and here.first < there.last
            if is_beside and (self._reports(other, gpu) or self._memory(other, gpu)):
                return True
        counters = self._counters.get(gpu, {})
        mine, used = self._memory(pid, gpu), counters.get("memory_used")
        unconnected = {
            name: each.curve
            for name, each in counters.items()
            if name.startswith("process_memory ")
        }
        is_listed = unconnected.pop(f"process_memory {pid}", None) or mine
        lifetime = self._base + here.first, self._base + here.last
        # If the driver does not list its pid, one of the others may be itself, by its host pid.
        if _max_at_once(list(unconnected.values()), lifetime) > (0 if is_listed else 1):
            return True
        # Another user's client is in no trace of ours, but its memory shows.
        if not mine or not used:
            return False
        rest = (used.curve.at(mine.times) - mine.values)[mine.values > 0]
        return bool((rest > _MIN_FOREIGN_MEMORY).all())
