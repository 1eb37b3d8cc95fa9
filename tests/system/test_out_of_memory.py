"""The out-of-memory killer is told from any other SIGKILL, in a cgroup of the test's own."""

import os
import sys

import pytest

import profd
from profd.sources.cgroups import memory_cgroup_of
from tests.support.analysis import only_finding
from tests.support.host import until
from tests.support.requirements import require

LIMIT = 200 * 2**20


@pytest.fixture
def cgroup(host):
    """The folder of a new cgroup whose parent has the limit, as under Slurm."""
    own = memory_cgroup_of(os.getpid())
    require(own and os.access(own.folder, os.W_OK), "permission to make a memory cgroup")
    limited = own.folder / host.root.name
    (inner := limited / "task").mkdir(parents=True)
    try:
        require((limited / own.files.limit).exists(), "a cgroup with the memory controller")
        (limited / own.files.limit).write_text(str(LIMIT))
        for name, value in ("memory.swappiness", "0"), ("memory.swap.max", "0"):
            if (limited / name).exists():
                (limited / name).write_text(value)
        yield inner
    finally:
        host.kill_processes()
        inner.rmdir()
        limited.rmdir()


def start_in(cgroup, host, daemon, how):
    enter = "sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"
    program = host.spawn(*enter, sys.executable, host.copy_program("endings/ends"), how)
    program.reached()
    until(lambda: program.pid in [client["pid"] for client in daemon.status()["clients"]])
    return program


def test_only_the_victim_is_blamed_on_memory(host, daemon, cgroup):
    bystander = start_in(cgroup, host, daemon, "keeps_running")
    victim = start_in(cgroup, host, daemon, "uses_all_memory")
    victim.communicate("\n")
    daemon.status()  # by which it has seen the victim's end
    bystander.kill()
    bystander.wait()
    paths = daemon.dump()

    finding = only_finding(profd.load(paths, pid=victim.pid).advise(), "crash")
    assert "by the out-of-memory killer: its cgroup's limit is 209.7 MB" in finding["message"]
    assert "`load`" in finding["message"]
    assert finding["evidence"]["memory_limit"] == LIMIT
    assert finding["evidence"]["memory_peak"] == pytest.approx(LIMIT, rel=0.02)

    finding = only_finding(profd.load(paths, pid=bystander.pid).advise(), "crash")
    assert "was killed by SIGKILL" in finding["message"]
    assert "out_of_memory" not in finding["evidence"]
