"""The arithmetic of sampling: the polling budget, and the flame chart's slices."""

import json
from collections import Counter

import pytest

from profd.sources.stacks.schedule import BUDGET, Schedule, fair_share
from profd.stacks import Frame, Sample, Stack, ThreadState
from profd.trace.flame_chart import FlameChart

MS = 10**6  # in ns


def schedule_with(demand):
    """The schedule of a client that needs this share of a core to be polled every 0.1 s."""
    schedule = Schedule(0)
    for _ in range(200):
        schedule.note_look(0, cost=demand / 10, wanted=0.1, share=1, dither=1)
    return schedule


def test_costly_clients_share_the_budget_that_cheap_ones_leave():
    schedules = [schedule_with(demand) for demand in (0.01, 0.5, 0.9)]
    assert fair_share(schedules) == pytest.approx((BUDGET - 0.01) / 2)


def test_clients_within_the_budget_get_all_that_they_need():
    assert fair_share([schedule_with(0.01), schedule_with(0.02)]) >= 0.02


def test_a_client_over_its_share_is_polled_less_often():
    schedule = schedule_with(0.5)
    schedule.note_look(0, cost=0.05, wanted=0.1, share=0.02, dither=1)
    assert schedule.is_slowed
    assert schedule.due == pytest.approx(2.5)


def test_a_function_is_not_drawn_across_the_time_for_which_its_thread_waited():
    def stack(leaf):
        return Stack([Frame("main", "a.py", 1), Frame("loop", "a.py", 2), Frame(leaf, "a.py", 3)])

    samples = [Sample(100 * MS, MS, 1, 0, ThreadState.WAITING, stack("nap"))]
    samples += [
        Sample(n * 100 * MS, 50 * MS, 1, 0, ThreadState.RUNNING, stack("spin"))
        for n in range(2, 12)
    ]
    chart = FlameChart()
    text = b"".join(chart.add(1, sample, 0) for sample in samples) + chart.finish()
    drawn_ms = Counter()
    for event in json.loads(b"[%b]" % text.removesuffix(b",\n")):
        drawn_ms[event["name"]] += event["dur"] / 1000
    assert round(drawn_ms["spin (a.py)"]) == 500
    assert round(drawn_ms["loop (a.py)"]) == 1001
