"""The arithmetic of sampling: the polling budget, and the flame chart's slices."""

import json
from collections import Counter

import pytest

from profd.sources.stacks.schedule import BUDGET, Schedule, fair_share
from profd.stacks import Frame, Sample, Stack, ThreadState
from profd.trace.flame_chart import FlameChart

MS = 10**6  # in ns
RATE = 100  # at which eBPF is wanted


def new_schedule():
    schedule = Schedule(0)
    schedule.set_ebpf_rate(RATE, schedule.due)
    return schedule


def run(schedule, seconds, share, poll_cost=0.0, ebpf_demand=0.0, fixed_demand=0.0):
    """Polls it when it is due, wanting every 0.1 s. Returns the share of a core that was used."""
    began, used = schedule.due, 0
    while (now := schedule.due) < began + seconds:
        for_ebpf = (ebpf_demand * schedule.ebpf_rate / RATE + fixed_demand) * schedule.interval
        schedule.charge(poll_cost, for_ebpf)
        schedule.note_poll(now, wanted=0.1, share=share, dither=1)
        used += poll_cost + for_ebpf
    return used / (now - began)


def schedule_with(demand):
    """The schedule of a client that needs this share of a core to be polled every 0.1 s."""
    run(schedule := new_schedule(), 60, share=1, poll_cost=demand / 10)
    return schedule


def test_costly_clients_share_the_budget_that_cheap_ones_leave():
    schedules = [schedule_with(demand) for demand in (0.01, 0.5, 0.9)]
    assert fair_share(schedules) == pytest.approx((BUDGET - 0.01) / 2)


def test_clients_within_the_budget_get_all_that_they_need():
    assert fair_share([schedule_with(0.01), schedule_with(0.02)]) >= 0.02


def test_a_client_over_its_share_is_polled_less_often():
    schedule = schedule_with(0.5)
    assert run(schedule, 100, share=0.02, poll_cost=0.05) == pytest.approx(0.02)
    assert schedule.is_slowed
    assert schedule.interval == pytest.approx(2.5)


@pytest.mark.parametrize(("poll_cost", "ebpf_demand"), [(0.0001, 0.3), (0.05, 0.3), (0.05, 0.02)])
def test_polls_and_ebpf_keep_to_one_share_together(poll_cost, ebpf_demand):
    run(schedule := new_schedule(), 30, 0.05, poll_cost, ebpf_demand)
    # eBPF is not attached anew for a small gain, so some of the share may stay unused.
    assert 0.05 / 1.5 < run(schedule, 100, 0.05, poll_cost, ebpf_demand) < 0.055
    assert (schedule.ebpf_rate < RATE) == (ebpf_demand > 0.025)


def test_ebpf_gets_its_rate_back_when_the_program_calms_down():
    run(schedule := new_schedule(), 3600, 0.05, fixed_demand=0.1)
    assert schedule.ebpf_rate == 1
    run(schedule, 30, 0.05, ebpf_demand=0.01)
    assert schedule.ebpf_rate == RATE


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
