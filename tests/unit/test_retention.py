"""Which traces and summaries are deleted, and which are still to be made or compacted."""

import time
from pathlib import Path

import pytest

from profd.summaries import schedule
from profd.trace import folder
from tests.support.recording import steady_job, summary_of

DAY = 86400
NOW = int(time.time())


def stored(owner, suffix, *ages, size=100, length=1):
    """Files that each cover `length` seconds, and ended that many seconds ago."""
    files = []
    for age in ages:
        span = "-".join(folder.format_time((NOW - each) * 10**9) for each in (age + length, age))
        files.append(
            folder.StoredFile(NOW - age, size, Path(owner, f"p-{span}-0000{suffix}"), owner)
        )
    return files


def deleted(traces, summaries, max_total_size, keep=()):
    """Each file's owner, age and kind: a trace, a summary, or a compacted one."""
    kinds = {".json": "t", folder.SUMMARY: "s", folder.COMPACTED: "c"}
    expired = folder.expired(traces, summaries, max_total_size, DAY, {each.path for each in keep})
    return [
        f"{f.owner}/{NOW - f.modified}{kinds[f.path.name.partition('-0000')[2]]}" for f in expired
    ]


class TestExpiry:
    traces = stored("a", ".json", 3, 2, 1)
    summaries = stored("a", folder.SUMMARY, 9, 8)

    def test_traces_around_findings_stay_within_a_quarter_of_the_space(self):
        kept = [each._replace(is_kept=True) for each in stored("a", ".json", 7, 6, 5)]
        assert deleted(kept + self.traces, self.summaries, 400) == [
            *("a/7t", "a/6t", "a/3t", "a/2t")
        ]

    def test_traces_go_before_any_summary(self):
        assert deleted(self.traces, self.summaries, 250) == ["a/3t", "a/2t", "a/1t"]

    def test_summaries_go_last_and_oldest_first(self):
        assert deleted(self.traces, self.summaries, 200, keep=self.traces[-1:]) == [
            "a/3t",
            "a/2t",
            "a/9s",
        ]

    def test_summaries_that_were_compacted_go_after_the_last_of_their_traces(self):
        summaries = stored("a", folder.SUMMARY, 9, 3, 2, 1) + stored(
            "a", folder.COMPACTED, 2, length=2
        )
        assert deleted(self.traces, sorted(summaries), 100) == [
            "a/3t",
            "a/2t",
            "a/3s",
            "a/2s",
            "a/1t",
            "a/9s",
            "a/2c",
        ]

    def test_both_go_at_max_age(self):
        old = stored("a", ".json", 2 * DAY), stored("a", folder.SUMMARY, 2 * DAY)
        assert len(deleted(old[0] + self.traces, old[1] + self.summaries, 10**6)) == 2

    def test_a_new_trace_that_could_never_fit_costs_no_summary(self):
        huge = stored("a", ".json", 0, size=10**6)
        assert deleted(self.traces + huge, self.summaries, 300, keep=huge) == [
            "a/3t",
            "a/2t",
            "a/1t",
        ]

    def test_one_users_traces_do_not_push_out_anothers_summaries(self):
        others = stored("b", ".json", 5, 4, 3, 2, 1)
        assert deleted(others, self.summaries, 400) == ["b/5t", "b/4t", "b/3t"]


class TestSchedule:
    @pytest.fixture
    def recording(self, tmp_path):
        return steady_job(tmp_path, seconds=3)

    @pytest.fixture
    def backlog(self, recording):
        same = schedule.Schedule(lambda _: False)
        return lambda max_total_size=10**9: same.backlog([recording.owner_folder], max_total_size)

    def test_an_hour_is_compacted_once_it_is_over_or_large(self, recording, backlog, monkeypatch):
        all_three = [list(map(summary_of, recording.traces))]
        assert backlog().to_compact == all_three
        ended = folder.span_of(recording.traces[-1])[1]
        monkeypatch.setattr(time, "time_ns", lambda: int(ended + 60) * 10**9)
        assert backlog().to_compact == []
        assert backlog(max_total_size=100_000).to_compact == all_three

    def test_an_hour_waits_for_a_missing_summary(self, recording, backlog):
        summary_of(recording.traces[1]).unlink()
        assert backlog() == ([recording.traces[1]], [])

    def test_a_summary_that_came_late_is_compacted_by_itself(self, recording, backlog):
        recording.compact(recording.traces[::2])
        assert backlog().to_compact == [[summary_of(recording.traces[1])]]
        recording.compact(recording.traces[1:2])
        assert backlog().to_compact == []

    def test_a_damaged_compaction_is_done_again(self, recording, backlog):
        compacted = recording.compact()
        compacted.write_bytes(compacted.read_bytes().replace(b"PAR1", b"PAR2", 1))
        assert len(backlog().to_compact) == 1
        recording.compact()
        assert backlog().to_compact == []
