"""An evaluation is one range, and nothing that belongs to a training step is taken for one."""

import pytest

from tests.support.pytorch import during, in_category


@pytest.mark.parametrize(
    "loop",
    [
        "usual",
        "without_no_grad",
        "without_a_loader",
        "one_batch",
        "before_training",
        "without_eval",
        "of_an_average_on_two_sets",
        "without_train_but_with_a_checkpoint",
    ],
)
def test_each_pass_is_one_range_with_its_loading_and_no_more(run_torch, loop):
    trace = run_torch("evaluations", loop)
    first, second = in_category(trace, "evaluation", "evaluation")

    def held(events):
        return during(first, events) + during(second, events)

    assert held(trace.marks("inside")) == trace.marks("inside") != []
    assert held(trace.marks("outside") + trace.ranges("backward")) == []
    assert "unfinished" not in second["args"]
    assert len(trace.counter("input_samples")) == 1  # the training batches' alone


@pytest.mark.parametrize(
    "loop", ["teacher_on_two_loaders", "acts_in_eval_mode", "rollouts", "trains_in_eval_mode"]
)
def test_calls_within_training_steps_are_no_evaluation(run_torch, loop):
    trace = run_torch("evaluations", loop)
    assert len(trace.ranges("step")) >= 8
    assert trace.ranges("evaluation") == []
