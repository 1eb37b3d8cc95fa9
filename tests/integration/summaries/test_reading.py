"""Which files an answer comes from: summaries that are missing, cached, damaged, stale or newer."""

import json
import os
import shutil

import duckdb
import pytest

import profd
from profd.events import batch_of
from profd.summaries import cache, file
from profd.trace import foreign
from profd.trace.encoder import Encoder
from profd.trace.format import Manifest
from profd.trace.loader import Loader
from profd.trace.writer import TraceWriter
from tests.support.analysis import call_profctl
from tests.support.recording import (
    MS,
    SECOND,
    Range,
    Recording,
    counts,
    program,
    steady_job,
    step,
    summary_of,
    time_text,
)

WHOLE = {"step": 40, "work": 40}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return steady_job(tmp_path_factory.mktemp("steady"))


@pytest.fixture
def recording(original, tmp_path):
    """Four traces of a second each, with their summaries."""
    root = shutil.copytree(original.root, tmp_path / "traces")
    traces = [root / trace.relative_to(original.root) for trace in original.traces]
    return Recording(root, traces=traces)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/profd/summaries"


@pytest.fixture
def loaded(monkeypatch):
    """The names of the traces whose events have been read."""
    names = []
    load = Loader.load

    def noting_load(loader, trace, *more):
        names.append(os.path.basename(trace.source.name))
        return load(loader, trace, *more)

    monkeypatch.setattr(Loader, "load", noting_load)
    return names


def flip_a_bit(path, at=200):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


class TestWithSummaries:
    def test_no_trace_is_read(self, recording, loaded):
        traces = recording.load()
        assert (counts(traces), traces.advise(), loaded) == (WHOLE, [], [])

    def test_a_trace_that_is_named_brings_its_summary(self, recording, loaded):
        assert counts(profd.load(recording.traces[0])) == {"step": 10, "work": 10}
        assert loaded == []

    def test_only_the_trace_that_a_window_cuts_is_read(self, recording, loaded):
        recording.compact()
        assert counts(recording.load(since=1550 * MS)) == {"step": 25, "work": 25}
        assert loaded == [recording.traces[1].name]

    def test_a_trace_in_several_summaries_counts_once(self, recording):
        recording.compact(recording.traces[:3])
        recording.compact(recording.traces[1:])
        shutil.copytree(recording.owner_folder, recording.root / "copy")
        assert counts(recording.load()) == WHOLE

    def test_any_parquet_reader_gets_the_tables(self, recording):
        query = (
            "SELECT sum(calls) FROM (SELECT unnest(ranges, max_depth := 2) FROM read_parquet(?))"
        )
        with duckdb.connect() as database:
            assert database.execute(query, [str(recording.compact())]).fetchall() == [(80,)]


class TestOnceTheTracesAreGone:
    @pytest.fixture(autouse=True)
    def _delete_the_first_two(self, recording):
        recording.compact(recording.traces[:2])
        recording.delete(recording.traces[:2])

    def test_the_answer_is_whole(self, recording, caplog):
        assert counts(recording.load()) == WHOLE
        assert caplog.messages == []

    def test_the_job_is_listed_from_its_start(self, recording, host):
        (job,) = json.loads(call_profctl(host, "list", recording.root, "--json").stdout)
        assert job["start"] == pytest.approx(float(time_text(MS)), abs=1e-5)

    def test_a_window_is_widened_and_says_so(self, recording, caplog):
        assert counts(recording.load(since=1550 * MS, until=2550 * MS)) == {"step": 26, "work": 26}
        (warning,) = caplog.messages
        assert "their summary cannot be cut, so this answer begins at" in warning
        assert "ends at" not in warning

    def test_an_edge_whose_trace_is_left_is_exact(self, tmp_path, caplog):
        recording = steady_job(tmp_path / "other")
        recording.compact()
        recording.traces[0].unlink()
        assert counts(recording.load(until=2550 * MS)) == {"step": 26, "work": 26}
        assert caplog.messages == []

    def test_the_report_says_that_its_window_was_widened(self, recording, host):
        call_profctl(host, "report", recording.root, f"--since={time_text(SECOND)}", "-o", "r.html")
        assert "so this answer begins at" in (host.root / "r.html").read_text()

    def test_a_window_is_widened_if_the_finer_summary_is_damaged(self, tmp_path, caplog):
        recording = steady_job(tmp_path / "other")
        recording.compact()
        recording.traces[1].unlink()
        flip_a_bit(summary_of(recording.traces[1]))
        assert counts(recording.load(since=SECOND + 1, until=2 * SECOND)) == WHOLE
        assert "cannot be cut" in caplog.text

    def test_a_trace_that_is_cut_short_costs_nothing(self, recording):
        recording.compact(recording.traces[2:])
        recording.delete(recording.traces[2:3])
        os.truncate(recording.traces[3], recording.traces[3].stat().st_size // 2)
        assert counts(recording.load()) == WHOLE

    def test_a_summary_that_overlaps_another_is_a_warning(self, tmp_path, caplog):
        recording = steady_job(tmp_path / "other")
        recording.compact(recording.traces[:3])
        recording.compact(recording.traces[1:])
        recording.delete()
        assert counts(recording.load()) == {"step": 30, "work": 30}
        assert "another summary has some of the same traces" in caplog.text

    def test_the_table_of_steps_is_cut_exactly(self, recording, caplog, loaded):
        rows = recording.load(since=500 * MS, until=799 * MS).sql("SELECT step FROM steps")
        assert [row["step"] for row in rows] == [5, 6, 7]
        assert caplog.messages == loaded == []

    def test_sql_says_that_the_ranges_are_gone(self, recording, caplog):
        assert recording.load().sql("SELECT count(*) AS n FROM ranges") == [{"n": 40}]
        assert "have been deleted; of that time there are only `steps`" in caplog.text

    def test_export_says_what_is_gone_and_writes_the_rest(self, recording, host):
        result = call_profctl(host, "export", recording.root, "-o", "rest.json")
        assert "have been deleted; `profctl stats`, `advise` and `report` still" in result.stderr
        assert counts(profd.load(host.root / "rest.json")) == {"step": 20, "work": 20}

    @pytest.mark.parametrize("words", [["export", "-o", "none.json"], ["view"]])
    def test_a_window_with_no_detail_is_an_error(self, recording, host, words):
        until = f"--until={time_text(SECOND)}"
        result = host.profctl(*words, recording.root, until, code=1)
        assert "have been deleted" in result.stderr


class TestWithoutSummaries:
    @pytest.fixture(autouse=True)
    def _delete_the_summaries(self, recording):
        for trace in recording.traces:
            summary_of(trace).unlink()

    def test_each_trace_is_read_once_and_then_cached(self, recording, loaded):
        assert counts(recording.load()) == counts(recording.load()) == WHOLE
        assert sorted(loaded) == [trace.name for trace in recording.traces]

    def test_nothing_is_written_beside_the_traces(self, recording, cache_folder):
        before = sorted(recording.root.rglob("*"))
        recording.load().stats()
        assert sorted(recording.root.rglob("*")) == before
        assert len(list(cache_folder.iterdir())) == 4
        assert cache_folder.stat().st_mode & 0o077 == 0

    def test_a_cache_within_the_folder_is_no_input(self, recording):
        profd.load(recording.root.parent).stats()
        recording.delete(recording.traces[:1])
        assert counts(profd.load(recording.root.parent)) == {"step": 30, "work": 30}

    def test_the_cache_is_bounded(self, recording, cache_folder, monkeypatch):
        profd.load(recording.traces[0]).stats()
        (first,) = cache_folder.iterdir()
        monkeypatch.setattr(cache, "MAX_BYTES", int(2.5 * first.stat().st_size))
        assert counts(profd.load(recording.traces[1:])) == {"step": 30, "work": 30}
        assert len(list(cache_folder.iterdir())) == 2
        assert not first.exists()

    def test_a_cache_that_cannot_be_written_does_no_harm(self, recording, monkeypatch, caplog):
        monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
        assert counts(recording.load()) == WHOLE
        assert caplog.messages == []

    def test_a_damaged_cache_is_rebuilt(self, recording, cache_folder, caplog):
        recording.load().stats()
        for path in cache_folder.iterdir():
            flip_a_bit(path)
        assert counts(recording.load()) == WHOLE
        assert caplog.messages == []


class TestAnotherToolsTrace:
    @staticmethod
    def write(path, count):
        events = [{"ph": "X", "name": "x", "ts": 10 * n, "dur": 5, "pid": 1} for n in range(count)]
        path.write_text(json.dumps([*events, {"ph": "X", "name": "no time"}]))
        return path

    def test_it_is_not_converted_again_but_its_warning_is_repeated(
        self, tmp_path, monkeypatch, caplog
    ):
        path = self.write(tmp_path / "other.json", 3)
        assert counts(profd.load(path)) == {"x": 3}
        monkeypatch.delattr(foreign, "convert")
        assert counts(profd.load(path)) == {"x": 3}
        assert caplog.messages == [f"{path}: left out 1 event with no usable time"] * 2

    def test_a_change_to_it_is_seen(self, tmp_path):
        for count in 3, 4:
            assert counts(profd.load(self.write(tmp_path / "other.json", count))) == {"x": count}


DAMAGE = {
    "flipped bit": flip_a_bit,
    "cut short": lambda path: os.truncate(path, 5000),
    "empty": lambda path: path.write_bytes(b""),
}


class TestDamagedSummaries:
    @pytest.mark.parametrize("damage", DAMAGE)
    def test_one_is_rebuilt_from_its_trace(self, recording, damage, caplog, loaded):
        DAMAGE[damage](summary_of(recording.traces[1]))
        assert counts(recording.load()) == counts(recording.load()) == WHOLE
        assert (loaded, caplog.messages) == ([recording.traces[1].name], [])

    @pytest.mark.parametrize("damage", DAMAGE)
    def test_one_with_no_trace_is_a_warning(self, recording, damage, caplog):
        DAMAGE[damage](summary := summary_of(recording.traces[1]))
        recording.traces[1].unlink()
        assert counts(recording.load()) == {"step": 30, "work": 30}
        assert f"skipped a file: {summary} is damaged" in caplog.text

    def test_a_compacted_one_gives_way_to_those_that_it_was_made_of(self, recording, loaded):
        flip_a_bit(recording.compact())
        assert (counts(recording.load()), loaded) == (WHOLE, [])

    def test_one_that_is_named_is_an_error(self, recording):
        flip_a_bit(summary := summary_of(recording.traces[0]))
        with pytest.raises(profd.Error, match="is damaged"):
            profd.load(summary).stats()

    def test_a_stale_one_is_rebuilt(self, recording):
        trace = TraceWriter.resume(path := recording.traces[0])
        late = batch_of(program(), [Range(program(), "late", 5, 6, tid=5).event()])
        trace.append(Encoder(0).encode(late, manifest := Manifest()), manifest)
        trace.finish(path)
        assert counts(recording.load()) == WHOLE | {"late": 1}


class TestANewerFormat:
    @pytest.fixture
    def summary(self, recording):
        path = summary_of(recording.traces[0])
        newer = b'{"profd_summary":%d' % (file.FORMAT + 1)
        path.write_bytes(path.read_bytes().replace(b'{"profd_summary":%d' % file.FORMAT, newer))
        return path

    def test_it_is_an_error_that_says_what_to_do(self, summary):
        with pytest.raises(
            profd.Error, match=rf"has summary format {file.FORMAT + 1}, from profd .*: upgrade"
        ):
            profd.load(summary)

    def test_its_trace_is_read_instead(self, recording, summary, caplog):
        assert counts(recording.load()) == WHOLE
        assert "upgrade it; reading its trace instead" in caplog.text


def test_a_step_has_its_time_on_the_gpu_and_its_phases(tmp_path):
    process = program()
    ranges = [
        step(process, 7, MS, 101 * MS),
        Range(process, "wait for data", 2 * MS, 12 * MS, "data"),
        forward := Range(process, "Model", 20 * MS, 50 * MS, "operator"),
        Range(process, "garbage collection", 30 * MS, 35 * MS, "gc", parent=forward),
        Range(process, "backward", 50 * MS, 90 * MS, "backward"),
        Range(process, "SGD.step", 91 * MS, 93 * MS, "optimizer"),
        Range(process, "all_reduce", 94 * MS, 97 * MS, "communication"),
        Range(process, "step", 5 * MS, 125 * MS, "gpu_time", tid=900, args={"step": 7}),
    ]
    (row,) = Recording(tmp_path, ranges).write([40 * MS, SECOND]).load().sql("FROM steps")
    assert (row["step"], row["count"], row["open"], row["job"]) == (7, 1, False, "job")
    assert {key.removesuffix("_ms"): row[key] for key in row if key.endswith("_ms")} == {
        "duration": 100,
        "gpu": 120,
        "data": 10,
        "forward": 25,
        "gc": 5,
        "backward": 40,
        "optimizer": 2,
        "communication": 3,
        **dict.fromkeys(["compile", "evaluation", "checkpoint"], 0),
        **dict.fromkeys(["cpu", "run_queue"]),
    }
