"""The profile_* flags take effect in a job that is running, and in that job alone."""

from importlib.metadata import version

import pytest

from tests.support.host import until
from tests.support.pytorch import in_category
from tests.support.requirements import require
from tests.support.traces import Trace

CATEGORIES = {
    "profile_layers": {"operator"},
    "profile_api": {"backward", "optimizer", "step"},
    "profile_communication": {"communication"},
    "profile_memory": {"memory"},
}
EVERY_CATEGORY = set().union(*CATEGORIES.values())


def is_cpu_build():
    return version("torch").endswith("+cpu")


@pytest.fixture
def jobs(start_torch):
    """Two programs that stand between steps, of the jobs "changed" and "other"."""
    programs = [start_torch("every_category", job=job) for job in ("changed", "other")]
    for program in programs:
        program.reached()
    return programs


def categories_of_next_step(daemon, programs):
    """Lets each program run one step, and returns the categories that each recorded."""

    def dump():
        until(lambda: "all_reduce" not in daemon.open_ranges(), "the collectives to end")
        return daemon.dump()

    dump()
    for program in programs:
        program.advance()
    trace = Trace(*dump())
    events = trace.ranges() + trace.marks()
    occasional = {"gc", "sampler", "inputs"}
    return [
        {event["cat"] for event in events if event["pid"] == program.pid} - occasional
        for program in programs
    ]


def test_each_flag_turns_its_categories_off_and_on_in_one_job(host, daemon, jobs):
    def categories_after_change():
        categories_of_next_step(daemon, jobs)  # the step that was open keeps the earlier flags
        return categories_of_next_step(daemon, jobs)

    assert categories_of_next_step(daemon, jobs) == [EVERY_CATEGORY] * 2
    for flag, categories in CATEGORIES.items():
        host.profctl("config", "--job", "changed", f"{flag}=false")
        assert categories_after_change() == [EVERY_CATEGORY - categories, EVERY_CATEGORY], flag
        host.profctl("config", "--job", "changed", f"{flag}=true")
    assert categories_after_change() == [EVERY_CATEGORY] * 2


def test_profile_ops_warns_on_a_build_without_nvtx_and_the_job_goes_on(host, daemon, jobs):
    host.profctl("config", "--job", "changed", "profile_ops=true")
    for categories in categories_of_next_step(daemon, jobs):
        assert categories >= EVERY_CATEGORY
    if is_cpu_build():
        changed, other = jobs
        warnings = {client["pid"]: client["warnings"] for client in daemon.status()["clients"]}
        assert "is built without NVTX" in warnings[changed.pid][0]
        assert not warnings[other.pid]


@pytest.mark.cuda_build
def test_profile_ops_records_operators_except_under_torch_profiler(host, daemon, start_torch):
    require(not is_cpu_build(), "a CUDA build of PyTorch")
    program = start_torch("sometimes_profiled", cold=True)  # NVTX loads profd's library itself
    program.reached()

    def record_next_part():
        daemon.dump()
        program.advance()
        return Trace(*daemon.dump())

    def products(trace):
        return trace.ranges("Net.layers.0.fc1.aten::linear.aten::addmm")

    host.profctl("config", "--job", "job", "profile_ops=true")
    trace = record_next_part()
    first, _ = products(trace)
    assert {"seq", "op_id"} <= first["args"].keys()
    assert first["args"]["op"] == "aten::addmm"
    assert len(trace.ranges("Net.layers.0.fc1.backward.AddmmBackward0")) == 2
    assert {each["ph"] for each in in_category(trace, "operator")} == {"X"}
    assert trace.slices()
    assert trace.lost() == {}

    assert products(record_next_part()) == []  # this part runs under torch.profiler
    assert len(products(record_next_part())) == 1
    host.profctl("config", "--job", "job", "profile_ops=false")
    assert products(record_next_part()) == []
