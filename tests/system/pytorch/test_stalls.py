"""Ranges for what holds a training loop up: loading data, garbage collection and the GPU."""

import sys
from contextlib import closing

import pytest

from tests.support.host import Host
from tests.support.pytorch import count_in_steps, inside, run_under_profctl


@pytest.fixture(scope="module")
def loading():
    """It runs under the real profctl, since a spawned worker must be instrumented as it starts."""
    with closing(Host()) as host:
        yield run_under_profctl(host, sys.executable, host.copy_program("pytorch/data_workers"))


def worker_names(trace):
    """By pid."""
    names = {pid: process["name"] for pid, process in trace.processes().items()}
    return {pid: name for pid, name in names.items() if name.startswith("DataLoader")}


@pytest.mark.xdist_group("torch data workers")
class TestDataWorkers:
    def test_forked_and_spawned_workers_are_named(self, loading):
        names = sorted(worker_names(loading).values())
        assert names == [f"DataLoader worker {n}" for n in (0, 0, 1)]

    def test_workers_have_a_range_for_each_batch(self, loading):
        batches = loading.ranges("load batch")
        assert len(batches) == 8
        assert {each["pid"] for each in batches} == worker_names(loading).keys()

    def test_the_loop_has_a_range_for_each_start_and_each_wait(self, loading):
        assert len(loading.ranges("start DataLoader")) == 2
        assert len(loading.ranges("wait for data")) == 8 + 2  # one more finds each epoch's end

    def test_the_end_of_an_epoch_is_no_error(self, loading):
        assert {each["args"].get("error") for each in loading.ranges("wait for data")} == {None}

    def test_two_optimizers_make_one_step_of_each_batch(self, loading):
        # The second optimizer is not known until it has stepped.
        assert count_in_steps(loading, "SGD.step") == [1, 1] + [2] * 7


def test_a_garbage_collection_is_a_range(run_torch):
    trace = run_torch("stalls")
    assert [each["args"]["generation"] for each in inside(trace, trace.one("collects"))] == [2]


def test_collections_during_imports_are_left_out_until_the_first_step(run_torch):
    trace = run_torch("stalls")
    assert inside(trace, trace.one("imports at start-up")) == []
    collections = inside(trace, trace.one("imports in a step"))
    assert 2 in [each["args"]["generation"] for each in collections]


def test_cuda_synchronize_is_a_range(run_torch):
    assert run_torch("stalls").one("cuda.synchronize")["cat"] == "synchronize"


def test_a_worker_that_crashes_leaves_its_stack(host):
    trace = run_under_profctl(host, sys.executable, host.copy_program("pytorch/worker_crashes"))
    (mark,) = trace.marks("fatal signal")
    assert "decode_image" in str(mark["args"]["traceback"])
