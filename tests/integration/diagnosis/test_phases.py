"""Where a job's time went, and the phases that take too much of it."""

import re

import pytest

from profd.events import TrackKind
from tests.support.analysis import by_name, call_profctl, checks, only_finding
from tests.support.built_job import FETCH, IN_A_QUEUE, IN_A_WORKER, RUNNABLE, WAITING, stack
from tests.support.recording import MS, SECOND, Range, step


def every(period, work):
    return lambda number: number % period == period - 1 and work()


def evaluate(trainer, ms):
    with trainer.range("evaluation", "evaluation", TrackKind.OWN):
        trainer.work("wait for data", "data", ms / 2, stack("validate"), WAITING)
        trainer.work("Net", "operator", ms / 2, stack("validate"))


def save(trainer, ms):
    trainer.work("torch.save", "checkpoint", ms, stack("save_state"), WAITING)


def total_ms(traces, name):
    return sum(row["total_ms"] for row in traces.stats() if row["name"] == name)


class TestHealthyJob:
    """It starts for 2 s, evaluates and saves now and then, and saves once more at its end."""

    @pytest.fixture
    def traces(self, job):
        trainer = job.start()
        trainer.work("garbage collection", "gc", 2000)
        trainer.set("input_tokens", 400)
        for number in range(200):
            with trainer.step(samples=8):
                if number % 50 == 49:
                    evaluate(trainer, 500)
                    save(trainer, 400)
                trainer.train()
        save(trainer, 400)
        return job.load()

    def test_planned_work_is_no_finding(self, traces):
        assert traces.advise() == []

    def test_the_phases_add_up_to_its_wall_time(self, traces, job):
        rows = by_name(traces.stats("phase"))
        ranges = job.recording.ranges
        wall_ms = (max(each.end for each in ranges) - min(each.start for each in ranges)) / 1e6
        assert sum(row["total_ms"] for row in rows.values()) == pytest.approx(wall_ms, abs=50)
        assert sum(row["share"] for row in rows.values()) == pytest.approx(1, abs=1e-4)
        for phase, name in ("evaluation",) * 2, ("checkpoint", "torch.save"), ("backward",) * 2:
            assert rows[phase]["total_ms"] == pytest.approx(total_ms(traces, name))
        assert rows["startup"]["total_ms"] == pytest.approx(
            total_ms(traces, "garbage collection"), abs=1
        )
        assert (rows["gc"]["total_ms"], rows["data"]["total_ms"]) == (0, 0)

    def test_its_throughput_says_what_was_inferred(self, traces, job, host):
        last = call_profctl(host, "stats", job.recording.root, "--by=phase").stdout.splitlines()[-1]
        pattern = (
            r"200 steps of (\S+) ms .*; (\S+) samples/s, (\S+) tokens/s \(inferred from shapes\)"
        )
        figures = [float(each.replace(",", "")) for each in re.fullmatch(pattern, last).groups()]
        assert figures == pytest.approx([40, 200, 10_000], rel=0.02)
        (row,) = traces.sql("FROM steps WHERE step = 7")
        keys = "samples", "samples_inferred", "tokens", "tokens_inferred", "flops"
        assert [row[key] for key in keys] == [8, False, 400, True, None]


def test_costly_checkpoints_are_found_with_the_total_that_stats_gives(job):
    trainer = job.start()
    trainer.run(200, every(50, lambda: save(trainer, 1500)))
    traces = job.load()
    finding = only_finding(traces.advise(), "slow_step")
    assert finding["where"].startswith("save_state")
    row = by_name(traces.stats("phase"))["checkpoint"]
    assert finding["evidence"]["cost_s"] == pytest.approx(row["total_ms"] / 1000)
    assert finding["evidence"]["share"] == pytest.approx(row["share"], abs=0.001)


def test_a_rank_that_saves_for_all_is_no_straggler(job):
    ranks = job.start(rank=0), job.start(rank=1)
    for number in range(200):
        saving_ms = 600 * (number % 70 == 50)
        for rank, trainer in enumerate(ranks):
            with trainer.step():
                if saving_ms and not rank:
                    save(trainer, saving_ms)
                trainer.train()
                with trainer.range("all_reduce", "communication", TrackKind.OWN, sequence=number):
                    trainer.spend(1 + saving_ms * rank, state=WAITING)
    assert job.advise() == []


def test_ranks_that_are_slow_to_exit_are_no_peers_of_the_next_attempt(job):
    began = MS
    for delay_ms in 0, 60:
        for rank in range(3):
            trainer = job.start(rank=rank)
            trainer.begin_at(began)
            for number in range(50):
                with trainer.step():
                    trainer.train(layer_ms=4 + delay_ms * (rank == 2))
                    with trainer.range(
                        "all_reduce", "communication", TrackKind.OWN, sequence=number
                    ):
                        trainer.spend(1 + delay_ms * (rank != 2), state=WAITING)
            trainer.spend(200)
            trainer.exit(code=0)
        began = trainer.now - 100 * MS
    assert [(each["check"], each["evidence"]["rank"]) for each in job.advise()] == [
        ("straggler", 2)
    ]


@pytest.mark.parametrize(("period", "is_found"), [(20, True), (150, False)])
def test_collections_count_by_their_total(job, period, is_found):
    trainer = job.start()
    trainer.run(200, every(period, lambda: trainer.work("garbage collection", "gc", 600)))
    findings = job.advise()
    assert ["gc.freeze()" in each["suggestion"] for each in findings] == [True] * is_found


def test_a_slow_start_is_found_in_the_child_and_not_in_its_launcher(job):
    launcher = job.start(name="torchrun")
    trainer = job.start(rank=0, parent=launcher)
    launcher.wait(44, stack("monitor"))
    trainer.wait(40, stack("load_weights"))
    trainer.run(100)
    finding = only_finding(job.advise(), "slow_start")
    assert (finding["where"].split()[0], finding["evidence"]["rank"]) == ("load_weights", 0)


def test_a_slow_loader_is_followed_to_its_workers_line(job):
    trainer = job.start()
    worker = job.start(parent=trainer, name="DataLoader worker 0")
    trainer.run(50, lambda _: trainer.work("wait for data", "data", 60, stack(IN_A_QUEUE), WAITING))
    for _ in range(50):
        with worker.range("load batch", "data"):
            worker.spend(20, stack(IN_A_WORKER, FETCH, "read"))
            worker.spend(80, stack(IN_A_WORKER, FETCH, "tokenize"))
    traces = job.load()
    finding = only_finding(traces.advise(), "input_bound")
    assert finding["where"].startswith("tokenize")
    assert finding["evidence"]["waited_s"] == pytest.approx(
        total_ms(traces, "wait for data") / 1000
    )


def compile_(trainer, **args):
    trainer.work("compile forward", "compile", 200, stack("dynamo"))
    trainer.mark("compile forward", "compile", function="forward", **args)


def test_recompilation_is_named_with_its_reason_and_explains_the_memory(job):
    trainer = job.start()

    def recompile(number):
        compile_(trainer, reason="size mismatch at index 0")
        trainer.set("rss", 10**8 + number * 10**7)

    trainer.run(30, recompile)
    finding = only_finding(job.advise(), "recompilation")
    assert "compiled `forward` 30 times" in finding["message"]
    assert "size mismatch at index 0" in finding["message"]


@pytest.mark.parametrize("hits_limit", [False, True])
def test_a_few_compilations_are_a_finding_only_at_the_limit(job, hits_limit):
    trainer = job.start()
    trainer.run(40, lambda number: number % 10 == 0 and compile_(trainer))
    if hits_limit:
        trainer.mark("recompile limit", "compile", function="forward", limit=4)
    trainer.run(5)
    assert ["limit of 4" in each["message"] for each in job.advise()] == [True] * hits_limit


@pytest.mark.parametrize(("skipped", "expected"), [(range(12), []), (range(60, 100), [(60, 40)])])
def test_skipped_updates_are_found_but_for_a_scalers_first(job, skipped, expected):
    trainer = job.start()
    trainer.run(100, lambda n: n in skipped and trainer.mark("skipped update", "optimizer"))
    assert [(f["evidence"]["step"], f["evidence"]["skipped"]) for f in job.advise()] == expected


def test_too_many_threads_are_told_from_a_neighbour(job):
    trainer = job.start()
    trainer.run(100)
    job.recording.readings.clear()
    for name, value in {
        "cpu": 200,
        "run_queue_delay": 900,
        "cpus_allowed": 2,
        "threads": 33,
    }.items():
        trainer.set(name, value, at=1)
    finding = only_finding(job.advise(), "cpu_starved")
    assert (
        "too many threads for the 2 cores that it may use: this process has 33"
        in finding["message"]
    )


class TestMemory:
    def test_a_leak_has_its_rate_and_the_time_until_the_limit(self, job):
        trainer = job.start()
        trainer.set("memory_limit", 2e9)
        trainer.run(250, every(25, lambda: trainer.set("rss", 5e8 + trainer.steps * 1e6)))
        evidence = only_finding(job.advise(), "memory_growth")["evidence"]
        assert evidence["bytes_per_step"] == pytest.approx(1e6, rel=0.1)
        assert evidence["until_limit_s"] == pytest.approx(1250 * 0.04, rel=0.1)
        assert evidence["phase"] == "training"

    @pytest.mark.parametrize("late_by", [0, 3, 6])
    def test_a_short_jobs_leak_is_found_though_its_last_reading_is_late(self, job, late_by):
        trainer, read_in = job.start(), {0, 25, 50, 75, 100, 125, 150 + late_by}
        trainer.run(162, lambda step: step in read_in and trainer.set("rss", 5e8 + step * 1e6))
        assert checks(job.advise()) == ["memory_growth"]

    def test_a_leak_in_evaluation_is_put_there(self, job):
        trainer, kept = job.start(), [5e8]

        def maybe_evaluate(number):
            if number % 100 == 99:
                evaluate(trainer, 1000)
                kept[0] += 5e7
            if number % 25 == 24:
                trainer.set("rss", kept[0] + number)

        trainer.run(610, maybe_evaluate)
        assert only_finding(job.advise(), "memory_growth")["evidence"]["phase"] == "evaluation"

    def test_a_workers_copies_are_found_though_its_rss_is_flat(self, job):
        trainer = job.start()
        worker = job.start(parent=trainer, name="DataLoader worker 0")
        trainer.run(250)
        for second in range(10):
            worker.set("rss", 6e8)
            worker.set("private_memory", 2e7 * (second + 1))
            worker.wait(1, stack(IN_A_WORKER, IN_A_QUEUE))
        evidence = only_finding(job.advise(), "memory_growth")["evidence"]
        assert (evidence["pid"], evidence["counter"]) == (worker.process.pid, "private_memory")

    def test_a_reading_from_before_the_warm_up_is_no_growth(self, job):
        trainer = job.start()
        trainer.set("rss", 6.7e8)
        trainer.run(150, every(25, lambda: trainer.set("rss", 7.1e8 + trainer.steps * 1.5e5)))
        assert job.advise() == []

    def test_memory_that_levels_off_is_no_finding(self, job):
        trainer = job.start()
        trainer.run(250, every(25, lambda: trainer.set("rss", 5e8 + min(trainer.steps, 170) * 1e6)))
        assert job.advise() == []


class TestFailOn:
    @pytest.fixture
    def folder(self, job):
        trainer = job.start()
        trainer.run(40, lambda _: trainer.mark("skipped update", "optimizer"))
        job.load()
        return job.recording.root

    @pytest.mark.parametrize(
        ("checks", "code"), [("any", 1), ("hang,skipped_updates", 1), ("hang", 0)]
    )
    def test_it_sets_the_exit_code_and_still_prints(self, host, folder, checks, code):
        result = call_profctl(host, "advise", folder, "--fail-on", checks, code=code)
        assert result.stdout.startswith("skipped_updates")

    def test_an_unknown_check_is_refused_with_the_choices(self, host):
        errors = call_profctl(host, "advise", "--fail-on", "hung", code=2).stderr
        assert "there is no check 'hung'; choose from any, blocked_loop," in errors


def test_idle_helpers_come_last_in_the_view_by_code(job):
    trainer = job.start()
    for _ in range(3):
        job.start(parent=trainer).wait(4, stack(IN_A_WORKER, IN_A_QUEUE))
    trainer.run(100, lambda _: trainer.spend(5, state=RUNNABLE))
    traces = job.load()
    assert traces.stats("code")[0]["name"].endswith("autograd/__init__.py")
    assert traces.stats("code")[0]["runnable_ms"] > 0
    assert traces.stats("code", sort="self")[0]["name"].endswith("connection.py")


def test_a_window_that_cuts_a_job_has_no_start_up(job):
    trainer = job.start()
    for number in range(100):
        if number == 50:
            trainer.work("evaluate", "range", 50_000)
        trainer.work("step", "range", 100)
    job.load()
    traces = job.recording.load(since=10 * SECOND)
    rows = by_name(traces.stats("phase"))
    assert rows["startup"]["total_ms"] == 0
    assert rows["evaluation"]["total_ms"] == pytest.approx(45_000, rel=0.05)
    assert "slow_start" not in checks(traces.advise())


def test_concurrent_requests_do_not_multiply_a_servers_small_delays(job):
    server = job.start()
    server.set("cpu", 50)
    server.set("run_queue_delay", 2)
    for number in range(1000):
        start = 2 * MS + number * 20 * MS
        request = Range(
            server.process, "request", start, start + SECOND, track=TrackKind.TASK, task=number + 1
        )
        job.recording.ranges.append(request)
    server.wait(22, stack(IN_A_QUEUE))
    assert job.advise() == []


def test_a_checkpoint_on_a_gpu_is_not_charged_with_the_steps_that_were_queued(job):
    """The CPU is 2 s ahead when it begins to save, and the writing takes 1 s."""
    process = job.start().process
    job.recording.ranges += (
        step(process, 0, MS, SECOND),
        step(process, 1, SECOND + 1, 5 * SECOND),
        Range(process, "torch.save", SECOND + 2, 4 * SECOND, "checkpoint"),
        Range(
            process, "step", 2 * MS, 3 * SECOND, "gpu_time", tid=9, args={"step": 0, "dry_ms": 0}
        ),
    )
    rows = by_name(job.recording.write([6 * SECOND]).load().stats("phase"))
    assert rows["checkpoint"]["total_ms"] == 1000


def test_a_last_step_that_holds_the_shutdown_does_not_lower_the_throughput(job, host):
    trainer = job.start()
    for number in range(51):
        with trainer.step(samples=100):
            trainer.spend(15_000 if number == 50 else 200)
    job.load()
    output = call_profctl(host, "stats", job.recording.root, "--by=phase").stdout
    assert float(re.search(r"(\S+) samples/s", output)[1]) == pytest.approx(500, rel=0.02)
