"""Ranges, steps and counters of the Python API, from a real program to Perfetto."""

from functools import partial

import pytest


@pytest.fixture
def case(trace_of):
    return partial(trace_of, "client/range_cases")


def test_nested_ranges_have_their_depths_and_durations(case):
    trace = case("nested")
    assert trace.outline() == [("outer", 0), ("first", 1), ("second", 1), ("here", 2)]
    outer = trace.one("outer")
    assert (outer["ph"], outer["cat"]) == ("X", "range")
    assert outer["args"]["inside"] <= trace.one("first")["dur"] * 1000 <= trace.counter("around")[0]
    assert trace.marks("here")[0]["args"]["x"] == 1


def test_timestamps_are_wall_time_from_the_files_base(case):
    trace = case("wall_time")
    event = trace.one("x")
    began = trace.document["baseTimeNanoseconds"] + round(event["ts"] * 1000)
    # The slack is for the daemon's conversion between clocks, and not for the program's speed.
    assert event["args"]["before"] - 10**7 < began < event["args"]["after"] + 10**7
    assert trace.document["profd"]["format"] == 1


def test_domain_category_and_color_are_kept(case):
    trace = case("styles")
    named = trace.one("named")
    assert (named["cat"], named["args"]["domain"], named["cname"]) == ("io", "llm", "good")
    assert named["args"]["color"] == "#00FF00"
    assert trace.one("number")["args"]["color"] == "#268BD2"


def test_default_color_follows_the_name_without_its_number(case):
    colors = [(each["name"], each["args"]["color"]) for each in case("styles").ranges()[2:]]
    red = "#FF0000"  # the palette's first color, since the CRC-32 of "conv" mod 11 is 0
    assert colors == [("conv", red), ("conv", red), ("conv#1", red)]


def test_an_exception_is_named_and_propagates(case):
    trace = case("exception")
    assert trace.one("fails")["args"].items() >= {"error": "Mine", "kept": 1}.items()
    assert len(trace.marks("caught")) == 1


def test_setting_an_arg_many_times_keeps_the_last_value(case):
    trace = case("repeated_set")
    expected = {"first": True, "tokens": 49_999, "twice": 99_998}
    assert trace.one("x")["args"].items() >= expected.items()
    assert trace.lost() == {}


def test_push_and_pop_nest_with_with_blocks(case):
    assert case("push_and_pop").outline() == [("pushed", 0), ("block", 1), ("inner", 2)]


def test_a_range_that_closes_out_of_order_gets_its_own_track(case):
    assert case("out_of_order").outline() == [("outer", 0), ("suspended", 0), ("consumer", 1)]


def test_a_range_object_can_be_entered_again_and_copied(case):
    trace = case("reused_object")
    assert trace.outline() == [("shared", depth) for depth in range(4)]
    assert [each["args"]["a"] for each in trace.ranges()] == [1] * 4


def test_steps_are_numbered_and_the_last_ends_with_the_program(case):
    steps = case("steps").ranges("step")
    assert [each["args"]["step"] for each in steps] == [0, 1, 2]
    assert not any("unfinished" in each["args"] for each in steps)


def test_a_step_has_the_work_that_it_was_given_and_counts_what_is_no_amount(case):
    trace = case("steps_with_work")
    keys = {"samples", "tokens", "flops", "epoch"}
    steps = [each["args"] for each in trace.ranges("step")]
    assert [{key: args[key] for key in keys & args.keys()} for args in steps] == [
        {"samples": 32, "tokens": 4096, "flops": 6e20},
        {"samples": 0.5},
        {},
        {},
    ]
    assert trace.lost() == {"bad_call": 6}


def test_counters_keep_every_value(case):
    trace = case("counters")
    expected = [12, 12, 0.25, -3, 1.5, 1e30, 100]
    assert trace.counter("queue") == expected
    assert trace.counter("other.queue") == [1]
    (rows,) = trace.query(
        "select value from counter join counter_track t on t.id = track_id "
        "where name = 'queue value'"
    )
    assert [row["value"] for row in rows] == expected


def test_pause_omits_what_begins_meanwhile_and_renumbers_nothing(case):
    trace = case("pause")
    assert trace.outline() == [("begun before", 0), ("conv#1", 1)]
    assert trace.counter("hidden") == []


def test_gpu_true_does_not_import_torch(case):
    trace = case("gpu_without_torch")
    assert trace.names() == ["x"]
    assert trace.lost() == {}
