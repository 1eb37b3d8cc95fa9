"""Steps that became slower for good: since when, by how much, and what grew."""

import pytest

from profd.events import TrackKind
from tests.support.analysis import call_profctl, only_finding
from tests.support.built_job import IN_A_WORKER, RUNNABLE, WAITING, library, stack
from tests.support.recording import SECOND


def log_metrics(trainer, ms):
    return lambda number: trainer.spend(ms, stack("log_metrics"), WAITING)


@pytest.mark.parametrize(("extra_ms", "slow_steps"), [(8.5, 200), (360, 20)])
def test_a_new_line_is_named_with_its_step_and_its_cost(job, extra_ms, slow_steps):
    trainer = job.start()
    trainer.run(150)
    trainer.run(slow_steps, log_metrics(trainer, extra_ms))
    finding = only_finding(job.advise(), "slowdown")
    evidence = finding["evidence"]
    assert finding["where"].startswith("log_metrics")
    assert (evidence["step"], evidence["gradual"]) == (150, False)
    assert evidence["change_percent"] == pytest.approx(100 * extra_ms / 40, rel=0.05)
    assert evidence["cost_s"] == pytest.approx(slow_steps * extra_ms / 1000, rel=0.05)


def test_a_slowdown_that_has_lasted_for_most_of_the_job_is_found_with_no_traces(job):
    trainer = job.start()
    trainer.run(300)
    trainer.run(1200, log_metrics(trainer, 20))
    finding = only_finding(job.advise(only_summaries=True), "slowdown")
    assert finding["where"].startswith("log_metrics")
    assert finding["evidence"]["step"] == pytest.approx(300, abs=4)


def test_a_gradual_one_is_called_so(job):
    trainer = job.start()
    trainer.run(400, lambda number: trainer.spend(number / 20, stack("sum_history")))
    finding = only_finding(job.advise(), "slowdown")
    assert finding["where"].startswith("sum_history")
    assert finding["evidence"]["gradual"]


def test_one_layer_that_got_slower_is_named(job):
    trainer = job.start()
    trainer.run(150)
    trainer.run(150, layer_ms=16)
    finding = only_finding(job.advise(), "slowdown")
    assert (finding["evidence"]["range"], finding["where"].split()[0]) == ("Net.1", "layer1")


def test_a_frameworks_line_is_named_if_the_users_is_in_every_stack(job):
    trainer, loop = job.start(), library("Trainer.train", "transformers/trainer.py")
    wrapper = library("deprecate.<locals>.wrapped_func", "transformers/deprecation.py")
    logging = stack(loop, wrapper, library("Trainer.log", "transformers/trainer.py", 90))
    for number in range(300):
        with trainer.step():
            trainer.spend(
                40, stack(loop, library("Trainer.training_step", "transformers/trainer.py"))
            )
            trainer.spend(20 * (number >= 150), logging, WAITING)
    where = only_finding(job.advise(), "slowdown")["where"]
    assert where.startswith("Trainer.log (")
    assert "under main (/job/train.py:3)" in where


def test_longer_inputs_are_the_cause_and_not_the_layers(job):
    trainer = job.start()
    trainer.set("input_tokens", 512)
    trainer.run(150)
    trainer.set("input_tokens", 768)
    trainer.run(150, slower=1.5)
    assert (
        "inputs had 768 tokens a step, against 512"
        in only_finding(job.advise(), "slowdown")["message"]
    )


@pytest.mark.parametrize(
    ("cause", "counters"),
    [("neighbour", {}), ("quota", {"cpu_throttled": 90, "cpu_limit": 0.5})],
)
def test_time_without_a_core_is_followed_to_what_had_the_core(job, cause, counters):
    trainer = job.start()
    trainer.set("cpus_allowed", 1)
    trainer.run(150)
    for name, value in counters.items():
        trainer.set(name, value)
    trainer.run(100, lambda _: trainer.spend(40, state=RUNNABLE))
    evidence = only_finding(job.advise(), "cpu_starved")["evidence"]
    assert (evidence["cause"], evidence["step"]) == (cause, 150)


def test_the_rank_that_got_slower_is_named_and_not_the_one_that_waits(job):
    ranks = job.start(rank=0), job.start(rank=1)
    for number in range(200):
        extra_ms = 30 * (number >= 100)
        for rank, trainer in enumerate(ranks):
            with trainer.step():
                trainer.train()
                trainer.spend(extra_ms * rank, stack("dump_debug"), WAITING)
                with trainer.range("all_reduce", "communication", TrackKind.OWN, sequence=number):
                    trainer.spend(1 + extra_ms * (1 - rank), stack("reduce"), WAITING)
    finding = only_finding(job.advise(), "straggler")
    assert (finding["evidence"]["rank"], finding["evidence"]["step"]) == (1, 100)
    assert finding["where"].startswith("dump_debug")


@pytest.mark.parametrize(("slower", "expected"), [(1.5, []), (3, ["slowdown"])])
def test_an_even_slowdown_on_a_cpu_counts_only_beyond_what_a_machine_does(job, slower, expected):
    trainer = job.start()
    trainer.run(150)
    trainer.run(150, slower=slower)
    findings = job.advise()
    assert [each["check"] for each in findings] == expected
    assert all("slower throughout" in each["message"] for each in findings)


def test_steps_that_get_faster_are_no_finding(job):
    trainer = job.start()
    trainer.run(100, log_metrics(trainer, 20))
    trainer.run(200)
    assert job.advise() == []


def test_a_new_line_on_the_cpu_is_found_in_steps_with_no_ranges(job):
    trainer = job.start()
    for number in range(120):
        with trainer.step():
            trainer.spend(100)
            trainer.spend(40 * (number >= 60), stack("checksum"))
    assert only_finding(job.advise(), "slowdown")["where"].startswith("checksum")


def test_a_few_stalls_at_uneven_gaps_are_not_planned_work(job):
    trainer = job.start()
    trainer.run(
        500, lambda n: trainer.spend(1000 * (n in (100, 251, 480)), stack("renew"), WAITING)
    )
    assert only_finding(job.advise(), "slow_step")["evidence"]["count"] == 3


def test_the_start_of_an_epoch_is_no_finding_and_hides_none(job):
    trainer = job.start()

    def pause(number):
        if number == 100:
            trainer.work("start DataLoader", "data", 1500, state=WAITING)
        trainer.spend(1000 * (number == 200), stack("renew"), WAITING)

    trainer.run(300, pause)
    evidence = only_finding(job.advise(), "slow_step")["evidence"]
    assert (evidence["step"], evidence["count"]) == (200, 1)


@pytest.mark.parametrize("fast_steps", [0, 100])
def test_a_wait_at_a_queue_is_followed_to_the_producer(job, host, fast_steps):
    trainer = job.start()
    producer = job.start(parent=trainer)
    trainer.run(fast_steps)
    trainer.run(100, lambda _: trainer.spend(50, stack(library("Queue.get", "queue.py")), WAITING))
    for _ in range(trainer.now // SECOND):
        producer.spend(1000, stack(IN_A_WORKER, "fetch"))
    assert only_finding(job.advise(), "input_bound")["where"].startswith("fetch")
    call_profctl(host, "advise", job.recording.root, "--fail-on=slowdown", code=int(fast_steps > 0))
