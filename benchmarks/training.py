"""What `profctl run --torch` adds to a training step, beside torch.profiler."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.report import show
from tests.support.host import BIN
from tests.support.traces import Trace

LOOP = Path(__file__).with_name("training_loop.py")
# Two processes differ by a few percent in their luck with memory, so there are several of each.
LIVES, WARM_UP, ROUNDS = 6, 5, 40


def _step(program, how="plain"):
    print(how, file=program.stdin, flush=True)
    return float(program.reached())


def _one_life(host):
    """Each takes a step in turn, on one core, so that a change in its speed reaches them all."""
    loop = ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), sys.executable, LOOP]
    quiet = {"stderr": subprocess.DEVNULL}
    plain, profiled = host.spawn(*loop, **quiet), host.spawn(*loop, **quiet)
    recorded = host.spawn(BIN / "profctl", "run", "--torch", "--", *loop, **quiet)
    rounds = [
        (_step(plain), _step(recorded), _step(profiled, "profiler"))
        for _ in range(WARM_UP + ROUNDS)
    ]
    for program in plain, recorded, profiled:
        program.communicate()
    return rounds[WARM_UP:]


def measure(host):
    daemon = host.daemon()
    rounds = [each for _ in range(LIVES) for each in _one_life(host)]
    daemon.stop()
    trace, steps = Trace(*host.files()), LIVES * (WARM_UP + ROUNDS)
    assert len(trace.ranges("GPT2LMHeadModel.backward")) == steps and trace.lost() == {}
    ours, theirs = (
        statistics.median((each[column] / each[0] - 1) * 100 for each in rounds)
        for column in (1, 2)
    )
    show("A step of GPT-2, unrecorded", statistics.median(each[0] for each in rounds) * 1e3, "ms")
    show("  ranges in each", len(trace.ranges()) // steps, "")
    show("  profctl run --torch adds", ours, "%", at_most=3)
    show("  torch.profiler adds, before it processes or saves anything", theirs, "%")
