"""The trace files: their layout, rotation and retention."""

import gzip
import os
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from profd import protocol
from tests.support.host import Host, files_under, until
from tests.support.traces import Trace


def run_burst(host, count):
    host.start("daemon/bursts", "nested", count).finish()


def numbers(trace):
    return [each["args"]["n"] for each in trace.ranges("x")]


def test_the_header_and_each_event_have_a_line_of_their_own(trace_of):
    trace = trace_of("daemon/bursts", "nested", 10)
    first, *lines, last = gzip.decompress(trace.paths[0].read_bytes()).decode().splitlines()
    assert first.endswith('"traceEvents":[')
    assert '"baseTimeNanoseconds"' in first
    assert len(lines) == len(trace.events) > 10
    assert last == "]}"


def test_a_files_name_has_the_hosts(shared_daemon):
    (path,) = shared_daemon.dump()
    assert path.name.startswith(f"profile-{os.uname().nodename}-")


OPEN_RANGES = [("batch", 1), ("epoch", 0), ("reply", 1), ("request", 0)]
ALL_RANGES = sorted([*OPEN_RANGES, ("last", 2)])


@pytest.fixture(scope="module", params=[True, False], ids=["compressed", "plain"])
def three_files(request):
    """A run whose ranges stay open across two rotations."""
    with closing(Host()) as host:
        daemon = host.daemon(compress=request.param)
        program = host.start("daemon/ranges_across_files")
        program.reached()
        paths = daemon.dump()
        program.advance()
        paths += daemon.dump()
        elapsed_ns = int(program.finish())
        paths += daemon.dump()
        yield SimpleNamespace(
            host=host,
            compress=request.param,
            pid=program.pid,
            elapsed_ns=elapsed_ns,
            paths=paths,
            traces=[Trace(path) for path in paths],
        )


@pytest.mark.xdist_group("ranges_across_files")
class TestRangesThatSpanFiles:
    def test_each_dump_finishes_one_file(self, three_files):
        assert three_files.paths == three_files.host.files()
        is_compressed = [path.name.endswith(".json.gz") for path in three_files.paths]
        assert is_compressed == [three_files.compress] * 3

    def test_each_file_has_a_fragment_of_every_open_range(self, three_files):
        outlines = [sorted(trace.outline()) for trace in three_files.traces]
        assert outlines == [OPEN_RANGES, OPEN_RANGES, ALL_RANGES]

    def test_fragments_keep_their_args_and_say_whether_they_continue(self, three_files):
        args = [trace.fragments("reply")[0]["args"] for trace in three_files.traces]
        assert [each.get("continues") for each in args] == [True, True, None]
        assert [each["a"] for each in args] == [1, 1, 1]

    def test_each_file_names_the_process_and_its_threads(self, three_files):
        first, second, third = three_files.traces
        for trace in (first, second, third):
            assert three_files.pid in trace.processes()
            assert trace.threads()

    def test_export_joins_the_fragments(self, three_files):
        joined = Trace(three_files.host.export(*three_files.paths))
        assert sorted(joined.outline()) == ALL_RANGES
        whole = joined.one("epoch")
        durations = [trace.fragments("epoch")[0]["dur"] for trace in three_files.traces]
        assert whole["dur"] == pytest.approx(sum(durations), abs=0.01)
        assert whole["dur"] * 1000 <= three_files.elapsed_ns
        assert "earlier" not in whole["args"]


def test_a_programs_counter_is_repeated_in_each_file_but_not_in_an_export(host, shared_daemon):
    host.start("daemon/counter_across_files").finish()
    shared_daemon.dump()
    assert [Trace(path).counter("rate") for path in host.files()] == [[1, 1, 2], [2], [3]]
    assert Trace(host.export()).counter("rate") == [1, 1, 2, 3]


def test_files_rotate_by_period_only_while_there_are_events(host):
    daemon = host.daemon(dump_period="50ms")
    program = host.start("daemon/hold_ranges", "long")
    until(lambda: len(host.files()) >= 3)
    program.finish()
    until(lambda: Trace(*host.files()).ranges("long"))
    daemon.dump()  # the program's last counters may come after its range
    files = host.files()
    time.sleep(1.2)  # many periods, and a measurement of the host: nothing may come of them
    others = set(files_under(host.output_dir, "profile*")).difference(files)
    assert [path for path in others if not path.name.endswith(".summary.parquet")] == []
    assert daemon.status()["traces"]["files"] == len(files)


def test_files_rotate_by_size_and_each_stands_alone(host):
    daemon = host.daemon(max_file_size="200kB")
    run_burst(host, 10_000)
    daemon.dump()
    sizes = [len(gzip.decompress(path.read_bytes())) for path in host.files()]
    assert min(sizes[:-1]) > 180_000
    assert max(sizes) <= 200_000
    assert numbers(Trace(*host.files())) == list(range(10_000))
    assert set(Trace(host.files()[2]).outline()) == {("all", 0), ("x", 1)}


def test_sigterm_finishes_the_file(host, daemon):
    run_burst(host, 100)
    daemon.stop()
    assert len(numbers(Trace(*host.files()))) == 100
    assert not host.socket.exists()
    assert host.partial_files() == []


def test_retention_by_size_deletes_only_the_oldest_traces(host):
    daemon = host.daemon(compress=False, max_total_size="400kB")
    written = []
    for _ in range(5):
        run_burst(host, 1000)
        written += daemon.dump()
        bystander = written[0].with_name("profile-notes.json")
        bystander.touch()
    assert set(host.files()) == {*written[-2:], bystander}


def test_retention_by_age_runs_without_a_new_file(host):
    daemon = host.daemon(max_age="1s")
    (path,) = daemon.dump()
    until(lambda: not path.exists())


def test_retention_keeps_the_newest_file_even_over_the_limit(host):
    daemon = host.daemon(max_total_size="1kB")
    run_burst(host, 1000)
    assert len(numbers(Trace(*daemon.dump()))) == 1000


def test_another_daemons_traces_are_adopted_only_once_it_stops(host, daemon):
    (path,) = daemon.dump()
    other = host.daemon(socket=host.root / "other.sock")
    assert str(path) not in other.ask(protocol.ListTraces())["paths"]
    assert other.dump()[0].parent.parent != path.parent.parent
    daemon.stop()
    assert str(path) in other.ask(protocol.ListTraces())["paths"]


def test_a_daemon_leaves_a_running_daemons_files_alone(host, daemon):
    program = host.start("daemon/hold_ranges", "first")
    program.reached()
    until(host.partial_files)
    other = host.daemon(socket=host.root / "other.sock", max_total_size="1kB")
    host.start("daemon/one_range", "second", env={"PROFD_SOCKET": other.socket}).finish()
    program.finish()
    daemon.dump()
    other.dump()
    assert Trace(host.export(host.output_dir)).names() == ["first", "second"]
    assert "repaired" not in other.log
