"""A thread's samples are weighed so that they add up to its wall time."""

from collections import Counter

import pytest

from profd.sources.procfs import SchedStat
from profd.sources.stacks.ledger import Ledger, Location
from profd.stacks import Frame, Stack

MS = 10**6  # in ns
PERIOD = 50 * MS
MAX_OWED = 200 * MS


def at(function):
    return Location(Stack([Frame(function, "a.py", 1)]), 0)


def begun(period=PERIOD):
    ledger = Ledger(1, period)
    ledger.begin(0, SchedStat(0, 0, 0), switches=0)
    return ledger


def poll(ledger, ms, running=0, runnable=0, waits_in=None, ready_in=None):
    """`running` and `runnable` are the kernel's totals, in ms."""
    function = waits_in or ready_in
    totals = SchedStat(running * MS, runnable * MS, ms)
    ledger.add_poll(ms * MS, totals, bool(waits_in), function and at(function), 3000 * MS)


def spin(ledger, *times_ms):
    for ms in times_ms:
        ledger.add_cpu_sample(ms * MS, at("spin"))


def weights_ms(samples):
    weights = Counter()
    for sample in samples:
        weights[f"{sample.stack.frames[0].function} {sample.state.name.lower()}"] += sample.weight
    return {key: round(weight / MS) for key, weight in weights.items()}


def test_runnable_time_goes_to_where_and_when_ebpf_saw_the_thread():
    ledger = begun()
    spin(ledger, 400, 900)
    poll(ledger, 1000, running=100, runnable=900)
    samples = ledger.settle(0, MAX_OWED)
    assert weights_ms(samples) == {"spin running": 100, "spin runnable": 900}
    assert [sample.at // 1000 for sample in samples] == [400_000, 400_001, 900_000, 900_001]


def test_polls_of_a_ready_thread_are_split_by_the_kernels_totals():
    ledger = begun(period=0)
    poll(ledger, 500, running=100, runnable=400, ready_in="spin")
    assert weights_ms(ledger.settle(0, MAX_OWED)) == {"spin running": 100, "spin runnable": 400}


def test_a_thread_that_never_waited_was_runnable_before_the_kernel_says_so():
    ledger = begun(period=0)
    poll(ledger, 500, running=100, runnable=0, ready_in="spin")
    assert weights_ms(ledger.settle(0, MAX_OWED)) == {"spin running": 100, "spin runnable": 400}
    assert not ledger.has_brief_waits


def test_waiting_time_is_shared_among_the_waits_that_were_seen():
    ledger = begun()
    for number, function in enumerate(["load", "load", "log", "load", None], 1):
        poll(ledger, 40 * number, running=8 * number, waits_in=function)
    assert weights_ms(ledger.settle(9, MAX_OWED)) == {"load waiting": 120, "log waiting": 40}
    assert ledger.has_brief_waits


def test_a_timeout_in_one_wait_does_not_call_for_frequent_polls():
    ledger = begun()
    poll(ledger, 1000, waits_in="idle")
    poll(ledger, 2000, running=1, waits_in="idle")
    ledger.settle(2, MAX_OWED)
    assert not ledger.has_brief_waits


def test_a_little_unseen_time_goes_to_the_next_sample_of_its_state():
    ledger = begun(period=0)
    poll(ledger, 500, running=450, ready_in="spin")
    assert weights_ms(ledger.settle(1, MAX_OWED)) == {"spin running": 450}
    poll(ledger, 540, running=450, waits_in="nap")
    assert weights_ms(ledger.settle(2, MAX_OWED)) == {"nap waiting": 90}


def test_much_unseen_time_is_shown_as_a_gap_before_the_last_known_stack():
    ledger = begun()
    spin(ledger, 50, 990)
    poll(ledger, 1000, running=100)
    samples = ledger.settle(1, MAX_OWED)
    assert weights_ms(samples) == {"spin running": 100, "(not sampled) waiting": 900}
    assert samples[-1].stack == at("spin").stack


def test_a_thread_that_ends_between_polls_keeps_the_time_up_to_its_last_sample():
    ledger = begun()
    spin(ledger, 500)
    poll(ledger, 500, running=50, runnable=450)
    ledger.settle(0, MAX_OWED)
    spin(ledger, 1000)
    assert weights_ms(ledger.close(MAX_OWED)) == {"spin running": 50, "spin runnable": 450}


def test_a_sample_that_is_settled_before_the_next_poll_counts_once():
    ledger = begun()
    spin(ledger, 50, 100)
    samples = ledger.settle(0, MAX_OWED)
    spin(ledger, 150)
    poll(ledger, 150, running=150)
    assert weights_ms(samples + ledger.close(MAX_OWED)) == {"spin running": 150}


@pytest.mark.parametrize(("is_waiting", "key"), [(True, "here waiting"), (False, "here running")])
def test_without_the_kernels_totals_a_poll_stands_for_its_interval(is_waiting, key):
    ledger = Ledger(1, 0)
    ledger.begin(0, None, None)
    ledger.add_poll(50 * MS, None, is_waiting, at("here"), 150 * MS)
    assert weights_ms(ledger.settle(None, MAX_OWED)) == {key: 50}
