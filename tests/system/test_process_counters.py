"""The counters of a process show what holds it back, and the memory that only it uses."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from profd.sources.cgroups import cpu_cgroup_of, memory_cgroup_of
from tests.support.host import Host, until
from tests.support.requirements import require
from tests.support.traces import Trace

pytestmark = pytest.mark.xdist_group("process_counters")

COPIED = 2**26  # bytes
MEMORY_LIMIT = 2**29


def new_cgroup(parent, name, cleanup):
    require(parent and os.access(parent.folder, os.W_OK), "permission to make a cgroup")
    folder = parent.folder / name
    if not folder.exists():  # under v2, both controllers have the same one
        folder.mkdir()
        cleanup.callback(until, lambda: is_removed(folder), "the cgroup's removal")
    return folder


def is_removed(folder):
    try:
        folder.rmdir()
    except OSError:  # its process is still exiting
        return False
    return True


@pytest.fixture(scope="module")
def counter():
    """Waits for a value of a counter of a forked child, and returns them all.

    The child has been put under a quota of 0.1 cores, and has then copied its parent's memory.
    """
    with ExitStack() as cleanup, closing(Host()) as host:
        own_cpu, own_memory = cpu_cgroup_of(os.getpid()), memory_cgroup_of(os.getpid())
        cpu = new_cgroup(own_cpu, host.root.name, cleanup)
        memory = new_cgroup(own_memory, host.root.name, cleanup)
        quota = cpu / ("cpu.cfs_quota_us" if own_cpu.is_v1 else "cpu.max")
        limit = memory / own_memory.files.limit
        require(quota.exists() and limit.exists(), "cgroups with the CPU and memory controllers")
        quota.write_text("10000")
        limit.write_text(str(MEMORY_LIMIT))

        daemon = host.daemon(sampler="off")
        program = host.start("daemon/copies_parents_memory")
        child = int(program.reached())
        traces = []

        def wait_for(name, is_wanted=lambda value: True, pid=child):
            def values():
                return [value for trace in traces for value in trace.counter(name, pid)]

            def has_arrived():
                traces.extend(map(Trace, daemon.dump()))
                return any(map(is_wanted, values()))

            if not any(map(is_wanted, values())):
                until(has_arrived, f"the counter {name}", pause=0.2)
            return values()

        wait_for("private_memory")
        program.go_on()
        for folder in cpu, memory:
            (folder / "cgroup.procs").write_text(str(child))
        yield wait_for


def test_copied_pages_show_in_private_memory_but_not_in_rss(counter):
    assert counter("private_memory", lambda size: size > COPIED)[0] < COPIED / 2
    assert max(counter("rss")) - min(counter("rss")) < COPIED / 2


def test_limits_follow_a_process_into_a_cgroup(counter):
    counter("cpu_limit", lambda cores: cores == 0.1)
    counter("memory_limit", lambda size: size == MEMORY_LIMIT)


def test_a_quota_shows_as_throttling_and_run_queue_delay(counter):
    counter("cpu_throttled", lambda percent: percent > 30)
    counter("run_queue_delay", lambda percent: percent > 50)


def test_a_change_of_affinity_is_followed(counter):
    values = counter("cpus_allowed", lambda cores: cores == 1)
    assert values[0] == len(os.sched_getaffinity(0))


def test_threads_are_counted(counter):
    assert set(counter("threads")) == {2}


@pytest.mark.parametrize("name", ["major_faults", "disk_read", "disk_write"])
def test_a_process_that_uses_no_disk_has_a_rate_of_zero(counter, name):
    counter(name, lambda rate: rate == 0)


@pytest.mark.parametrize("resource", ["cpu", "io", "memory"])
def test_the_host_has_pressure_figures(counter, resource):
    if not Path("/proc/pressure").exists():
        pytest.skip("the kernel keeps none")
    assert all(0 <= percent <= 100 for percent in counter(f"{resource}_pressure", pid=None))
