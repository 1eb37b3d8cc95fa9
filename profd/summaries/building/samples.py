"""The tables `samples` and `last_samples`: the time at each stack, and each thread's last."""

import numpy as np
from numpy.typing import NDArray

from profd.events import RUNNABLE, RUNNING, Batch
from profd.stacks import NOT_SAMPLED, Stack
from profd.summaries.building.intervals import Intervals, holds
from profd.summaries.building.options import Options
from profd.summaries.tables import TableSet, reduce_runs, run_starts, runs
from profd.trace.schema import task_track_id

MAX_THREADS = 256  # of one process, whose last sample is kept
_ENDING_SAMPLES = 8  # a Python thread that is ending has no frames left; look this far back
_SAMPLE = np.dtype(
    [
        ("tid", "u4"),
        ("task", "u4"),
        ("stack", "i4"),
        ("is_running", "?"),
        ("is_runnable", "?"),
        ("stop", "i8"),
        ("weight", "i8"),
    ]
)
Samples = NDArray[np.void]  # of that type


class CollectedSamples:
    """The samples of one process in one trace."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._stacks: dict[Stack, int] = {}
        self._samples = bytearray()

    @property
    def size(self) -> int:
        return len(self._samples)

    @property
    def samples(self) -> Samples:
        return np.frombuffer(self._samples, _SAMPLE)

    @property
    def stacks(self) -> list[Stack]:
        """A sample's `stack` is an index into these."""
        return list(self._stacks)

    def add(self, batch: Batch) -> None:
        """Takes a batch that has only samples. Each stands for the time before it was taken."""
        options, rows = self._options, batch.rows
        since, until = options.window
        numbers = [
            self._stacks.setdefault(each.stack, len(self._stacks)) if each.stack else -1
            for each in batch.details
        ]
        samples = np.empty(len(rows), _SAMPLE)
        samples["tid"], samples["task"] = rows["tid"], rows["task"]
        samples["stack"] = np.array(numbers)[rows["details"]]
        for column, label in ("is_running", RUNNING), ("is_runnable", RUNNABLE):
            samples[column] = np.array([each == label for each in batch.labels])[rows["label"]]
        samples["stop"] = np.minimum(rows["start"], until)
        weights = (rows["end"] / 1000).round().astype(np.int64) * 1000  # as a trace has them
        samples["weight"] = samples["stop"] - np.maximum(rows["start"] - weights, since)
        is_kept = (samples["weight"] > 0) & (samples["stack"] >= 0)
        if options.track is not None:
            is_in_task = task_track_id(rows["task"].astype(np.int64)) == options.track
            is_kept &= is_in_task | ~samples["is_running"]
        self._samples += samples[is_kept].tobytes()

    def write(
        self, tables: TableSet, pid: int, within: Intervals | None, outside: Intervals
    ) -> list[Stack]:
        """Keeps the samples taken `within` and `outside` those times. Returns their stacks."""
        samples = self.samples
        if within is not None:
            samples = samples[holds(within, samples["stop"])]
        samples = samples[~holds(outside, samples["stop"])]
        if not len(samples):
            return []
        stacks = self.stacks
        ids = np.array([stack.id for stack in stacks], object)

        keys = "tid", "stack", "is_running", "is_runnable"
        by_stack = samples[np.lexsort([samples[key] for key in ("stop", *keys[::-1])])]
        table = {name: by_stack[name] for name in (*keys, "stop", "weight")}
        table["start"] = table["stop"] - table["weight"]
        table = reduce_runs(table, run_starts(*(table[key] for key in keys)), ["weight"], ["stop"])
        used = np.unique(table["stack"]).tolist()
        table["stack"] = ids[table["stack"]]
        tables.add("samples", len(table["tid"]), process=pid, **table)

        is_seen = np.array([stack.frames != (NOT_SAMPLED,) for stack in stacks])
        samples = samples[is_seen[samples["stack"]]]
        by_time = samples[np.lexsort((samples["stop"], samples["tid"]))]
        by_time, last_rows = by_time[[*keys, "stop"]], []
        for run in runs(by_time["tid"]):
            latest = by_time[run][-_ENDING_SAMPLES:][::-1].tolist()
            with_lines = [each for each in latest if stacks[each[1]].innermost_line]
            tid, stack, is_running, is_runnable, at = (with_lines or latest)[0]
            last_rows.append(
                (pid, tid, ids[stack], is_running or is_runnable, at, bool(with_lines))
            )
        tables.add_rows("last_samples", sorted(last_rows, key=lambda row: row[4])[-MAX_THREADS:])
        return [stacks[number] for number in used]
