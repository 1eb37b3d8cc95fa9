"""Counters say what a model was given in each step, and a mark gives the shapes."""

from tests.support.pytorch import at_step_ends


def test_a_steps_batches_add_up_and_only_its_first_model_counts(run_torch):
    trace = run_torch("inputs", "accumulates_with_a_frozen_encoder")
    assert at_step_ends(trace, "input_samples") == [6, 6, 6]
    assert at_step_ends(trace, "input_tokens") == [30, 30, 42]
    assert at_step_ends(trace, "input_size") == [36, 36, 48]
    first = trace.marks("input shapes")[0]["args"]
    assert (first["model"], first["shapes"]) == ("Language", "labels [3], input_ids [3, 5]")


def test_a_model_counts_where_it_learns_and_nothing_is_repeated(run_torch):
    trace = run_torch("inputs", "acts_and_then_learns")
    assert trace.counter("input_samples") == [6]
    assert trace.counter("input_tokens") == []
    assert [each["args"]["shapes"] for each in trace.marks("input shapes")] == ["[6, 8]"]


def test_inputs_count_within_explicit_steps_and_the_program_sees_no_call(run_torch):
    trace = run_torch("inputs", "odd_inputs_in_explicit_steps")
    assert trace.counter("input_tokens") == [6, 12]
    assert trace.counter("input_size") == [6 + 11, 12 + 11]
    assert trace.output.split().count("embedding") == 2
    assert "__get__" not in trace.output
