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
# Two like processes differ by a percent or two, mostly in how often malloc gives its heap back and
# faults it in again. So there are many of each.
LIVES, WARM_UP, ROUNDS = 16, 5, 30
PLAIN, RECORDED, PROFILED = range(3)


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


def _percent_added(rounds, column):
    return statistics.median((each[column] / each[PLAIN] - 1) * 100 for each in rounds)


def measure(host):
    daemon = host.daemon()
    lives = [_one_life(host) for _ in range(LIVES)]
    rounds = [each for life in lives for each in life]
    daemon.stop()
    trace, steps = Trace(*host.files()), LIVES * (WARM_UP + ROUNDS)
    assert len(trace.ranges("GPT2LMHeadModel.backward")) == steps and trace.lost() == {}
    low, _, high = statistics.quantiles(_percent_added(life, RECORDED) for life in lives)
    step = statistics.median(each[PLAIN] for each in rounds)
    show("A step of GPT-2, unrecorded", step * 1e3, "ms")
    show("  ranges in each", len(trace.ranges()) // steps, "")
    show("  profctl run --torch adds", _percent_added(rounds, RECORDED), "%", at_most=3)
    show("    a quarter of the processes see less than", low, "%")
    show("    a quarter see more than", high, "%")
    theirs = _percent_added(rounds, PROFILED)
    show("  torch.profiler adds, before it processes or saves anything", theirs, "%")
