"""Runs PyTorch programs from a cold start, and reads their traces.

Most tests start theirs through support/fork_server.py, which is much quicker.
"""

from importlib.util import find_spec

from profd.launch.environment import recording_environment
from tests.support.host import BIN
from tests.support.requirements import require
from tests.support.traces import Trace

# Of every PyTorch program: it computes on one thread, and gloo stays on loopback.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

# Two ranks, which meet on a port that the kernel picks.
TORCHRUN = [
    BIN / "torchrun",
    "--nproc-per-node=2",
    "--local-addr=127.0.0.1",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
]

# The forward ranges of the models in programs/lib/torch_models.py, in order.
BLOCK = ["", ".fc1", ".act", ".fc2", ".act#1"]
NET = ["Net", *(f"Net.layers.{n}{part}" for n in range(2) for part in BLOCK)]


def require_torch():
    require(find_spec("torch"), "PyTorch")


def start_cold(host, name, *arguments, job="job", torch=True, env=None):
    """Starts tests/programs/NAME.py in a new Python, in the environment of `profctl run --torch`.

    `torch=False` leaves out `--torch`.
    """
    require_torch()
    environment = ENVIRONMENT | recording_environment({}, host.socket, job, torch) | (env or {})
    return host.start(name, *arguments, env=environment)


def run_under_profctl(host, *command, env=None):
    """Runs a command under the real `profctl run --torch`, and returns its trace."""
    require_torch()
    words = ["run", "--torch", "-o", "out.json", "--", *command]
    host.profctl(*words, env=ENVIRONMENT | (env or {}))
    return Trace(host.root / "out.json")


def in_category(trace, category, name=None, pid=None):
    """The ranges of one category, by start."""
    ranges = trace.ranges(name)
    return [each for each in ranges if each["cat"] == category and pid in (None, each["pid"])]


def operators(trace, pid=None):
    """The names of the layers' ranges, by start."""
    return [each["name"] for each in in_category(trace, "operator", pid=pid)]


def inside(trace, outer):
    """The ranges of the same process that start during `outer`."""
    return [
        each
        for each in trace.ranges()
        if each["pid"] == outer["pid"] and outer["ts"] < each["ts"] < outer["ts"] + outer["dur"]
    ]


def during(outer, events):
    """Those of the events that start during the range `outer`."""
    return [each for each in events if outer["ts"] <= each["ts"] <= outer["ts"] + outer["dur"]]


def at_step_ends(trace, counter):
    """A counter's value at the end of each step, or None before its first."""
    events = [each for each in trace.events if each["ph"] == "C" and each["name"] == counter]
    events.sort(key=lambda each: each["ts"])
    values = [None, *trace.counter(counter)]
    ends = (step["ts"] + step["dur"] for step in trace.ranges("step"))
    return [values[sum(each["ts"] <= end for each in events)] for end in ends]


def count_in_steps(trace, name):
    """For each step, how many ranges of this name it holds."""
    return [
        [each["name"] for each in inside(trace, step)].count(name) for step in trace.ranges("step")
    ]
