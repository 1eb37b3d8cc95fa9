"""Measures profd beside its peers: python -m benchmarks.run [PART...]"""

import os
import platform
import sys
from contextlib import closing

from benchmarks import (
    analysis,
    c_ranges,
    forks,
    hosts,
    idle,
    night,
    ranges,
    sampler,
    servers,
    start_up,
    throughput,
    training,
)
from tests.support.host import Host

PARTS = {
    "ranges": ranges.measure,
    "c": c_ranges.measure,
    "throughput": throughput.measure,
    "args": throughput.measure_args,
    "summaries": throughput.measure_summaries,
    "forks": forks.measure,
    "idle": idle.measure,
    "start_up": start_up.measure,
    "sampler": sampler.measure,
    "budget": sampler.measure_budget,
    "training": training.measure,
    "simulator": training.measure_on_simulator,
    "servers": servers.measure,
    "watcher": servers.measure_watcher,
    "analysis": analysis.measure,
    "night": night.measure,
    "hosts": hosts.measure,
}


def main():
    names = sys.argv[1:] or list(PARTS)
    if unknown := set(names) - set(PARTS):
        sys.exit(f"unknown part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in names:
        print(f"\n{name}")
        with closing(Host()) as host:
            PARTS[name](host)


if __name__ == "__main__":
    main()
