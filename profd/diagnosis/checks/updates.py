"""Steps in which the gradient scaler skipped the update, so that the model learned nothing."""

from collections.abc import Iterator

import numpy as np

from profd.diagnosis.detect import best_stretch
from profd.diagnosis.job import Finding, Job
from profd.diagnosis.wording import and_others, seconds, took, when
from profd.summaries.names import STEPS

_MIN_SKIPPED = 10
_MIN_SHARE = 0.1  # of the steps in some stretch
_USUAL_SHARE = 0.005  # at most; a healthy scaler skips about one in 2,000
_MAX_AT_START = 20  # a new scaler halves its scale at each skip, until that fits


def skipped_updates(job: Job) -> Iterator[Finding]:
    found = []
    for pid, process in job.processes:
        if loop := process.loops.get(STEPS):
            calls = loop.blocks["calls"]
            skipped = np.minimum(loop.blocks["skipped"], calls)  # a step may have two optimizers
            # In a long job a block has many steps, of which a burst may be a small part.
            allowed = np.minimum(_MIN_SHARE * calls, np.maximum(_USUAL_SHARE * calls, 1))
            rows = best_stretch(skipped - allowed)
            if (count := int(skipped[rows].sum())) >= (
                _MIN_SKIPPED if rows.start else _MAX_AT_START
            ):
                found.append((count, pid, loop, rows))
    if not found:
        return
    count, pid, loop, rows = max(found, key=lambda each: each[0])
    blocks, first = loop.blocks, rows.start
    done_in_first = max(int(blocks["calls"][first] - blocks["skipped"][first]), 0)
    steps = int(blocks["calls"][rows].sum()) - done_in_first
    step, at = int(blocks["number"][first]) + done_in_first, int(blocks["start"][first])
    cost = count * blocks["training"][rows].sum() / blocks["calls"][rows].sum()
    how_many = f"{count:,} of {steps:,} updates"
    if count >= steps and rows.stop == len(blocks["calls"]):
        how_many = f"every update: {count:,}"
    yield job.finding(
        "skipped_updates",
        pid,
        f"From step {step} of {loop.count:,}, at {when(at)}, the gradient scaler of {job.who(pid)} "
        f"skipped {how_many}. Those steps took {took(cost)}, and did not change the model."
        + and_others(len(found) - 1),
        "the marks `skipped update` in the trace",
        "The gradients were infinite or NaN. Check the loss and the data at that step, lower the "
        "learning rate or use bfloat16, and resume from a checkpoint before it.",
        step=step,
        time=seconds(at),
        skipped=count,
        steps=loop.count,
        cost_s=seconds(cost),
    )
