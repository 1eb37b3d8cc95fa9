"""Reads from a GPU's counters whether it was throttled in a way that costs time."""

from typing import Any, NamedTuple

from profd.diagnosis.job import Job
from profd.diagnosis.wording import SECOND, seconds
from profd.sources.gpu.report import THROTTLE_REASONS

_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80  # by hardware, heat or a power brake
_POWER_CAP = 0x4
_CAPPED_CLOCK = 0.8  # of the highest clock; a busy GPU is often at its cap, so only less counts
_MIN_SHARE = 0.05
_MIN_TIME = SECOND
_ALWAYS_ENOUGH = 60 * SECOND

FOR_THROTTLING = (
    "Have its cooling and power supply checked, and its limit: `nvidia-smi -q -d POWER`. In a job "
    "of many ranks, one slow GPU slows them all."
)


class Throttling(NamedTuple):
    reasons: list[str]
    time: float
    share: float

    def evidence(self, job: Job, gpu: int) -> dict[str, Any]:
        facts = {"uuid": job.catalog.processes[gpu].uuid, "reasons": self.reasons}
        return facts | {"throttled_s": seconds(self.time), "share": round(self.share, 3)}


def throttled(job: Job, gpu: int) -> Throttling | None:
    if not (reasons := job.summary.levels.get((gpu, "throttle_reasons"))):
        return None
    clock = job.summary.levels.get((gpu, "sm_clock"))
    is_slow = clock and clock.mean < _CAPPED_CLOCK * clock.highest
    harmful = _SLOWDOWNS | (_POWER_CAP if is_slow else 0)
    masks = [mask for mask in reasons.time_by_value if mask & harmful]
    time = sum(reasons.time_by_value[mask] for mask in masks)
    if time < min(max(_MIN_SHARE * reasons.time, _MIN_TIME), _ALWAYS_ENOUGH):
        return None
    names = [
        name for bit, name in THROTTLE_REASONS.items() if any(bit & harmful & m for m in masks)
    ]
    return Throttling(names, time, time / reasons.time)
