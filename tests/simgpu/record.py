"""Runs a scenario under `profctl run`, as a user would, and keeps the simulator's truth.

`python -m tests.simgpu.record [NAME…]` records the traces in tests/data/simgpu anew.
"""

import gzip
import json
import sys
from contextlib import closing
from pathlib import Path

from tests.simgpu.build import build
from tests.simgpu.machine import Machine, Truth
from tests.simgpu.plans import PLANS
from tests.support.host import Host
from tests.support.neutral import without_this_machine
from tests.support.paths import CHECKOUT

STORED = CHECKOUT / "tests/data/simgpu"
WITHOUT_TORCH = "absent_rank_without_torch"  # that plan, recorded with no --torch
NAMES = [*PLANS, WITHOUT_TORCH]

_LAUNCHER = Path(__file__).with_name("launch.py")


def record(host, built, name, *settings):
    """Returns the exported trace, and each rank's truth."""
    plan, flags = ("absent_rank", []) if name == WITHOUT_TORCH else (name, ["--torch"])
    flags += [f"--set={each}" for each in settings]
    machine = Machine(built, host.root / f"{name}.gpu", PLANS[plan].ranks)
    trace = host.root / f"{name}.json.gz"
    preloading = "env", f"LD_PRELOAD={machine.environment['LD_PRELOAD']}"
    host.profctl(
        *("run", *flags, "-o", trace, "--", *preloading, sys.executable, _LAUNCHER, plan),
        env=machine.nvml_environment | {"PROFD_GPU_PERIOD": None},
        code=int(plan == "absent_until_timeout"),
    )
    return trace, machine.truth()


def stored(name):
    """What `record` returned when this scenario was last stored."""
    truths = json.loads((STORED / f"{name}.truth.json").read_text())
    return STORED / f"{name}.json.gz", [Truth(**each) for each in truths]


def _store(host, built, name):
    """With few samples and no layers, to keep it small, and with nothing of this machine's."""
    trace, truths = record(host, built, name, "sample_rate=3")
    lines = gzip.decompress(trace.read_bytes()).decode().splitlines(keepends=True)
    text = "".join(line for line in lines if '"cat":"operator"' not in line)
    text = without_this_machine(text, host.root)
    (STORED / trace.name).write_bytes(gzip.compress(text.encode(), mtime=0))
    rows = ",\n".join(json.dumps(each._asdict()) for each in truths)
    (STORED / f"{name}.truth.json").write_text(f"[{rows}]\n")


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    with closing(Host()) as host:
        built = build(host.root / "simulator")
        for name in sys.argv[1:] or NAMES:
            _store(host, built, name)
