"""Each process in a trace has its parent and its versions."""

import platform

import pytest

from tests.support.host import until
from tests.support.traces import Trace


def pids(trace):
    return [trace.marks(name)[0]["pid"] for name in ("parent", "child", "grandchild")]


@pytest.fixture
def family(host, daemon):
    """The running program, and a trace of it so far. The grandchild has come and gone."""
    program = host.start("client/family")
    program.reached()
    until(lambda: program.pid in [client["pid"] for client in daemon.status()["clients"]])
    return program, Trace(*daemon.dump())


def test_parents_and_versions_survive_a_restart_and_an_export(host, daemon, family):
    program, first = family
    parent, child, grandchild = pids(first)
    daemon.stop()
    host.daemon()
    program.finish()
    processes = Trace(host.export()).manifest()
    assert [processes[pid].get("parent") for pid in pids(first)] == [None, parent, child]
    for pid in parent, child, grandchild:
        assert processes[pid]["versions"] == [["python", platform.python_version()]]


def test_an_export_names_no_parent_that_it_leaves_out(host, family):
    program, first = family
    _, child, _ = pids(first)
    program.finish()
    assert "parent" not in Trace(host.export("--pid", child)).manifest()[child]
