"""Hangs and deaths: each is followed to its first cause, and the rest are its victims."""

import signal

import pytest

from profd.events import Ending, TrackKind
from tests.support.analysis import checks, only_finding
from tests.support.built_job import FETCH, IN_A_QUEUE, IN_A_WORKER, library, stack

OPEN = Ending.CONTINUES


@pytest.mark.parametrize("category", ["range", "gc"])
def test_a_finished_range_does_not_hide_a_hang(job, category):
    process = job.start()
    process.work("setup", category, 500)
    process.wait(80, stack("acquire"))
    finding = only_finding(job.advise(), "hang")
    assert finding["where"].startswith("acquire")
    assert finding["evidence"]["stuck_s"] == pytest.approx(80, rel=0.05)


def test_a_collection_is_no_progress(job):
    trainer = job.start()
    trainer.run(20)
    with trainer.step(OPEN):
        for _ in range(5):
            trainer.wait(2, stack(line=4))
            trainer.work("garbage collection", "gc", 1)
        trainer.wait(1, stack(line=4))
    assert only_finding(job.advise(), "hang")["evidence"]["stuck_s"] > 10


@pytest.mark.parametrize(("line", "expected"), [(4, ["hang"]), (5, [])])
def test_a_sleep_is_a_hang_only_within_the_training_loop(job, line, expected):
    trainer = job.start()
    trainer.run(20)
    with trainer.step(OPEN):
        trainer.wait(70, stack(line=line))
    assert checks(job.advise()) == expected


def test_a_long_evaluation_that_moves_is_no_hang(job):
    trainer = job.start()
    trainer.run(1000)
    with trainer.step(OPEN), trainer.range("evaluation", "evaluation", TrackKind.OWN, OPEN):
        for _ in range(10):
            trainer.work("Net", "operator", 1000)
    assert job.advise() == []


def test_with_a_launcher_the_child_is_named(job):
    launcher = job.start(name="launch.py")
    child = job.start(parent=launcher)
    idle = job.start(parent=child)
    launcher.wait(80, stack("monitor"))
    child.wait(launcher.now / 1e9, stack("connect"))
    idle.wait(launcher.now / 1e9, stack(IN_A_WORKER, IN_A_QUEUE))
    finding = only_finding(job.advise(), "hang")
    assert (finding["evidence"]["pid"], finding["where"].split()[0]) == (
        child.process.pid,
        "connect",
    )


def test_a_stuck_loader_is_followed_to_its_worker(job):
    trainer = job.start()
    idle, stuck = (job.start(parent=trainer, name=f"DataLoader worker {n}") for n in range(2))
    trainer.run(20, lambda _: trainer.work("wait for data", "data", 1))
    with trainer.step(OPEN), trainer.range("wait for data", "data", ending=OPEN):
        trainer.wait(10, stack(IN_A_QUEUE))
    idle.wait(11, stack(IN_A_WORKER, IN_A_QUEUE))
    for _ in range(10):
        stuck.work("load batch", "data", 10)
    with stuck.range("load batch", "data", ending=OPEN):
        stuck.wait(11, stack(IN_A_WORKER, FETCH, "read_record"))
    finding = only_finding(job.advise(), "hang")
    assert (finding["evidence"]["pid"], finding["where"].split()[0]) == (
        stuck.process.pid,
        "read_record",
    )


def wait_in(job, calls, group_size):
    for rank, call in enumerate(calls):
        trainer = job.start(rank=rank)
        for sequence in range(10):
            with trainer.range("all_reduce", "communication", TrackKind.OWN, sequence=sequence):
                trainer.spend(10)
        with trainer.range(
            call, "communication", TrackKind.OWN, OPEN, sequence=10, group_size=group_size
        ):
            trainer.wait(70, stack(f"call_{call}"))
    return only_finding(job.advise(), "hang")


def test_ranks_in_different_calls_are_named_with_both(job):
    finding = wait_in(job, ["all_reduce", "barrier"], 2)
    assert (
        "rank 1 (pid 101) called `barrier`, but train.py rank 0 (pid 100) called `all_reduce`"
        in finding["message"]
    )
    assert finding["where"].startswith("call_barrier")


@pytest.mark.parametrize("group_size", [2, 4])
def test_other_hosts_traces_are_asked_for_only_if_ranks_are_missing(job, group_size):
    suggestion = wait_in(job, ["all_reduce"] * 2, group_size)["suggestion"]
    assert ("other hosts" in suggestion) == (group_size == 4)


@pytest.mark.parametrize("how", [{"signal": signal.SIGKILL}, {"code": 3}])
def test_a_parent_that_waits_for_a_dead_child_is_its_victim(job, how):
    parent = job.start()
    child = job.start(parent=parent)
    parent.wait(80, stack(library("Pool.map", "multiprocessing/pool.py")))
    child.spend(2000, stack(IN_A_WORKER, "tokenize"))
    child.exit(**how)
    finding = only_finding(job.advise(), "crash")
    assert "tokenize" in finding["where"]
    assert "has waited for it" in finding["message"]
    assert finding["evidence"]["victims"] == [parent.process.pid]


def test_the_first_death_is_the_cause_and_a_different_error_stays_apart(job):
    launcher = job.start(name="torchrun")
    ranks = [job.start(rank=rank, parent=launcher) for rank in range(4)]
    errors = [
        ("RuntimeError", "Connection closed by peer"),
        ("ValueError", "label 7 is out of range"),
        ("ValueError", "label 12 is out of range"),
        ("ValueError", "the file is empty"),
    ]
    for number, (trainer, error) in enumerate(zip(ranks, errors, strict=True)):
        trainer.spend(1000 + 200 * number)
        trainer.raise_(*error, stack("check"))
    launcher.wait(3, stack("monitor"))
    launcher.raise_("ChildFailedError", "train.py FAILED", stack("monitor"))
    first, second = job.advise()
    assert (first["evidence"]["rank"], first["evidence"]["victims"]) == (1, [101, 100])
    assert "So did 1 other process" in first["message"]
    assert second["message"].endswith("the file is empty.")


def test_a_workers_exception_is_placed_by_its_own_traceback(job):
    trainer = job.start()
    trainer.spend(500)
    message = (
        "Caught KeyError in DataLoader worker process 0.\nOriginal Traceback (most recent call "
        'last):\n  File "/job/data.py", line 12, in parse\n    row["id"]\nKeyError: \'id\'\n'
    )
    trainer.raise_("KeyError", message, stack(line=2))
    assert only_finding(job.advise(), "crash")["where"] == "parse (/job/data.py:12)"


def test_a_lost_connection_to_a_server_is_a_cause_and_no_victim(job):
    ranks = job.start(rank=0), job.start(rank=1)
    ranks[0].spend(1000)
    ranks[0].raise_(
        "ConnectionResetError", "by peer", stack(library("read", "urllib3/response.py"))
    )
    ranks[1].spend(4000)
    ranks[1].raise_("DistBackendError", "NCCL communicator was aborted", stack("sync"))
    evidence = only_finding(job.advise(), "crash")["evidence"]
    assert (evidence["rank"], evidence["victims"]) == (0, [101])


def test_a_rank_that_evaluates_alone_has_not_hung(job):
    ranks = job.start(rank=0), job.start(rank=1)
    for trainer in ranks:
        for sequence in range(10):
            with trainer.range("all_reduce", "communication", TrackKind.OWN, sequence=sequence):
                trainer.spend(10)
    with ranks[0].range("evaluation", "evaluation", TrackKind.OWN, OPEN):
        for _ in range(20):
            ranks[0].work("Net", "operator", 1000)
    with ranks[1].range("all_reduce", "communication", TrackKind.OWN, OPEN, sequence=10):
        ranks[1].wait(20, stack("sync"))
    assert job.advise() == []


def test_a_thread_that_waits_for_a_dead_one_is_given_its_exception(job):
    trainer = job.start()
    trainer.run(20)
    location = {"function": "prefetch", "file": "/job/data.py", "line": 9}
    trainer.mark(
        "thread exception", "exception", error="ValueError", message="bad shard", **location
    )
    with trainer.step(Ending.UNFINISHED):
        trainer.wait(10, stack(library("Queue.get", "queue.py"), line=2))
    trainer.exit(signal=signal.SIGTERM)
    finding = only_finding(job.advise(), "hang")
    assert finding["where"] == "prefetch (/job/data.py:9)"
    assert "ValueError: bad shard" in finding["message"]
