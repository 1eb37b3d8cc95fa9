"""Tables, `advise` and `diff` on jobs that recorded their layers in only some steps."""

import json

import pytest

from profd.evidence import WITHOUT_LAYERS
from tests.support.analysis import by_name, call_profctl
from tests.support.built_job import WAITING, BuiltJob, stack


def train(trainer, has_layers, layer_ms=4, recording_ms=0):
    """A step's work, of 40 ms. Recording the layers adds `recording_ms` to the model's own time."""
    with trainer.range("Net", "operator", parameters=40) as model:
        for number, ms in enumerate([4, layer_ms, 4, 4]):
            if has_layers:
                with trainer.range(f"Net.{number}", "operator", parameters=10):
                    trainer.spend(ms, stack(f"layer{number}"))
            else:
                trainer.spend(ms, stack(f"layer{number}"))
        trainer.spend(recording_ms * has_layers)
    model.domain = "" if has_layers else WITHOUT_LAYERS
    trainer.work("backward", "backward", 20)
    trainer.work("SGD.step", "optimizer", 4)


def record(root, steps=300, period=10, layer_ms=lambda number: 4, **how):
    job = BuiltJob(root)
    trainer = job.start()
    for _ in range(steps):
        with trainer.step() as number:
            every = period(number) if callable(period) else period
            train(trainer, number % every == 0, layer_ms(number), **how)
    return job.load()


def stats_by_name(host, root, *words):
    return by_name(json.loads(call_profctl(host, "stats", root, "--format=json", *words).stdout))


@pytest.mark.parametrize("view", ["name", "scope", "rank"])
def test_figures_for_each_step_are_those_of_a_job_with_all_its_layers(host, tmp_path, view):
    record(tmp_path, layer_ms=lambda _: 12)
    rows = stats_by_name(host, tmp_path, f"--by={view}")
    assert [rows[name]["per_step_ms"] for name in ("Net", "Net.0", "Net.1", "backward")] == (
        pytest.approx([24, 4, 12, 20], rel=0.02)
    )
    assert (rows["Net.1"]["count"], rows["Net.1"]["recorded"]) == (300, 30)
    assert rows["Net.1"]["p50_ms"] == pytest.approx(12, rel=0.03)
    assert rows["Net"]["self_ms"] < 0.01 * rows["Net"]["total_ms"]


@pytest.mark.parametrize("first_ms", [12, 3000])
def test_a_slow_first_step_is_not_multiplied(host, tmp_path, first_ms):
    record(tmp_path, layer_ms=lambda number: 0.1 if number else first_ms)
    rows = stats_by_name(host, tmp_path)
    assert rows["Net.1"]["total_ms"] == pytest.approx(first_ms + 299 * 0.1, rel=0.05)
    assert rows["Net.0"]["total_ms"] == pytest.approx(300 * 4, rel=0.05)


def test_a_stall_in_a_step_without_layers_is_not_put_on_them(host, tmp_path):
    record(tmp_path, layer_ms=lambda number: 20_000 if number == 77 else 4)
    rows = stats_by_name(host, tmp_path)
    assert rows["Net"]["self_ms"] == pytest.approx(20_000, rel=0.05)
    assert rows["Net.0"]["total_ms"] == pytest.approx(300 * 4, rel=0.05)


def test_a_step_with_costly_layers_is_no_slow_step(tmp_path):
    assert record(tmp_path, period=lambda n: 7 + n % 3, recording_ms=400).advise() == []


def test_a_slow_step_without_layers_is_found_however_costly_those_are(job):
    trainer = job.start()
    for _ in range(100):
        with trainer.step() as number:
            train(trainer, number % 50 == 0, recording_ms=2000)
            trainer.work("upload", "range", 3000 * (number == 75), stack("upload"), WAITING)
    assert [each["evidence"]["step"] for each in job.advise()] == [75]


def test_recording_layers_in_more_steps_is_no_slowdown(tmp_path):
    assert record(tmp_path, 600, lambda n: 10 if n < 300 else 1, recording_ms=15).advise() == []


def test_a_layer_that_becomes_slow_is_named(tmp_path):
    (finding,) = record(tmp_path, 600, layer_ms=lambda n: 4 if n < 300 else 30).advise()
    assert (finding["check"], finding["evidence"]["range"]) == ("slowdown", "Net.1")
    assert finding["where"].startswith("layer1 ")


@pytest.mark.parametrize("has_layers", [False, True])
def test_a_slow_step_is_blamed_on_its_own_cause_whichever_steps_had_layers(job, has_layers):
    trainer = job.start()
    for _ in range(200):
        with trainer.step() as number:
            train(trainer, (number == 105) == has_layers and number % 10 == 5)
            if number == 105:
                trainer.work("upload", "range", 2000, stack("upload"), WAITING)
    (finding,) = job.advise()
    assert (finding["check"], finding["evidence"]["range"]) == ("slow_step", "upload")


def changes(host, *runs):
    result = call_profctl(host, "diff", *runs, "--format=json")
    rows = json.loads(result.stdout)
    return result.stderr, {row["name"] for row in rows if row["verdict"] != "same"}


def test_diff_does_not_take_the_cost_of_layers_for_a_change(host, tmp_path):
    for name, period in ("a", 10), ("b", 1):
        record(tmp_path / name, period=period, recording_ms=6)
    opening, changed = changes(host, tmp_path / "a", tmp_path / "b")
    assert changed == set()
    assert "Layers were recorded in 10% of A's calls of a model, and 100% of B's." in opening


def test_diff_finds_a_slower_layer_among_sampled_ones(host, tmp_path):
    record(tmp_path / "a", period=10, recording_ms=1)
    record(tmp_path / "b", period=25, recording_ms=1, layer_ms=lambda _: 12)
    assert changes(host, tmp_path / "a", tmp_path / "b")[1] == {"step", "Net", "Net.1"}


def test_a_recording_in_which_no_step_has_layers_says_so_and_has_none_gone(host, tmp_path):
    record(tmp_path / "a")
    job = BuiltJob(tmp_path / "b")
    trainer = job.start()
    for _ in range(300):
        with trainer.step():
            train(trainer, has_layers=False)
    job.load()
    assert "none of these calls has them" in call_profctl(host, "stats", tmp_path / "b").stdout
    assert changes(host, tmp_path / "a", tmp_path / "b")[1] == set()
