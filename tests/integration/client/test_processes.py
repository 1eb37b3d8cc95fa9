"""The client through a process's lifetime: import, fork, exec, limits and death."""

import json
import signal

import pytest

from tests.support.host import until
from tests.support.traces import Trace

PROGRAM = "client/process_cases"


def test_using_profd_loads_nothing_heavy_and_starts_no_thread(trace_of):
    footprint = json.loads(trace_of("client/import_footprint").output)
    assert {"profd"} <= set(footprint["loaded"]) <= {"profd", "zlib", "__future__"}
    assert footprint["threads"] == 1


@pytest.mark.parametrize(
    ("how", "code"), [("kill", -signal.SIGKILL), ("exit", 3), ("segfault", -signal.SIGSEGV)]
)
def test_a_program_that_dies_keeps_its_finished_and_open_ranges(trace_of, how, code):
    trace = trace_of(PROGRAM, "die", how, code=code)
    assert len(trace.marks("fatal signal")) == (how == "segfault")
    assert [each for each in trace.outline() if each[0] != "fatal signal"] == [
        ("outer", 0),
        ("inner", 1),
        ("request", 0),
        ("done", 1),
        ("stuck", 1),
    ]
    assert [each["name"] for each in trace.ranges() if "unfinished" not in each["args"]] == ["done"]
    assert trace.one("request")["args"].items() >= {"user": 7, "tokens": 3}.items()


def test_a_forked_child_is_its_own_process(trace_of):
    trace = trace_of(PROGRAM, "fork")
    parent = trace.one("parent")["pid"]
    of_parent = sorted(each["name"] for each in trace.ranges() if each["pid"] == parent)
    assert of_parent == ["parent", "parent.conv", "pushed", "started"]
    assert [each["name"] for each in trace.ranges() if each["pid"] != parent] == ["conv"]
    assert trace.lost() == {}


def test_forking_while_other_threads_record_duplicates_nothing(trace_of):
    trace = trace_of(PROGRAM, "fork_beside_threads")
    children = trace.ranges("child")
    assert len({each["pid"] for each in children}) == len(children) == 30
    numbers = sorted(each["args"]["n"] for each in trace.ranges() if each["name"] != "child")
    assert numbers == [[thread, n] for thread in range(2) for n in range(20_000)]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_workers_are_recorded(trace_of, method):
    trace = trace_of("client/process_pool", method)
    assert sorted(trace.outline()) == [("main", 0)] + [("work", 0)] * 20


def test_exec_ends_the_old_programs_ranges(host, shared_daemon):
    program = host.start(PROGRAM, "exec_shell")
    program.reached()
    assert shared_daemon.open_ranges() == ["launcher"]
    program.advance()
    until(lambda: not shared_daemon.status()["clients"])
    assert Trace(*shared_daemon.dump()).one("launcher")["args"]["unfinished"]


def test_ranges_around_an_exec_are_kept_when_the_daemon_sees_it_late(host, daemon):
    program = host.start(PROGRAM, "exec_python")
    program.reached()
    assert daemon.open_ranges() == ["before"]
    with daemon.stopped():
        program.advance()
    until(lambda: daemon.open_ranges() == ["after"])
    program.finish()
    assert Trace(host.export()).outline() == [("before", 0), ("after", 0)]


def test_a_program_may_close_and_reuse_the_clients_descriptors(host, shared_daemon):
    program = host.start(PROGRAM, "reuse_descriptors")
    program.reached()
    assert shared_daemon.open_ranges() == ["across"]
    program.finish()
    trace = Trace(*shared_daemon.dump())
    assert len(trace.ranges("x")) == 50_000
    assert "unfinished" not in trace.one("across")["args"]


def test_the_client_does_not_take_closed_standard_streams(trace_of):
    assert trace_of(PROGRAM, "close_standard_streams").names() == ["x"]


def test_a_file_size_limit_does_not_kill_the_program(host):
    host.start(PROGRAM, "limit_file_size").finish()


def test_a_disabled_client_opens_no_shared_memory_and_no_socket(trace_of):
    assert trace_of(PROGRAM, "open_no_descriptor", env={"PROFD_DISABLE": "1"}).ranges() == []


def test_a_stopped_program_shows_its_open_ranges_cpu_and_memory(host, shared_daemon):
    program = host.start(PROGRAM, "spin_with_200_megabytes")
    program.reached()

    def shows_cpu_use():
        return any(share > 10 for share in Trace(*shared_daemon.dump()).counter("cpu", program.pid))

    until(shows_cpu_use, "a CPU counter over 10%", pause=0.1)
    program.send_signal(signal.SIGSTOP)
    assert shared_daemon.open_ranges() == ["epoch", "layer"]
    trace = Trace(*shared_daemon.dump())
    assert 200e6 < trace.counter("rss", program.pid)[-1] < 300e6
    assert 0 < trace.counter("memory_used")[-1] < trace.counter("memory_total")[-1]
