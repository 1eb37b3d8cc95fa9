"""The CPU time of `profctl run` around a command that does nothing."""

import statistics
import sys

from benchmarks.report import show
from benchmarks.usage import cost_of, cpu_seconds
from tests.support.host import BIN

ROUNDS = 9
COMMAND = sys.executable, "-c", "pass"
WITH_A_RANGE = (
    sys.executable,
    "-c",
    "import profd\nwith profd.range('x'): pass",
)


def _cpu(host, *command):
    """With that of its children, such as a private daemon."""
    return statistics.median(cost_of(host, *command).cpu_seconds for _ in range(ROUNDS))


def measure(host):
    run = BIN / "profctl", "run", "--"
    show("python -c pass", _cpu(host, *COMMAND), "s")
    show("  under profctl run, with a private daemon", _cpu(host, *run, *COMMAND), "s")
    daemon = host.daemon()
    before = cpu_seconds(daemon)
    show("  under profctl run, with a running daemon", _cpu(host, *run, *COMMAND), "s")
    show("    that daemon's part, in addition", (cpu_seconds(daemon) - before) / ROUNDS, "s")
    show(
        "One range, under profctl run, with a running daemon", _cpu(host, *run, *WITH_A_RANGE), "s"
    )
