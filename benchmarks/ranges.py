"""What a range costs the traced program, while a real daemon records it."""

import json
import sys
from pathlib import Path

from benchmarks.range_loops import PASSES, ROUNDS
from benchmarks.report import show
from tests.support.native import NSYS, nsys_query, run_under_nsys

LOOPS = Path(__file__).with_name("range_loops.py")


def _under_nsys(host):
    output = run_under_nsys(host, sys.executable, LOOPS, "nvtx")
    ((recorded,),) = nsys_query(host, "select count(*) from NVTX_EVENTS")
    assert recorded >= 2 * PASSES * ROUNDS, f"this nsys recorded only {recorded} ranges"
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def measure(host):
    daemon = host.daemon(max_total_size="100MB")
    ns = json.loads(host.run(sys.executable, LOOPS, "profd").stdout)
    assert daemon.status()["lost"] == {}
    daemon.stop()
    show("with profd.range", ns["range"], "ns")
    show("  the object reused", ns["range reused"], "ns")
    show("  with one int in args", ns["range with args"], "ns")
    show("    against none", ns["range with args"] / ns["range"], "x", at_most=2)
    show("  an empty Python context manager", ns["empty"], "ns")
    show("  profd against it", ns["range"] / ns["empty"], "x", at_most=1)
    show("async with profd.range", ns["range async"], "ns")
    show("  an empty async context manager", ns["empty async"], "ns")
    show("  profd against it", ns["range async"] / ns["empty async"], "x", at_most=1)

    if not NSYS:
        print("  not measured: nvtx under Nsight Systems. Put nsys on PATH, or set NSYS")
        return
    ns |= _under_nsys(host)
    show("nvtx.annotate under Nsight Systems", ns["annotate"], "ns")
    show("  profd is cheaper by", ns["annotate"] / ns["range"], "x", at_least=5)
    show("  the object reused", ns["annotate reused"], "ns")
    show("  profd, also reused, is cheaper by", ns["annotate reused"] / ns["range reused"], "x")
