"""What recording adds to a training step, beside torch.profiler. It runs a job of the GPU kit."""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.report import show
from tests.simgpu.build import build
from tests.simgpu.machine import Machine

CHECKOUT = Path(__file__).parent.parent
RUNS = int(os.environ.get("BENCH_ROUNDS", 12))
ROUNDS = 20  # in each run
# Without these, like processes differ by a percent or two in how often malloc gives its heap back.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_MMAP_THRESHOLD_": 2**25}
MODULE_CALLS = 2000  # in a step of the load `calls`


def _step_times(host, load, runs, wrapper=(), env=None):
    result = host.root / "result.json"
    environment = {"GPU_KIT_RESULT": result, "PYTHONPATH": CHECKOUT / "tests", **STEADY_HEAP}
    command = *wrapper, sys.executable, "-m", "gpu_kit.jobs.step_times", load, runs, ROUNDS
    with (host.root / "errors").open("w+") as errors:
        code = host.spawn(*command, env=environment | (env or {}), stderr=errors).wait()
        errors.seek(0)
        assert code == 0, errors.read()[-2000:]
    return json.loads(result.read_text())


def _show(title, result):
    show(title, result["step_ms"], "ms")
    for way, percent in result["added"].items():
        show(f"  {way} adds", percent, "%", at_most=1 if way == "auto" else None)
        show("    standard error", result["errors"][way], "%")


def _check(host, daemon):
    assert daemon.status()["lost"] == {} and "with PyTorch" not in daemon.log
    assert host.rows("stats", "--name", ".0"), "no layer was recorded"


def measure(host):
    daemon = host.daemon()
    one_core = "taskset", "--cpu-list", min(os.sched_getaffinity(0))
    _show("A step of GPT-2 on a CPU", _step_times(host, "gpt2", RUNS, one_core))
    calls = _step_times(host, "calls", RUNS, one_core)
    call_ns = calls["step_ms"] * 1e6 / MODULE_CALLS
    show("A call of an empty module", call_ns, "ns")
    show("  auto adds", call_ns * calls["added"]["auto"] / 100, "ns", at_most=100)
    show("    standard error", call_ns * calls["errors"]["auto"] / 100, "ns")
    show("  all layers adds", call_ns * calls["added"]["all layers"] / 100, "ns")
    _check(host, daemon)


def measure_on_simulator(host):
    if version("torch").endswith("+cpu"):
        print("  not measured: it needs the CUDA build. Run `make bench-sim`")
        return
    simulator, daemon = build(host.root / "simulator"), host.daemon()
    for load, kernel_us in ("gpu_bound", 200), ("launch_bound", 2):
        environment = Machine(simulator, host.root / load).environment
        environment |= {"SIMGPU_KERNEL_US": kernel_us}
        result = _step_times(host, load, RUNS, env=environment)
        _show(f"A step on the simulated GPU: {load}", result)
    _check(host, daemon)
