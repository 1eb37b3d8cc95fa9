"""Compares the time of a step without profd, with it, and under torch.profiler."""

import os
from contextlib import closing
from pathlib import Path

from profd.launch.private_daemon import PrivateDaemon

from ..trace import Trace

RUNS = 3
ROUNDS = 6
MAX_PERCENT = 1  # that `auto` may add to a GPU-bound step, beyond twice the standard error


def _describe(result):
    added = (
        f"{way} adds {percent:.1f}% ± {result['errors'][way]:.1f}"
        for way, percent in result["added"].items()
    )
    return f"{result['step_ms']:.2f} ms a step; {', '.join(added)}"


def run(check):
    traces = Path("traces").absolute()
    with closing(PrivateDaemon({"output_dir": traces})) as daemon:
        os.environ["PROFD_SOCKET"] = str(daemon.socket)
        gpu_bound, launch_bound = (
            check.run_plain(load, "step_times", load, RUNS, ROUNDS)
            for load in ("gpu_bound", "launch_bound")
        )
    if not Trace(sorted(traces.rglob("*.json.gz"))).ranges("gpu_time", "step"):
        check.expect(False, "profd timed no step")
    is_cheap = gpu_bound["added"]["auto"] <= MAX_PERCENT + 2 * gpu_bound["errors"]["auto"]
    check.expect(is_cheap, f"GPU-bound model: {_describe(gpu_bound)}")
    check.note(f"launch-bound model: {_describe(launch_bound)}")
