"""Which events are kept: with recording off, in the daemon's buffer, and with a full ring."""

from profd import protocol
from tests.support.host import files_under, until
from tests.support.traces import Trace


def numbers(trace):
    return [each["args"]["n"] for each in trace.ranges("x")]


def test_only_what_happens_between_start_and_stop_is_recorded(host):
    daemon = host.daemon(autostart=False)
    program = host.start("daemon/three_phases")
    program.reached()
    assert not daemon.status()["recording"]
    assert daemon.open_ranges() == ["epoch"]

    daemon.ask(protocol.Start())
    program.advance()
    paths = daemon.ask_to_stop()
    program.advance()
    program.finish()
    daemon.stop()

    assert host.files() == paths
    trace = Trace(*paths)
    assert trace.outline() == [("epoch", 0), ("conv#1", 1)]
    assert trace.one("conv#1")["args"]["when"] == "during"
    assert trace.lost() == {}


def test_without_continuous_dump_only_the_newest_events_are_written(host):
    daemon = host.daemon(continuous_dump=False, buffer_size="100kB", dump_period="10ms")
    host.start("daemon/bursts", "nested", 20_000).finish()
    until(lambda: daemon.status()["lost"].get("buffer_full", 0) > 19_000)
    assert files_under(host.output_dir, "profile*") == []

    trace = Trace(*daemon.dump())
    kept = numbers(trace)
    assert 500 < len(kept) < 1000
    assert kept == list(range(20_000 - len(kept), 20_000))
    assert trace.lost()["buffer_full"] >= 20_000 - len(kept)
    assert trace.counter("memory_total")
    assert ("all", 0) in trace.outline()


def test_changing_continuous_dump_loses_nothing(host, daemon):
    for continuous in (False, True):
        host.start("daemon/bursts", "nested", 100).finish()
        daemon.configure(continuous_dump=continuous)
    assert len(numbers(Trace(host.export()))) == 200


def test_a_full_ring_drops_whole_ranges_and_counts_them(host):
    small_ring = {"PROFD_RING_SIZE": "96 kB"}
    program = host.start("daemon/bursts", "before_connecting", 5000, env=small_ring)
    program.reached()
    daemon = host.daemon()
    program.advance()
    files = daemon.dump()
    program.finish()

    trace = Trace(*files, *daemon.dump())
    assert numbers(trace) == list(range(1000))  # each takes two records of 48 bytes
    assert trace.lost() == daemon.status()["lost"] == {"ring_full": 4001}
    assert trace.marks("resumed")
    assert "raise PROFD_RING_SIZE" in daemon.log
