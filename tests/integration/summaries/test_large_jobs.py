"""What summaries keep of very many steps and names, and what they find with no traces."""

import pytest

from profd.events import TrackKind
from profd.stacks import Frame, Sample, Stack, ThreadState
from profd.summaries import compaction, scope_limit
from profd.summaries.building import collectives, name_table, nesting, steps
from tests.support.analysis import by_name, only_finding
from tests.support.recording import MS, SECOND, Range, Recording, counts, program, step

EACH_SECOND = range(SECOND, 5 * SECOND, SECOND)


def without_traces(recording):
    recording.compact()
    recording.delete()
    return recording


class TestFastSteps:
    """3,000 steps of a millisecond, but for one of 700."""

    SLOW = 1234

    @pytest.fixture
    def recording(self, tmp_path, monkeypatch):
        monkeypatch.setattr(steps, "_MAX_ROWS", 200)
        monkeypatch.setattr(compaction, "_MAX_STEPS", 100)
        recording, at = Recording(tmp_path), 1
        for number in range(3000):
            duration = 700 * MS if number == self.SLOW else MS + number % 7
            recording.ranges.append(step(program(), number, at, at + duration))
            at += duration + 1000
        return recording.write(EACH_SECOND)

    def test_each_is_read_from_its_trace_for_the_view_by_step(self, recording):
        recording.compact()
        assert len(recording.load().stats("step")) == 3000

    def test_they_are_grouped_with_nothing_lost(self, recording):
        query = "FROM steps SELECT count(*) n, sum(count) steps, sum(count * duration_ms) ms"
        (row,) = without_traces(recording).load().sql(query)
        assert row["n"] < 100
        assert row["steps"] == 3000
        assert row["ms"] == pytest.approx(sum(r.end - r.start for r in recording.ranges) / 1e6)

    def test_the_slowest_keeps_its_row(self, recording, caplog):
        traces = without_traces(recording).load()
        assert traces.stats("step", limit=1)[0]["name"] == f"step {self.SLOW}"
        assert "some steps are left out" in caplog.text
        evidence = only_finding(traces.advise(), "slow_step")["evidence"]
        assert evidence["step"] == self.SLOW
        assert evidence["normal_s"] == pytest.approx(0.001, rel=0.01)


class TestManyNames:
    """Each request has a name of its own, and calls `query`."""

    @pytest.fixture
    def recording(self, tmp_path, monkeypatch):
        monkeypatch.setattr(name_table, "MAX_NAMES", 50)
        monkeypatch.setattr(scope_limit, "MAX_SCOPES", 120)
        recording = Recording(tmp_path)
        for n in range(1000):
            request = Range(program(), f"request {n}!", 4 * n * MS + 1, (4 * n + 2) * MS + n)
            query = Range(program(), "query", request.start + 1, request.start + MS, parent=request)
            recording.ranges += request, query
        return recording.write(EACH_SECOND)

    @pytest.mark.parametrize("is_compacted", [False, True])
    def test_every_call_counts_and_a_common_name_stays_exact(self, recording, is_compacted):
        rows = by_name((without_traces(recording) if is_compacted else recording).load().stats())
        assert len(rows) < 120
        assert sum(row["count"] for row in rows.values()) == 2000
        assert (rows["query"]["count"], rows["query"]["max_ms"]) == (1000, 0.999999)
        in_requests = sum(each.end - each.start for each in recording.ranges if not each.parent)
        assert sum(row["self_ms"] for row in rows.values()) == pytest.approx(in_requests / 1e6)

    def test_a_name_that_was_dropped_is_found_in_the_traces(self, recording):
        recording.compact()
        assert [row["name"] for row in recording.load().stats(name="request 3!")] == ["request 3!"]

    def test_with_no_traces_it_says_that_calls_may_be_missing(self, recording, caplog):
        assert without_traces(recording).load().stats(name="request 3!") == []
        assert "some calls may be missing" in caplog.text


def test_too_many_scopes_leave_each_names_figures_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(nesting, "MAX_SCOPES", 10)
    recording, parent = Recording(tmp_path), None
    for depth in range(40):
        parent = Range(
            program(), "ab"[depth % 2], (depth + 1) * MS, (100 - depth) * MS, parent=parent
        )
        recording.ranges.append(parent)
    traces = recording.write([SECOND]).load()
    assert len(traces.stats("scope")) <= 12
    assert counts(traces) == {"a": 20, "b": 20}
    assert sum(row["self_ms"] for row in traces.stats()) == 99


class TestFindingsWithNoTraces:
    @staticmethod
    def train(recording, rank, data_ms, all_reduce_ms):
        """Adds 40 steps. Each waits for its data, and spends the rest in an all-reduce."""
        process, at = program(100 + rank, rank), MS
        for number in range(40):
            loaded = at + data_ms(number) * MS
            ended = loaded + all_reduce_ms * MS
            args = {"group": "0", "sequence": number}
            recording.ranges += (
                step(process, number, at, ended + 2),
                Range(process, "prepare" if rank else "wait for data", at + 1, loaded),
                Range(
                    process,
                    "all_reduce",
                    loaded + 1,
                    ended,
                    "communication",
                    TrackKind.OWN,
                    args=args,
                ),
            )
            at = ended + 3

    def test_a_slow_step_is_explained_by_its_phase(self, tmp_path):
        recording = Recording(tmp_path)
        self.train(recording, 0, lambda number: 2000 if number == 20 else 5, 5)
        finding = only_finding(
            without_traces(recording.write(EACH_SECOND)).load().advise(), "slow_step"
        )
        assert (
            "has been deleted, but its phase `data` took 2.0 s, against 5.0 ms"
            in finding["message"]
        )
        assert "profctl view" not in finding["suggestion"]

    @pytest.mark.parametrize("max_rows", [2048, 8])
    def test_a_straggler_is_named_with_its_range(self, tmp_path, monkeypatch, max_rows):
        monkeypatch.setattr(collectives, "_MAX_ROWS", max_rows)
        monkeypatch.setattr(compaction, "_MAX_COLLECTIVES", max_rows)
        recording = Recording(tmp_path)
        for rank, busy_ms in enumerate([5, 85, 5]):
            self.train(recording, rank, lambda _, ms=busy_ms: ms, 90 - busy_ms)
        finding = only_finding(
            without_traces(recording.write(EACH_SECOND)).load().advise(), "straggler"
        )
        evidence = finding["evidence"]
        assert (evidence["rank"], evidence["range"], evidence["late_count"]) == (1, "prepare", 40)
        assert ("on average" in finding["message"]) == (max_rows < 40)

    def test_a_hang_that_only_samples_show_is_found(self, tmp_path):
        recording, process = Recording(tmp_path), program()
        working, stuck = (Stack([Frame(name, "train.py", 1)]) for name in ("work", "acquire"))
        for second in range(1, 200):
            stack = working if second < 100 else stuck
            sample = Sample(
                second * SECOND, SECOND, process.pid, 0, ThreadState(stack is working), stack
            )
            recording.samples.append((process, sample))
        recording.write(range(60 * SECOND, 241 * SECOND, 60 * SECOND))
        finding = only_finding(without_traces(recording).load().advise(), "hang")
        assert finding["where"].startswith("acquire")
