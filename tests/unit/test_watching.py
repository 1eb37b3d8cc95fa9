"""Which findings are news, when a look is due, and the limits on hooks and labels."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from profd.config import Config, parse
from profd.daemon.observers import job_metrics
from profd.daemon.observers.findings import Coverage, Findings
from profd.daemon.observers.progress import Death, ProgressObserver
from profd.daemon.peers import Owner
from profd.daemon.watching import silences
from profd.daemon.watching.hook import Hook
from profd.daemon.watching.trends import Trends
from profd.errors import UsageError
from profd.events import Process
from profd.launch.hook import run as run_hook
from profd.summaries.tables import TableSet

ALICE, BOB = Owner(1000), Owner(1001)
SECOND = 10**9


def row(check, **facts):
    about = {"job": "4711", "pid": 7, "rank": None, "time": time.time() - 100}
    return {"check": check, "message": "", "where": "", "evidence": about | facts}


def look(findings, *rows, since=0, owner=ALICE, is_quick=False, later=0):
    news = findings.update(owner, list(rows), Coverage(since, time.time() + later, is_quick))
    return [(each.check, each.state.value) for each in news]


def test_a_finding_is_news_when_it_is_new_much_worse_or_over():
    findings = Findings()
    assert look(findings, row("slowdown", after_s=1)) == [("slowdown", "new")]
    assert look(findings, row("slowdown", after_s=1.9, pid=8)) == []
    assert look(findings, row("slowdown", after_s=2)) == [("slowdown", "worse")]
    over = row("slowdown", after_s=2, until=time.time() - 1)
    assert look(findings, over) == [("slowdown", "ended")]
    assert look(findings, over) == look(findings) == []
    assert look(findings, row("slowdown", after_s=1)) == [("slowdown", "new")]


def test_a_look_that_begins_after_a_finding_cannot_end_it():
    findings = Findings()
    look(findings, row("slowdown", after_s=1))
    assert look(findings, since=time.time() - 50) == []
    assert look(findings) == [("slowdown", "ended")]


def test_a_fault_that_comes_and_goes_ends_only_by_staying_away():
    findings, blocked = Findings(), row("blocked_loop", until=time.time())
    assert look(findings, blocked, is_quick=True) == [("blocked_loop", "new")]
    assert look(findings) == look(findings, is_quick=True) == look(findings, blocked) == []
    other_call = blocked | {"where": "other (app.py:3)"}
    assert look(findings, blocked, other_call) == [("blocked_loop", "new")]
    assert look(findings, blocked, is_quick=True, later=301) == [("blocked_loop", "ended")] * 2


def test_the_hang_of_a_worker_that_is_gone_ends_and_hides_no_later_one():
    findings, first = Findings(), row("hang", ranges=["request"], stuck_s=100)
    assert look(findings, first) == [("hang", "new")]
    second = row("hang", ranges=["request"], time=time.time(), stuck_s=20)
    assert look(findings, first, second, later=20) == [("hang", "ended"), ("hang", "new")]


def test_a_hang_whose_start_moves_by_a_moment_is_the_same_hang():
    findings, began = Findings(), time.time() - 50
    rows = (row("hang", ranges=["step"], time=began + shift, stuck_s=100) for shift in (0, 0.001))
    assert [look(findings, each) for each in rows] == [[("hang", "new")], []]


def test_each_death_is_reported_once_and_never_ends():
    findings = Findings()
    assert look(findings, row("crash")) == [("crash", "new")]
    assert look(findings, row("crash"), row("crash", pid=8)) == [("crash", "new")]
    assert look(findings) == [] and not list(findings.end_unless(lambda entry: False))


def test_users_see_only_their_own():
    findings = Findings()
    look(findings, row("hang"))
    assert look(findings, row("hang"), owner=BOB) == [("hang", "new")]
    assert [each["uid"] for each in findings.describe(BOB)] == [1001]
    assert len(findings.describe(None)) == 2 and findings.describe(Owner(5)) == []


@pytest.mark.parametrize("longest_s", [0, 20])
def test_a_silence_is_looked_at_within_25_s_of_any_threshold_and_then_no_more(longest_s):
    silence, looks = silences._silence(0, longest_s * SECOND), [0]
    for now in range(0, 1000, 5):
        if silence.is_due(now * SECOND, looks[-1] * SECOND):
            looks.append(now)
    last = max(60, 10 * longest_s)
    for threshold in range(max(5, int(1.5 * longest_s)), last + 1):
        assert any(threshold < each <= threshold + 25 for each in looks)
    assert looks[-1] < last + 10


def summary(*times_ms):
    durations, tables = np.repeat(times_ms, 600 // len(times_ms)) * 10**6, TableSet()
    starts = durations.cumsum()
    tables.add("steps", 600, kind="step", name="step", calls=1, duration=durations, start=starts)
    return tables.tables()


def test_a_change_of_pace_is_worth_a_look_and_a_steady_one_is_not():
    trends = Trends()
    periods = (100,), (104, 98), (100, 125), (125,), (100,), (100,), (100, 100, 100, 130, 100, 100)
    worth = [trends.needs_diagnosis(summary(*each)) for each in periods]
    assert worth == [False, False, True, True, True, False, False]
    assert Trends().needs_diagnosis(summary(100, 130, 130))


def test_the_hook_has_a_limit_for_each_user():
    findings, started = Findings(), []
    hook = Hook(findings, SimpleNamespace(start_soon=lambda *words: started.append(words)))
    for owner in ALICE, BOB:
        for entry in findings.update(
            owner, [row("crash", pid=n) for n in range(12)], Coverage(0, 0)
        ):
            hook.give(entry, Config(on_finding="true"))
    assert len(started) == 20 and "10 runs a minute" in findings.hook_problem


@pytest.mark.parametrize("text", ["notify | tee log", "notify 'open", 7])
def test_a_command_that_cannot_work_is_refused(text):
    with pytest.raises(UsageError, match="on_finding"):
        parse({"on_finding": text})


def test_the_hook_runs_under_a_python_that_lacks_memfd_create(monkeypatch, tmp_path):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert run_hook(str(tmp_path), ["sh", "-c", "cat > given"], b"a finding", 30) is None
    assert (tmp_path / "given").read_bytes() == b"a finding"


def test_a_command_may_be_a_list():
    assert parse({"on_finding": ["notify", "a b"]}) == {"on_finding": "notify 'a b'"}


def test_labels_are_capped_for_each_user():
    progress = ProgressObserver()
    for number in range(100):
        process = Process(number, "train.py", "node", job=f"job {number}")
        progress.deaths.append(Death(time.monotonic_ns(), BOB if number == 99 else ALICE, process))
    families = job_metrics.JobMetrics(tuple, progress, Findings()).collect()
    deaths = {tuple(s.labels.values()): s.value for f in families for s in f.samples}
    assert len(deaths) == job_metrics.MAX_RANKS_PER_USER + 2
    assert deaths["1000", "(other)", ""] == 35 and deaths["1001", "job 99", ""] == 1
