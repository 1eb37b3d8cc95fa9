"""The event loop's monitor, in real programs."""

import sys

import pytest

import profd
from profd import protocol
from tests.support.analysis import only_finding
from tests.support.host import until


@pytest.mark.parametrize(("loop", "has_ranges"), [("asyncio", True), ("uvloop", False)])
def test_the_call_that_blocked_a_loop_is_named(host, shared_daemon, loop, has_ranges):
    program = host.copy_program("servers/blocks_its_loop")
    if has_ranges:  # then the first range starts the monitor
        host.run(sys.executable, program, loop, "ranges")
        shared_daemon.dump()
    else:
        host.profctl("run", "--", sys.executable, program, loop)
    findings = [f for f in profd.load(host.output_dir).advise() if f["check"] != "cpu_starved"]
    finding = only_finding(findings, "blocked_loop")
    assert finding["where"].startswith("blocking_lookup") and "time.sleep(0.6)" in finding["where"]
    assert finding["evidence"]["count"] == 3 and finding["evidence"]["longest_s"] >= 0.58
    assert finding["evidence"]["delayed"] == (9 if has_ranges else None)


def test_a_loop_that_is_not_running_has_no_stall_and_a_virtual_clock_no_timer(trace_of):
    trace = trace_of("servers/restarted_loop")
    assert all(each["args"]["duration_ms"] < 1400 for each in trace.marks("blocked loop"))
    assert trace.marks("awaiting") and int(trace.output) < 20


def test_profile_api_turns_the_monitor_off(trace_of):
    trace = trace_of("servers/blocks_its_loop", "asyncio", "ranges", env={"PROFD_PROFILE_API": "0"})
    assert trace.ranges("request") and not trace.marks("blocked loop") + trace.marks("awaiting")


def test_stacks_shows_what_each_task_awaits(host, shared_daemon):
    host.start("servers/waiting_tasks")

    def awaits():
        return [a for t in shared_daemon.ask(protocol.Stacks())["stacks"] for a in t["awaits"]]

    until(lambda: len(awaits()) == 3)
    functions = [[f["function"].rpartition(".")[2] for f in each["frames"]] for each in awaits()]
    assert sorted(functions) == [["proxy", "read_reply", "get"], *[["request", "wait"]] * 2]
    output = host.profctl("stacks").stdout
    assert "1 task in proxy awaits at:" in output and "2 tasks in request await at:" in output
    assert "read_reply (" in output
