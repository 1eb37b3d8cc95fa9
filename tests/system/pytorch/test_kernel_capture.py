"""`profctl start --steps N --kernels`, with the real torch.profiler on the simulator."""

import json
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.simgpu.machine import Machine
from tests.support.host import BIN, Host, until
from tests.support.paths import PROGRAMS, line_of
from tests.support.pytorch import in_category, start_cold
from tests.support.traces import Trace

pytestmark = pytest.mark.sim

BLOCK_MS = 4, 5, 6, 7, 8, 9  # of the program's usual model


class Training:
    def __init__(self, host, simulator, name, ranks=1, **variables):
        self.host, self.machine = host, Machine(simulator, host.root / "gpu", ranks)
        environment = self.machine.environment | {"SIMGPU_KERNEL_US": 2} | variables
        self.ranks = [
            start_cold(host, "pytorch/kernels", name, env=environment | {"RANK": rank})
            for rank in range(ranks)
        ]

    def capture(self, steps=3, code=0):
        for rank in self.ranks:
            rank.reached()
        return self.host.profctl("start", "--steps", steps, "--kernels", code=code)

    def finish(self):
        (self.host.root / "stop").touch()
        for rank in self.ranks:
            output, errors = rank.communicate(timeout=60)
            assert (rank.returncode, "done" in output) == (0, True), errors


@pytest.fixture
def capture(host, daemon, simulator):
    """Captures some steps of a program, which must then go on to a good end."""

    def run(name, steps=3, code=0, **options):
        training = Training(host, simulator, name, **options)
        result = training.capture(steps, code)
        training.finish()
        assert "with PyTorch" not in daemon.log
        result.paths = result.stdout.split()
        return result

    return run


@pytest.fixture(scope="module")
def counted(simulator):
    with closing(Host()) as host:
        host.daemon()
        training, truths = Training(host, simulator, "counted"), []
        for _ in range(2):
            training.ranks[0].reached()
            truths += training.machine.truth()
            training.ranks[0].go_on()
        result = training.capture(4)
        training.finish()
        before, after = truths
        yield SimpleNamespace(
            host=host,
            paths=result.stdout.split(),
            message=result.stderr,
            kernels=(after.kernels - before.kernels) // 10 * 4,
            compute_ms=(after.compute - before.compute) * 100 * 4,
        )


@pytest.mark.xdist_group("a capture of kernels")
class TestAgainstTheTruth:
    def test_every_kernel_is_there_with_its_time(self, counted):
        (gpu,) = counted.host.rows("stats", *counted.paths, "--by", "gpu")
        assert (gpu["steps"], gpu["count"]) == (4, counted.kernels)
        assert gpu["span_ms"] - gpu["idle_ms"] == pytest.approx(counted.compute_ms, rel=0.002)

    def test_the_files_have_only_those_steps(self, counted):
        assert len(in_category(Trace(*counted.paths), "step")) == 4

    def test_each_layer_has_its_kernels_time(self, counted):
        rows = counted.host.rows("stats", *counted.paths, "--by", "scope")
        times = {row["name"]: row["kernel_ms"] for row in rows if row["category"] != "gpu_time"}
        for number, ms in enumerate(BLOCK_MS):
            assert times[f"Sequential.{number}"] == pytest.approx(4 * ms, abs=0.2)
            assert times[f"Sequential.{number}.backward"] == pytest.approx(8 * ms, abs=0.3)
        assert times["backward"] == pytest.approx(8 * sum(BLOCK_MS), abs=2)
        assert 0 < times["SGD.step"] < 1

    def test_a_kernel_has_a_short_name_and_its_full_one(self, counted):
        top = counted.host.rows("stats", *counted.paths, "--by", "kernel")[0]
        assert (top["name"], top["count"]) == ("spin_kernel", 4 * 2 * len(BLOCK_MS))
        assert top["range"] == "Sequential.5.backward"
        assert top["full_name"].endswith("::spin_kernel(long)")

    def test_perfetto_draws_a_flow_to_each_kernel(self, counted):
        assert len(Trace(*counted.paths).flows()) == counted.kernels

    def test_it_says_what_the_capture_cost(self, counted):
        assert f"{counted.kernels} kernels and copies in steps" in counted.message
        assert "it paused for" in counted.message
        assert "10 to 20% slower" in counted.message

    def test_neither_the_job_nor_the_pause_is_a_finding(self, counted):
        assert counted.host.rows("advise", *counted.paths) == []
        assert counted.host.rows("advise") == []


def test_all_ranks_capture_the_same_steps(host, capture):
    paths = capture("healthy", ranks=2).paths
    query = "SELECT rank, list(DISTINCT step ORDER BY step) AS steps FROM kernels GROUP BY rank"
    one, other = host.rows("sql", query, *paths)
    assert len(one["steps"]) == 3
    assert one["steps"] == other["steps"]
    gpus = host.rows("stats", *paths, "--by", "gpu")
    assert [(each["device"], each["communication_ms"] > 0) for each in gpus] == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("launch_bound", "launch_bound"),
        ("starved", "input_bound"),
        ("reads_its_loss", "needless_sync"),
        ("expensive_layer", "expensive_operation"),
    ],
)
def test_kernels_explain_a_job(host, capture, name, check):
    # Three launch-bound steps take 20 ms, most of which one wait for a core could fill.
    steps = 30 if name == "launch_bound" else 3
    (finding,) = host.rows("advise", *capture(name, steps).paths)
    assert (finding["check"], finding["evidence"]["device"]) == (check, 0)
    if check == "needless_sync":
        number = line_of(PROGRAMS / "pytorch/kernels.py", "THE WAIT")
        assert f"kernels.py:{number}" in finding["where"]
    if check == "expensive_operation":
        assert finding["evidence"]["range"] == "Sequential.2"


def test_a_graphs_kernels_belong_to_its_replay(host, capture):
    (row,) = host.rows("stats", *capture("replayed").paths, "--by", "kernel")
    assert (row["range"], row["count"]) == ("CUDAGraph.replay", 3)


def test_a_capture_waits_for_that_of_a_graph(host, capture):
    assert capture("captures_a_graph_meanwhile").paths
    assert (host.root / "replayed").exists()


def test_a_capture_that_outgrows_the_ring_and_the_file_loses_nothing(host, simulator):
    daemon = host.daemon(max_file_size="1MB")
    training = Training(host, simulator, "launch_bound", PROFD_RING_SIZE="1MB")
    paths = training.capture(20).stdout.split()
    training.finish()
    assert len(paths) > 2
    query = "SELECT count(*) AS n, count(range) AS named FROM kernels GROUP BY step"
    steps = host.rows("sql", query, *paths)
    assert steps == [steps[0]] * 20
    assert steps[0]["named"] > 300
    assert daemon.status()["lost"] == {}


@pytest.mark.parametrize(
    ("name", "variables", "reason"),
    [
        ("profiles_all_along", {}, "it is running a profiler of its own"),
        ("healthy", {"CUDA_INJECTION64_PATH": "/nsys.so"}, "it runs under Nsight Systems"),
        ("healthy", {"SIMGPU_CUPTI": "taken"}, "another tool may be using CUPTI"),
        ("healthy", {"SIMGPU_CUPTI": "untimed"}, "were lost; CUPTI gave some kernels no time"),
        ("updates_in_backward", {}, "its optimizer runs within backward"),
        ("healthy", {"PROFD_PROFILE_OPS": 1}, "profile_ops is using"),
        ("profiler_breaks", {}, "the capture failed: ZeroDivisionError"),
        ("ends_meanwhile", {}, "the program ended first"),
    ],
)
def test_a_capture_that_goes_wrong_says_why_and_harms_no_job(capture, name, variables, reason):
    assert reason in capture(name, code=1, **variables).stderr


@pytest.mark.parametrize(
    ("name", "spins"), [("profiles_meanwhile", 12), ("profiles_on_another_thread", 1)]
)
def test_the_programs_own_profile_wins(host, capture, name, spins):
    assert "the program started a profiler of its own" in capture(name, code=1).stderr
    assert json.loads((host.root / "own.json").read_text()) == spins


def test_an_interrupted_capture_stops_and_another_can_follow(host, daemon, simulator):
    training = Training(host, simulator, "says_when_captured")
    training.ranks[0].reached()
    command = host.spawn(BIN / "profctl", "start", "--steps", 100, "--kernels")
    until((host.root / "capturing").exists)
    command.send_signal(signal.SIGINT)
    assert "interrupted" in command.communicate()[1]
    until((host.root / "released").exists)
    assert host.profctl("start", "--steps", 2, "--kernels").stdout
    training.finish()


def test_torch_profilers_own_trace_is_analysed_alike(host, daemon, simulator):
    Training(host, simulator, "profiles_once").finish()
    top = host.rows("stats", "torch.json", "--by", "kernel")[0]
    assert (top["name"], top["count"]) == ("spin_kernel", 12)
    assert top["total_ms"] == pytest.approx(3 * sum(BLOCK_MS), rel=0.002)
