"""The daemon is killed, or starts late, while its clients keep running."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.host import until
from tests.support.traces import Trace, holds


def is_written(host, text):
    return any(holds(path, text) for path in host.partial_files())


def test_killing_the_daemon_neither_loses_nor_duplicates_events(host):
    daemon = host.daemon()
    program = host.start("daemon/counting")
    for _ in range(3):
        until(lambda: is_written(host, b'"op":"x"'))
        daemon.kill()
        daemon = host.daemon()
    count = int(program.finish())
    trace = Trace(host.export())
    ranges = [each for each in trace.ranges() if each["cat"] == "operator"]
    assert [each["args"]["n"] for each in ranges] == list(range(count))
    names_in_a_batch = ["x", *(f"x#{n}" for n in range(1, 20))]
    assert [each["name"] for each in ranges] == names_in_a_batch * (count // 20)
    assert {depth for name, depth in trace.outline() if name.startswith("x")} == {2}
    assert len(host.files()) > 1
    assert all(Trace(path).slices() for path in host.files())
    assert trace.lost() == {}
    assert "repaired" in daemon.log


def test_a_kill_between_writing_and_freeing_the_ring_duplicates_nothing(host):
    daemon = host.daemon()
    program = host.start("daemon/rewound_tail")
    program.reached()
    until(lambda: is_written(host, b'"x#99"'))
    daemon.kill()
    program.advance()
    host.daemon()
    program.finish()
    assert len(Trace(host.export()).ranges()) == 100


@pytest.mark.parametrize("compress", [True, False])
def test_a_partial_file_is_readable_as_it_is_and_repaired_when_torn(host, compress):
    daemon = host.daemon(compress=compress)
    host.start("daemon/one_operator").finish()

    def is_whole():
        try:
            return Trace(*host.partial_files()).ranges("x")
        except (AssertionError, OSError, EOFError, json.JSONDecodeError):
            return False

    until(is_whole)
    daemon.kill()
    (partial,) = host.partial_files()
    assert Trace(partial).outline() == Trace(host.export()).outline() == [("x", 0)]
    partial.write_bytes(partial.read_bytes()[:-10])
    host.daemon()
    assert Trace(*host.files()).outline() == [("x", 0)]


def test_a_new_daemon_recovers_a_stopped_client(host, daemon):
    program = host.start("daemon/hold_ranges", "hung")
    program.reached()
    daemon.dump()
    program.send_signal(signal.SIGSTOP)
    daemon.kill()
    daemon = host.daemon()
    assert daemon.open_ranges() == ["hung"]
    program.kill()
    program.wait()
    assert Trace(host.export()).one("hung")["args"]["unfinished"]


def test_a_client_that_began_before_the_daemon_connects_by_itself(host):
    program = host.start("daemon/counting")
    until(lambda: "memfd:profd" in Path(f"/proc/{program.pid}/maps").read_text())
    daemon = host.daemon()
    until(lambda: "all" in daemon.open_ranges())
    count = int(program.finish())
    operators = [each for each in Trace(*daemon.dump()).ranges() if each["cat"] == "operator"]
    assert len(operators) == count > 0


def test_a_client_that_exited_while_the_daemon_was_down_is_counted_as_lost(host, daemon):
    program = host.start("daemon/hold_ranges", "x")
    program.reached()
    daemon.dump()
    daemon.kill()
    program.finish()
    assert host.daemon().status()["lost"] == {"ring_gone": 1}
