"""PyTorch's real NCCL process group, on the simulator."""

import sys

import pytest

import profd
from tests.simgpu.machine import Machine
from tests.support.host import until
from tests.support.pytorch import TORCHRUN, in_category, run_under_profctl

pytestmark = pytest.mark.sim


def of_rank(trace, rank, category, name=None):
    return in_category(trace, category, name, trace.pids[rank])


def waits_of_rank_0(trace):
    return of_rank(trace, 0, "gpu_time", "wait for communication")


@pytest.mark.parametrize(
    ("kind", "names", "overlapped_ms"),
    [
        ("blocking", ["all_reduce"], 0),
        ("asynchronous", ["all_reduce"], 50),
        ("future", ["all_reduce"], 0),
        ("functional", ["all_reduce"], 0),
        ("DTensor", ["all_reduce"], 0),
        ("message", ["recv"], 0),
        ("batch", ["send", "recv"], 0),
    ],
)
def test_a_call_lasts_from_when_the_gpu_reaches_it(run_on_gpu, kind, names, overlapped_ms):
    trace = run_on_gpu("nccl_rank", "rank_1_is_late_on_the_gpu", kind, ranks=2)
    calls = of_rank(trace, 0, "communication")[-len(names) :]
    assert [each["name"] for each in calls] == names
    for each in calls:
        assert each["dur"] / 1000 == pytest.approx(200, abs=5)
        assert each["args"]["queued_ms"] > 500
    waited = pytest.approx(200 - overlapped_ms, abs=5)
    assert sum(each["args"]["waited_ms"] for each in calls) == waited
    assert waits_of_rank_0(trace)[-1]["dur"] / 1000 == waited
    assert of_rank(trace, 1, "communication")[-1]["args"]["waited_ms"] < 5
    assert of_rank(trace, 0, "launch")[-1]["dur"] < 100_000
    assert trace.slices()
    assert trace.lost() == {}


def test_ddp_waits_once_for_its_buckets_and_once_for_its_buffers(run_on_gpu):
    waits = waits_of_rank_0(run_on_gpu("nccl_rank", "ddp_with_rank_1_late", ranks=2))
    assert [(each["args"]["call"], each["args"]["gpu_ms"]) for each in waits[-2:]] == [
        ("broadcast", pytest.approx(70, abs=5)),
        ("all_reduce", pytest.approx(200, abs=5)),
    ]


def test_calls_are_open_until_the_gpu_has_done_them_and_no_longer(daemon, start_on_gpu):
    early, late = start_on_gpu("nccl_rank", "rank_1_waits_for_the_test", ranks=2)
    assert early.reached() == "launched"
    late.reached()
    assert daemon.open_ranges() == ["all_reduce", "broadcast"]
    assert late.advance() == "launched"
    assert late.advance() == early.advance() == "idle"
    assert daemon.open_ranges() == []


def test_a_pipeline_that_deadlocks_is_a_hang(host, daemon, start_on_gpu):
    programs = start_on_gpu("nccl_rank", "pipeline_deadlock", ranks=2)
    for program in programs:
        program.reached()
    for program in programs:
        program.go_on()

    def findings():
        daemon.dump()
        return profd.load(host.output_dir).advise()

    (found,) = until(findings, pause=3)
    assert found["check"] == "hang"
    assert "the other end of `recv`" in found["message"]


@pytest.mark.parametrize("launcher", [TORCHRUN, [sys.executable]], ids=["torchrun", "spawn"])
def test_an_ordinary_ddp_job_gets_its_ranks_and_times_and_no_finding(host, simulator, launcher):
    program = host.copy_program("pytorch/ordinary_ddp_job")
    machine = Machine(simulator, host.root / "gpu", devices=2)
    within_sbatch = machine.environment | {"SIMGPU_KERNEL_US": 2000, "SLURM_PROCID": 0}
    trace = run_under_profctl(host, *launcher, program, env=within_sbatch)
    (path,) = trace.paths
    assert profd.load(path).advise() == []
    rows = host.rows("stats", path, "--by", "rank")
    step_rows = (row for row in rows if (row["category"], row["name"]) == ("gpu_time", "step"))
    assert {row["rank"]: row["count"] for row in step_rows} == {0: 40, 1: 40}
    truths, processes = machine.truth(), trace.processes()
    assert [processes[truth.pid]["rank"] for truth in truths] == [0, 1]
    for truth in truths:
        on_gpu = in_category(trace, "gpu_time", None, truth.pid)
        steps = [each for each in on_gpu if each["name"] == "step"]
        # A GPU also waits while DDP is set up, and after the last step.
        waits = [
            each
            for each in on_gpu
            if each["name"] in ("wait for CPU", "wait for communication")
            and any(0 <= each["ts"] - step["ts"] < step["dur"] for step in steps)
        ]
        computing_us = sum(each["dur"] for each in steps) - sum(each["dur"] for each in waits)
        assert len(steps) == 40
        assert computing_us / 1e6 == pytest.approx(truth.compute, rel=0.05)


def test_a_thread_whose_launch_queue_is_full_blocks_no_other(run_on_gpu):
    trace = run_on_gpu("nccl_rank", "full_launch_queue", ranks=2)
    assert len(of_rank(trace, 0, "gpu_time", "Sequential")) == 4500


def test_later_work_on_a_stream_that_once_communicated_is_no_communication(run_on_gpu):
    trace = run_on_gpu("nccl_rank", "side_stream_is_reused", ranks=2)
    assert len(of_rank(trace, 0, "gpu_time", "Net")) == 6
    assert [each["args"]["call"] for each in waits_of_rank_0(trace)].count("broadcast") <= 1


@pytest.mark.parametrize("collective", ["barrier", "all_reduce"])
def test_a_rank_that_is_late_on_the_cpu_is_not_blamed_on_its_gpu(host, run_on_gpu, collective):
    run_on_gpu("nccl_rank", "rank_1_is_late_on_the_cpu", collective, ranks=2)
    (found,) = profd.load(host.output_dir).advise()
    assert (found["check"], found["evidence"]["rank"]) == ("straggler", 1)
    assert "in `log`" in found["message"]
