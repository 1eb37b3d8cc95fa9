"""What a range costs a C program, through profd.h and through NVTX."""

from pathlib import Path

from benchmarks.report import show
from tests.support.native import INJECTED, NSYS, compile_c, nvtx_flags, profd_flags, run_under_nsys


def _times(output):
    lines = (line.split() for line in output.splitlines() if line.startswith("ns "))
    return {name: float(ns) for _, name, ns in lines}


def measure(host):
    daemon = host.daemon(max_total_size="100MB")
    source = Path(__file__).with_name("c_loops.c")
    program = compile_c(host, "loops", source, "-O2", *nvtx_flags(), *profd_flags(host))
    ours = _times(host.run(program, "profd", env=INJECTED).stdout)
    assert daemon.status()["lost"] == {}
    daemon.stop()
    show("profd_begin_range and profd_end_range", ours["profd"], "ns")
    show("nvtxRangePushA and nvtxRangePop, under profd", ours["nvtx"], "ns")
    if not NSYS:
        print("  not measured: NVTX under Nsight Systems. Put nsys on PATH, or set NSYS")
        return
    theirs = _times(run_under_nsys(host, program))
    show("  the same under Nsight Systems", theirs["nvtx"], "ns")
    show("  with a registered string", theirs["registered"], "ns")
    show(
        "profd.h is cheaper than the better by",
        min(theirs.values()) / ours["profd"],
        "x",
        at_least=1.5,
    )
