"""The daemon's summaries: made while it records or after a fault, compacted and retained."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import profd
from profd import protocol
from profd.trace.folder import COMPACTED
from tests.support.frames import send_ranges
from tests.support.host import until
from tests.support.paths import DATA
from tests.support.processes import has_ended, summary_writer_of
from tests.support.recording import counts, summary_of


def hasty_daemon(host, **settings):
    wrapper = sys.executable, host.copy_program("daemon/hasty_summaries")
    return host.daemon(wrapper=wrapper, **settings)


def record_one(daemon, name="x"):
    send_ranges(daemon.socket, (name, 0, 1))
    (trace,) = daemon.dump()
    return trace


def from_summaries_alone(host):
    copy = host.root / f"copy{len(list(host.root.glob('copy*')))}"
    copy.mkdir()
    for summary in host.summaries():
        shutil.copy(summary, copy)
    return profd.load(copy)


def test_a_summary_from_batches_answers_as_one_from_the_trace_does(host):
    daemon = host.daemon(max_file_size="20kB")
    host.start("analysis/every_kind_of_event").reached()
    host.start("analysis/spans_many_files").reached()
    daemon.stop()
    traces = host.root / "only traces"
    traces.mkdir()
    for trace in host.files():
        shutil.copy(trace, traces)
    live, later = from_summaries_alone(host), profd.load(traces)
    for view in "scope", "step", "op", "counter", "code":
        assert live.stats(view) == later.stats(view) != []
    assert live.sql("FROM steps") == later.sql("FROM steps") != []


class TestOneDaemon:
    @pytest.fixture
    def daemon(self, host):
        return hasty_daemon(host)

    def test_duckdb_runs_only_in_a_child_of_low_priority(self, daemon):
        record_one(daemon)
        daemon.wait_for_summaries()
        writer = summary_writer_of(daemon.process.pid)
        assert writer.nice() == os.nice(0) + 10
        assert "duckdb" in Path(f"/proc/{writer.pid}/maps").read_text()
        assert "duckdb" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
        daemon.kill()
        until(lambda: has_ended(writer.pid))

    def test_they_are_compacted_and_outlive_their_traces(self, host, daemon):
        traces = [record_one(daemon, name) for name in "abcd"]
        until(lambda: any(each.name.endswith(COMPACTED) for each in host.summaries()))
        record_one(daemon, "e")
        daemon.wait_for_summaries()
        of_the_first_four = sum(path.stat().st_size for t in traces for path in (t, summary_of(t)))
        total = sum(path.stat().st_size for path in host.files() + host.summaries())
        daemon.configure(max_total_size=total - of_the_first_four + 5000)
        until(lambda: not any(summary_of(trace).exists() for trace in traces))
        assert counts(profd.load(host.output_dir)) == dict.fromkeys("abcde", 1)

    def test_a_damaged_one_is_made_anew_before_it_is_compacted(self, host, daemon):
        trace = record_one(daemon, "a")
        daemon.wait_for_summaries()
        os.truncate(summary_of(trace), 100)
        for name in "bcd":
            record_one(daemon, name)
        (compacted,) = until(lambda: [p for p in host.summaries() if p.name.endswith(COMPACTED)])
        assert counts(profd.load(compacted)) == dict.fromkeys("abcd", 1)

    def test_the_first_releases_traces_get_theirs(self, host, daemon):
        folder = record_one(daemon).parent
        for trace in (DATA / "released/format-1").glob("*.gz"):
            shutil.copy(trace, folder)
        record_one(daemon)
        daemon.wait_for_summaries()
        expected = profd.load(DATA / "released/format-1")
        job = expected.advise()[0]["evidence"]["job"]
        for trace in host.files():
            trace.unlink()
        assert profd.load(folder, job=job).stats("scope") == expected.stats("scope")
        jobs = host.profctl("list", folder, "--job", job).stdout
        assert jobs == host.profctl("list", DATA / "released/format-1", "--job", job).stdout

    def test_a_writer_that_hangs_is_reported_and_replaced(self, host, daemon):
        record_one(daemon, "before")
        daemon.wait_for_summaries()
        summary_writer_of(daemon.process.pid).send_signal(signal.SIGSTOP)
        record_one(daemon, "during")
        until(lambda: daemon.status()["summaries"]["problem"])
        assert "Problem  cannot write summaries: their writer" in host.profctl("status").stdout
        assert sorted(row["name"] for row in host.rows("stats")) == ["before", "during"]
        daemon.wait_for_summaries()
        assert counts(from_summaries_alone(host)) == {"before": 1, "during": 1}
        until(lambda: not daemon.status()["summaries"]["problem"])

    def test_a_trace_that_cannot_be_read_holds_up_no_other(self, host, daemon):
        trace = record_one(daemon)
        trace.with_name(trace.name.replace("profile-", "broken-")).write_text("nonsense")
        later = record_one(daemon)
        until(lambda: "is not a trace" in daemon.log and summary_of(later).exists())
        assert daemon.status()["summaries"]["problem"] is None


def test_an_error_in_the_daemons_own_thread_does_not_end_it(host):
    daemon = hasty_daemon(host, env={"FIRST_STORE_FAILS": 1})
    record_one(daemon)
    until(lambda: "cannot write summaries: OSError" in daemon.log)
    daemon.wait_for_summaries()


def test_a_trace_too_large_to_collect_is_summarized_from_its_file(host):
    daemon = hasty_daemon(host, env={"MAX_COLLECTED_BYTES": 10_000})
    host.start("daemon/bursts", "flat", 5000).finish()
    daemon.dump()
    daemon.wait_for_summaries()
    assert counts(from_summaries_alone(host)) == {"x": 5000}


def test_the_next_daemon_summarizes_what_a_killed_one_left(host):
    daemon = host.daemon()
    record_one(daemon, "finished")
    send_ranges(daemon.socket, ("partial", 0, 1))
    until(lambda: [path for path in host.partial_files() if path.stat().st_size])
    daemon.kill()
    hasty_daemon(host).wait_for_summaries()
    assert counts(from_summaries_alone(host)) == {"finished": 1, "partial": 1}


def test_retention_deletes_traces_first_and_status_shows_both(host):
    daemon = hasty_daemon(host, compress=False, max_total_size="500kB")
    for _ in range(3):
        host.start("daemon/bursts", "flat", 2000).finish()
        daemon.dump()
    until(lambda: len(daemon.ask(protocol.ListTraces())["summaries"]) >= 3)
    status = daemon.status()
    assert status["traces"]["bytes"] + status["summaries"]["bytes"] <= 500_000
    assert status["summaries"]["oldest"] < status["traces"]["oldest"]
    assert host.rows("stats")[0]["count"] == 6000
    assert "have been deleted" in host.profctl("export", "-o", "rest.json").stderr
    lines = host.profctl("status").stdout.splitlines()
    assert [line.split()[0] for line in lines if " back to " in line] == ["Traces", "Summary"]


@pytest.mark.parametrize("sends_source", [True, False])
def test_they_have_source_only_if_the_traces_do(host, sends_source):
    daemon = host.daemon(send_source=sends_source)
    host.start("analysis/single_range", "x").finish()
    daemon.stop()
    rows = from_summaries_alone(host).stats("code")
    assert any(row["line"] for row in rows)
    assert any(row["source"] for row in rows) == sends_source
