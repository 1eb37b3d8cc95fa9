"""The figures and findings that come from kernels, on small traces in torch.profiler's form."""

import pytest

import profd
from profd.kernel_names import short_name
from tests.support.analysis import by_name
from tests.support.torch_trace import AUTOGRAD_TID, EPOCH, PID, TorchTrace

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


@pytest.fixture
def load(tmp_path):
    return lambda trace: profd.load(trace.save(tmp_path / "trace.json"))


@pytest.fixture(scope="module")
def two_streams(tmp_path_factory):
    """Stream 7 runs 10-110, 120-220, 400-500, 1032-1132 and a copy; stream 20 runs 200-300."""
    trace = TorchTrace()
    trace.launch("void at::gemm<float>(float*)", 100, "aten::mm")
    trace.launch("void at::gemm<float>(float*)", 100, "aten::mm", after=120)
    trace.launch("ncclKernel_AllReduce", 100, "nccl:all_reduce", stream=20, after=200)
    trace.launch("add", 100, after=400)
    trace.work("logging", 980)
    trace.launch("add", 100)
    trace.launch("Memcpy DtoD", 8, "aten::copy_", category="gpu_memcpy")
    return profd.load(trace.save(tmp_path_factory.mktemp("kernels") / "trace.json"))


def test_a_gpus_figures_are_of_unions(two_streams):
    (gpu,) = two_streams.stats("gpu")
    keys = "span_ms", "idle_ms", "compute_ms", "communication_ms", "exposed_ms", "overlap_percent"
    assert [gpu[key] for key in keys] == [1.13, 0.642, 0.4, 0.1, 0.08, 20]


def test_each_gap_on_a_stream_is_of_one_kind(two_streams):
    (gpu,) = two_streams.stats("gpu")
    keys = "stream", "host_wait_ms", "kernel_wait_ms", "other_wait_ms"
    assert [gpu[key] for key in keys] == [7, 0.532, 0.01, 0.18]


def test_the_longest_gaps_say_what_the_cpu_was_doing(two_streams):
    host, stream, _ = two_streams.stats("gpu")[0]["longest_gaps"]
    assert host["doing"] == "the CPU was in `logging`; then `aten::add` launched work"
    assert "had been launched" in stream["doing"]


def test_a_kernels_row_has_its_launcher_and_both_names(two_streams):
    row = by_name(two_streams.stats("kernel"))["gemm<float>"]
    assert (row["count"], row["total_ms"], row["range"]) == (2, 0.2, "aten::mm")
    assert row["full_name"] == "void at::gemm<float>(float*)"


def test_sql_has_a_row_for_each_record(two_streams):
    rows = two_streams.sql("SELECT kind, stream, range, launch_ns, time_ns FROM kernels")
    assert [row["kind"] for row in rows] == [
        *("compute", "compute", "communication", "compute", "compute", "memcpy")
    ]
    assert list(rows[2].values())[1:] == [
        *(20, "nccl:all_reduce", (EPOCH + 21) * 1000, (EPOCH + 200) * 1000)
    ]


def test_kernels_are_no_ones_time_on_the_cpu(two_streams):
    assert {row["category"] for row in two_streams.stats("scope")}.isdisjoint({"kernel"})
    assert by_name(two_streams.stats())["aten::mm"]["total_ms"] == 0.02


def test_a_window_cuts_the_figures(tmp_path):
    trace = TorchTrace()
    trace.launch("k", 1000)
    path = trace.save(tmp_path / "trace.json")
    (gpu,) = profd.load(path, until=f"{(EPOCH + 510) / 1e6:.6f}").stats("gpu")
    assert gpu["compute_ms"] == 0.5


def test_records_with_no_launch_or_that_overlap_count(load):
    trace = TorchTrace()
    trace.launch("k", 100)
    trace.add("kernel", "k", 60, 100, 0, 7, device=0, stream=7, correlation=99)
    (gpu,) = (traces := load(trace)).stats("gpu")
    assert (gpu["count"], gpu["compute_ms"]) == (2, 0.15)
    assert traces.sql("SELECT count(launch_ns) AS n FROM kernels") == [{"n": 1}]


def test_autograds_kernels_count_for_the_range_that_waits_for_them(load):
    def step(trace):
        with trace.range("forward"):
            trace.launch("k", 100)
        with trace.range("backward"):
            trace.tid = AUTOGRAD_TID
            with trace.range("autograd::engine::evaluate_function: AddBackward0", "cpu_op"):
                trace.launch("k", 200)
            trace.tid = PID

    rows = by_name(load(TorchTrace().steps(step)).stats("scope"))
    assert [rows[name]["kernel_ms"] for name in ("step", "forward", "backward")] == [1.2, 0.4, 0.8]
    assert rows["backward"]["kernel_self_ms"] == 0


def healthy(trace):
    trace.layers(500)
    trace.item()


def loads_while_the_gpu_works(trace):
    trace.layers(500)
    trace.work(LOADER, 15_000)
    trace.item()


def overlaps_its_communication(trace):
    trace.launch("ncclKernel_AllReduce", 15_000, "nccl:all_reduce", stream=20)
    healthy(trace)


def mostly_multiplies_matrices(trace):
    trace.launch("ampere_sgemm_128x128_nn", 90_000, "aten::mm")
    healthy(trace)


def starved(trace):
    trace.work(LOADER, 20_000)
    healthy(trace)


def launch_bound(trace):
    for _ in range(40):
        trace.launch("k", 4)
        trace.now += 10
    trace.item()


def waits_needlessly(trace):
    healthy(trace)
    trace.work("logging", 10_000)


def computes_on_the_cpu(trace):
    trace.layers(5)
    trace.work("matching", 10_000)


def exposes_its_communication(trace):
    end = trace.launch("ncclKernel_AllReduce", 20_000, "nccl:all_reduce", 20, trace.layers(500))
    trace.launch("update", 10, after=end)
    trace.item()


def sorts(trace):
    trace.launch("radix_sort", 90_000, "aten::sort")
    healthy(trace)


@pytest.mark.parametrize(
    "step",
    [healthy, loads_while_the_gpu_works, overlaps_its_communication, mostly_multiplies_matrices],
)
def test_a_healthy_job_has_no_finding(load, step):
    assert load(TorchTrace().steps(step)).advise() == []


@pytest.mark.parametrize(
    ("step", "check", "share", "words"),
    [
        (starved, "input_bound", 3 / 7, LOADER),
        (launch_bound, "launch_bound", 0.8, "gaps under 1 ms"),
        (waits_needlessly, "needless_sync", 3 / 11, "aten::item"),
        (computes_on_the_cpu, "gpu_idle", 30 / 31.6, "`matching`"),
        (exposes_its_communication, "communication", 0.5, "ncclKernel_AllReduce"),
        (sorts, "expensive_operation", 9 / 11, "`aten::sort`"),
    ],
)
def test_each_fault_is_one_finding(load, step, check, share, words):
    (finding,) = load(TorchTrace().steps(step)).advise()
    assert finding["check"] == check
    assert finding["evidence"]["share"] == pytest.approx(share, abs=0.02)
    assert words in finding["message"] + finding["where"]


def test_a_wait_for_a_late_rank_is_not_blamed_on_the_network(tmp_path):
    TorchTrace(rank=0).steps(exposes_its_communication).save(tmp_path / "0.json")
    TorchTrace(rank=1).steps(healthy).save(tmp_path / "1.json")
    traces = profd.load(tmp_path)
    assert [row["rank"] for row in traces.stats("gpu")] == [0, 1]
    assert "communication" not in [each["check"] for each in traces.advise()]


def test_a_cpu_that_runs_ahead_and_then_waits_has_no_slow_step(load):
    numbers = iter(range(60))

    def step(trace):
        trace.layers(2000)
        if next(numbers) in (17, 40, 59):
            trace.item()

    assert load(TorchTrace().steps(step, 60)).advise() == []


def test_a_few_steps_with_no_gpu_can_be_input_bound(load):
    def step(trace):
        trace.work(LOADER, 4000)
        trace.work("model", 6000)

    traces = load(TorchTrace().steps(step, 3))
    assert [row["name"] for row in traces.stats("step", sort="name")] == [
        f"ProfilerStep#{number}" for number in (10, 11, 12)
    ]
    (finding,) = traces.advise()
    assert (finding["check"], round(finding["evidence"]["share"], 2)) == ("input_bound", 0.4)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("ampere_sgemm_32x32", "ampere_sgemm_32x32"),
        ("at::cuda::(anonymous namespace)::spin(long)", "spin"),
        ("void a::b::kernel<4, a::Add<float> >(int, a::Add<float>)", "kernel<4, Add<float>>"),
        ("(odd)", "(odd)"),
    ],
)
def test_a_short_name_drops_namespaces_and_parameters(name, short):
    assert short_name(name) == short


@pytest.mark.parametrize("form", ["k<" + "x" * 5000 + "%d>", "k<f()::{lambda()#%d}>(int)"])
def test_names_that_differ_in_what_is_cut_stay_apart(form):
    one, other = short_name(form % 1), short_name(form % 2)
    assert one != other
    assert len(one) < 120


@pytest.mark.parametrize(("length", "checks"), [(10, ["gpu_idle"]), (0, [])])
def test_kernels_with_no_launches_are_judged_as_far_as_they_can_be(load, length, checks):
    trace = TorchTrace()
    for number in range(200):
        trace.add("kernel", f"k{number % 8}", 100 * number, length, 0, 7, device=0, stream=7)
    assert [each["check"] for each in load(trace).advise()] == checks


def test_a_kernel_with_an_odd_arg_is_left_out_with_a_warning(load, caplog):
    trace = TorchTrace()
    trace.launch("k", 10)
    trace.add("kernel", "odd", 50, 10, 0, 7, device=0, stream=7, correlation=2**64)
    assert [row["name"] for row in load(trace).stats("kernel")] == ["k"]
    assert "left out a kernel" in caplog.text
