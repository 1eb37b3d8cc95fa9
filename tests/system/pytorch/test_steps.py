"""Steps are found from the optimizers' calls, also where one call is not one step."""

import pytest

from tests.support.pytorch import count_in_steps, during


@pytest.mark.parametrize(
    ("turns", "calls_in_steps"),
    [
        ([*range(40)] * 4, [1] * 40 + [40] * 3),
        (([0] * 5 + [1]) * 3, [1] * 6 + [6] * 2),
        ([0] * 5 + [1] * 5 + [0] * 10, [1] * 10 + [2] + [1] * 8),
        ([0, 1] * 3 + [0] * 20, [1, 1, 2, 2, 17, 1, 1, 1]),
    ],
    ids=["one for each parameter", "a GAN's critic", "phases", "the one that ended steps stops"],
)
def test_steps_of_optimizers_that_take_turns(run_torch, turns, calls_in_steps):
    trace = run_torch("optimizer_steps", "optimizers_take_turns", *turns)
    assert count_in_steps(trace, "SGD.step") == calls_in_steps


def test_a_program_that_calls_profd_step_gets_no_other_steps(run_torch):
    assert len(run_torch("optimizer_steps", "explicit_steps").ranges("step")) == 3


def test_a_step_that_the_scaler_skips_is_still_a_step(run_torch):
    trace = run_torch("optimizer_steps", "scaler_skips_three")
    assert count_in_steps(trace, "backward") == [1] * 5
    assert count_in_steps(trace, "SGD.step") == [1, 0, 0, 0, 1]
    marks = trace.marks("skipped update")
    assert [len(during(step, marks)) for step in trace.ranges("step")] == [0, 1, 1, 1, 0]


def test_an_optimizer_that_steps_once_for_each_group_makes_one_step(run_torch):
    """As DeepSpeed's ZeRO does. The first update shows how many calls one takes."""
    trace = run_torch("optimizer_steps", "one_call_for_each_group")
    assert count_in_steps(trace, "backward") == [1] * 5
    assert count_in_steps(trace, "SGD.step") == [1, 3, 2, 2, 2]
