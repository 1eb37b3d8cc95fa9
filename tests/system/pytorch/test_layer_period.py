"""`layer_period` records layers in some steps, and all else in every step."""

from collections import Counter

import pytest

from tests.support.pytorch import NET, in_category, inside
from tests.support.traces import Trace

LAYER = "Net.layers.1.fc2"
FIRST_STEPS = list(range(10))


@pytest.fixture
def run(run_torch):
    def run(how, times, period):
        return run_torch("sampled_layers", how, times, env={"PROFD_LAYER_PERIOD": period})

    return run


def numbers_with(trace, name, outer="step"):
    """The places, among the ranges named `outer`, of those that hold a range of this name."""
    starts = [each["ts"] for each in trace.ranges(name)]
    return [
        number
        for number, each in enumerate(trace.ranges(outer))
        if any(each["ts"] < start < each["ts"] + each["dur"] for start in starts)
    ]


def test_one_step_in_the_period_has_layers_and_every_step_has_its_phases(host, run):
    trace = run("trains", 610, 10)
    chosen = numbers_with(trace, LAYER)
    assert chosen[:10] == FIRST_STEPS
    assert 58 <= len(chosen[10:]) <= 62
    assert numbers_with(trace, f"{LAYER}.backward") == chosen
    for number, step in list(enumerate(trace.ranges("step")))[:40]:
        names = [each["name"] for each in inside(trace, step) if each["cat"] != "gc"]
        if number not in chosen:
            assert names == ["zero_grad", "Net", "backward", "SGD.step"]
    for name in "Net", "backward", "SGD.step":
        assert len(trace.ranges(name)) == 610

    rows = {row["name"]: row for row in host.rows("stats")}
    assert (rows[LAYER]["count"], rows[LAYER]["recorded"]) == (610, len(chosen))
    assert (rows["Net"]["count"], rows["Net"]["recorded"], rows["Net"]["domain"]) == (
        610,
        610,
        None,
    )
    table = host.profctl("stats", "--by", "scope").stdout
    assert "PER STEP" in table and "~610" in table and "layers were sampled" in table


def test_the_choice_locks_onto_no_cycle_and_ranks_with_other_periods_share_steps(host, start_torch):
    def chosen(period):
        env = {"PROFD_LAYER_PERIOD": period}
        start_torch("sampled_layers", "trains", 810, job=f"job{period}", env=env).finish()
        return numbers_with(Trace(host.export(f"job:job{period}")), LAYER)[10:]

    often, seldom = chosen(4), chosen(8)
    assert set(seldom) < set(often)
    for cycle in 2, 4, 8:
        counts = Counter(number % cycle for number in seldom)
        assert all(counts[place] > len(seldom) / cycle / 2 for place in range(cycle))


def test_the_results_are_the_same(run, start_torch):
    plain = start_torch("sampled_layers", "trains", 40, torch=False).finish()
    assert run("trains", 40, 3).output == plain


def test_a_server_samples_by_calls_of_its_model(run):
    trace = run("serves", 310, 10)
    chosen = numbers_with(trace, LAYER, outer="Net")
    assert len(trace.ranges("Net")) == 310
    assert chosen[:10] == FIRST_STEPS and 28 <= len(chosen[10:]) <= 32


def test_an_evaluation_has_layers_even_within_a_step_that_has_none(run):
    trace = run("evaluates", 310, 100)
    (evaluation,) = trace.ranges("evaluation")
    names = [each["name"] for each in inside(trace, evaluation)]
    assert names.count("Net") == 310 and 12 <= names.count(LAYER) <= 14
    assert numbers_with(trace, f"{LAYER}.backward") == FIRST_STEPS


def test_a_checkpoint_repeats_no_layer_in_a_step_without_them(run):
    trace = run("checkpoints", 60, 10)
    chosen = numbers_with(trace, "Checkpointed.layers.0")
    assert 10 < len(chosen) < 20
    assert len(trace.ranges("Checkpointed.layers.0")) == 2 * len(chosen)


def test_a_backward_pass_within_a_model_is_estimated_once(host, run):
    run("differentiates_within", 300, 10)
    rows = host.rows("stats", "--by", "scope")
    within = (row for row in rows if row["scope"][:2] == ["Forces", "backward"])
    assert {row["count"] for row in within if row["name"] == "Forces.layers.0.fc1.backward"} == {
        300
    }


def test_an_exception_in_a_step_without_layers_does_not_hide_later_ones(run):
    trace = run("raises_in_a_layer", 60, 10)
    assert len(trace.ranges("Net")) == 120
    assert max(numbers_with(trace, LAYER)) > 40


def test_auto_follows_the_cost_of_the_layers(run):
    trace = run("slow_then_quick", 1000, "auto")
    chosen = numbers_with(trace, "Sequential.0")
    # Step 13 is the last slow one. A busy machine may make the period 2 even then.
    assert chosen[:10] == FIRST_STEPS and 13 in chosen
    assert len(chosen) < 250


def test_start_steps_has_layers_in_each_step_and_then_sampling_goes_on(host, daemon, start_torch):
    program = start_torch(
        "sampled_layers", "trains_until_stopped", 0, env={"PROFD_LAYER_PERIOD": 10_000}
    )
    program.reached()
    for _ in range(3):
        trace = Trace(*host.profctl("start", "--steps", 4).stdout.split())
        assert numbers_with(trace, LAYER) == [0, 1, 2, 3]
    (host.root / "stop").touch()
    program.finish()
    last_calls = Trace(*daemon.dump()).ranges("Net")[-100:]
    assert {each["args"]["domain"] for each in last_calls} == {"without layers"}


def test_changing_it_in_a_running_job_causes_no_recompilation(host, daemon, start_torch):
    program = start_torch("sampled_layers", "partly_compiled", 20)
    compiled_frames = [program.reached()]
    layer_calls = []
    for period in 5, "auto", 10_000, 1:
        shown = host.profctl("config", "--job", "job", f"layer_period={period}").stdout
        assert shown.split() == ["layer_period", "=", '"auto"' if period == "auto" else str(period)]
        daemon.dump()
        program.go_on()
        compiled_frames.append(program.reached())
        trace = Trace(*daemon.dump())
        layer_calls.append(len(in_category(trace, "operator", NET[-2])))
    assert len(set(compiled_frames)) == 1 and int(compiled_frames[0]) > 0
    # The step that was open at each change keeps the earlier choice.
    assert 3 <= layer_calls[0] <= 6 and layer_calls[2] <= 1 and layer_calls[3] >= 19
