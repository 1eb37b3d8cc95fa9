"""Asyncio servers: a blocked loop, slow requests, slowdowns and hangs, and healthy load."""

import pytest

from profd.analysis import by_arg
from profd.events import Ending
from tests.support.analysis import checks, only_finding
from tests.support.built_job import RUNNING, library, stack
from tests.support.built_server import (
    AT_A_LOCK,
    IDLE,
    BuiltServer,
    awaiting,
    callback,
    holding_the_lock,
)

IN_THE_POOL = library("_WorkItem.run", "concurrent/futures/thread.py")


@pytest.fixture
def server(job):
    return BuiltServer(job)


@pytest.mark.parametrize("only_summaries", [False, True])
def test_a_blocking_call_explains_the_requests_that_it_delayed(job, server, only_summaries):
    server.steady(0, 130, rate=5)
    for at in 10.05, 50.05, 100.05:
        server.stall(at, 800, callback("lookup"))
        for _ in range(6):
            server.request(at - 0.01, 820)
    finding = only_finding(job.advise(only_summaries), "blocked_loop")
    assert finding["where"].startswith("lookup")
    facts = finding["evidence"]
    assert (facts["count"], facts["cost_s"], facts["delayed"]) == (3, 2.4, 3 * (6 + 4))


@pytest.mark.parametrize(
    ("seen", "how", "is_found"),
    [
        (callback("parse"), {"state": RUNNING}, True),
        (callback("parse"), {"state": RUNNING, "running_tasks": [7], "callbacks": 500}, True),
        (callback("parse"), {"state": RUNNING, "callbacks": 500}, False),  # a burst
        (callback("parse"), {"state": RUNNING, "running_tasks": range(1, 99)}, False),
        (callback("query"), {"callbacks": 500}, True),  # many short calls that wait
        (callback("train"), {"tasks": 1}, False),  # nothing else had to run
        (IDLE, {}, False),  # it was stopped
    ],
)
def test_which_stalls_are_a_blocked_loop(job, server, seen, how, is_found):
    for at in 2, 4, 6:
        server.stall(at, 500, seen, **how)
    assert checks(job.advise()) == ["blocked_loop"] * is_found


@pytest.mark.parametrize("startup", [False, True])
def test_one_long_stall_counts_unless_the_loop_was_starting(job, server, startup):
    server.stall(2, 3000, callback("load_model"), startup=startup)
    assert checks(job.advise()) == ["blocked_loop"] * (not startup)


def test_a_stall_of_an_idle_loop_is_put_down_to_the_thread_with_the_gil(job, server):
    for at in 2, 4:
        server.stall(at, 500, IDLE)
        server.sample(at, at + 0.5, stack("sort_index"), RUNNING, tid=7)
    assert only_finding(job.advise(), "blocked_loop")["where"].startswith("sort_index")


@pytest.mark.parametrize("slow_rate", [0.1, 5, 40])
def test_more_slow_requests_never_hide_them(job, server, slow_rate):
    server.steady(0, 32, rate=10, path="/infer")
    server.steady(0.5, 30.5, slow_rate, 2000, awaits=awaiting("search_index"), path="/search")
    finding = only_finding(job.advise(), "slow_step")
    assert "The slow ones have path=/search" in finding["message"]
    assert finding["where"].startswith("search_index")
    assert finding["evidence"]["count"] == 30 * slow_rate


def test_streams_and_health_checks_are_not_judged(job, server):
    server.steady(0, 20, ms=0.5, route="/healthz")
    server.steady(0, 20, rate=5, ms=900, route="/generate")
    server.steady(0, 20, rate=1, ms=9000, route="/events", streamed=True)
    server.request(0, 30_000, ending=Ending.CONTINUES, streamed=True)
    assert job.advise() == []


def test_bursts_are_healthy(job, server):
    server.steady(0, 40)
    for at in 10, 20, 30:
        for number in range(100):
            server.request(at + number / 10_000, 700 + number, awaiting(AT_A_LOCK))
    assert job.advise() == []


def test_an_outage_that_slows_all_requests_for_a_moment_is_no_burst(job, server):
    server.steady(0, 20)
    for number in range(50):
        server.request(20 + number / 50, 1500 - 20 * number, awaiting("reconnect"))
    server.steady(21.5, 40)
    assert only_finding(job.advise(), "slow_step")["where"].startswith("reconnect")


def slowdown_of(job, cause):
    finding = only_finding(job.advise(), "slowdown")
    assert finding["evidence"]["cause"] == cause
    return finding


def test_a_convoy_names_the_lock_and_its_holder(job, server):
    server.steady(0, 20)
    server.steady(20, 40, rate=40, ms=200, awaits=awaiting(AT_A_LOCK))
    server.steady(20, 40, rate=5, ms=200, awaits=holding_the_lock("refresh"))
    assert "held it was mostly at refresh" in slowdown_of(job, "lock")["message"]


def test_a_full_pool_names_what_its_threads_do(job, server):
    server.steady(0, 20)
    server.steady(20, 40, ms=200, awaits=awaiting(library("to_thread", "asyncio/threads.py")))
    for tid in 7, 8:
        server.sample(20, 40, stack(IN_THE_POOL, "export"), tid=tid)
    finding = slowdown_of(job, "thread_pool")
    assert finding["where"].startswith("export") and "pool of 2 threads" in finding["message"]


@pytest.mark.parametrize(("cause", "tid"), [("thread", 7), ("code", None)])
def test_a_loop_that_lags_is_not_blamed_on_an_await(job, server, cause, tid):
    server.steady(0, 20)
    server.steady(20, 40, ms=60)
    server.lag(20, 8)
    server.sample(20, 40, stack("count") if tid else callback("count"), RUNNING, tid)
    assert slowdown_of(job, cause)["where"].startswith("count")


@pytest.mark.parametrize(("rate", "cause"), [(50, "await"), (150, "load")])
def test_more_load_is_told_from_a_slower_backend(job, server, rate, cause):
    server.steady(0, 20)
    server.steady(20, 40, rate, ms=120)
    assert ("more load" in slowdown_of(job, cause)["message"]) == (cause == "load")


def test_more_load_that_passed_is_healthy(job, server):
    server.steady(0, 20)
    server.steady(20, 35, rate=150, ms=120)
    server.steady(35, 60)
    assert job.advise() == []


@pytest.mark.parametrize("is_blocked", [False, True])
def test_a_stuck_task_is_named_by_its_own_line(job, server, is_blocked):
    server.steady(0, 5 if is_blocked else 19.9)
    server.request(5, 15_000, awaiting("transfer", AT_A_LOCK), Ending.CONTINUES)
    server.sample(0, 5, IDLE)
    server.sample(5, 20, callback("refresh") if is_blocked else IDLE)
    where = only_finding(job.advise(), "hang")["where"]
    assert where.startswith("refresh" if is_blocked else "transfer")


def test_stats_by_an_arg_caps_its_values(job, server):
    for user in range(by_arg.MAX_VALUES + 5):
        server.request(user / 100, 1 + (user >= 5), user=user)
    rows = {row["value"]: row for row in job.load().stats(by="arg:user")}
    assert len(rows) == by_arg.MAX_VALUES + 1 and "4" not in rows
    assert (rows["(other values)"]["count"], rows["7"]["total_ms"]) == (5, 2)


def test_a_queue_that_grows_is_measured_from_before_it_did(job, server):
    server.steady(0, 8, ms=7)
    for second in range(8, 20):
        server.steady(second, second + 1, rate=25, ms=7)
        server.steady(second + 0.01, second + 1, rate=25, ms=1500 + 200 * second)
    facts = [each["evidence"] for each in job.advise()]
    assert facts and all(each.get("before_s", each.get("normal_s")) < 0.01 for each in facts)
