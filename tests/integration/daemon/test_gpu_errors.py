"""NVML calls that fail or hang, and the lifecycle of the poller process that makes them."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from tests.support.gpu_counters import (
    counters,
    counters_with_gaps,
    gpu_pid,
    poller_of,
    start_gpu_daemon,
    wait_for_counters,
)
from tests.support.host import Host, until
from tests.support.nvml import ALL, Driver
from tests.support.processes import has_ended
from tests.support.traces import Trace

ERRORS_OF_ONE_CALL = [
    "NOT_SUPPORTED",
    "NO_PERMISSION",
    "FUNCTION_NOT_FOUND",
    "ARGUMENT_VERSION_MISMATCH",
    "DEPRECATED",
    "INVALID_ARGUMENT",
    "UNKNOWN",
]
ERRORS_OF_A_FAILED_GPU = [
    "GPU_IS_LOST",
    "RESET_REQUIRED",
    "INSUFFICIENT_POWER",
    "IRQ_ISSUE",
    "CORRUPTED_INFOROM",
]


def code_of(error):
    return getattr(pynvml, f"NVML_ERROR_{error}")


@contextmanager
def polling(standin, gpu_count):
    """A daemon on a host of its own that has read the power of each GPU."""
    with closing(Host()) as host:
        driver = Driver(standin, host.root / "nvml.script")
        daemon = start_gpu_daemon(host, driver, ("count", ALL, gpu_count))
        for index in range(gpu_count):
            wait_for_counters(daemon, "power", index=index)
        yield SimpleNamespace(host=host, driver=driver, daemon=daemon)


@pytest.fixture(scope="module")
def failing_calls(standin):
    """Reading power fails with another error on each GPU, but for the last, which is healthy."""
    healthy = len(ERRORS_OF_ONE_CALL)
    with polling(standin, healthy + 1) as run:
        errors = [("error:PowerUsage", n, code_of(e)) for n, e in enumerate(ERRORS_OF_ONE_CALL)]
        run.driver.play(*errors, ("utilization", ALL, 5))

        def has_taken_effect():
            failing = [counters(run.daemon, index) for index in range(healthy)]
            return all("power" not in each and each["utilization"] == 5 for each in failing)

        until(has_taken_effect, pause=0.05)
        healthy_counters = counters(run.daemon, healthy)
        trace = Trace(*run.daemon.dump())
    return SimpleNamespace(trace=trace, healthy=healthy, healthy_counters=healthy_counters)


@pytest.mark.xdist_group("gpu_failing_calls")
class TestAFailingCall:
    @pytest.mark.parametrize("error", ERRORS_OF_ONE_CALL)
    def test_it_leaves_a_gap_only_in_its_own_counter(self, failing_calls, error):
        trace = failing_calls.trace
        pid = gpu_pid(trace, ERRORS_OF_ONE_CALL.index(error))
        assert trace.counter("power", pid) == [312.5]
        assert counters_with_gaps(trace, pid) == {"power"}

    def test_other_gpus_are_unaffected(self, failing_calls):
        trace = failing_calls.trace
        assert failing_calls.healthy_counters["power"] == 312.5
        assert counters_with_gaps(trace, gpu_pid(trace, failing_calls.healthy)) == set()


def test_a_counter_returns_after_a_transient_failure(host, driver):
    daemon = start_gpu_daemon(host, driver, ("error:PowerUsage", 0, code_of("UNKNOWN")))
    assert "power" not in wait_for_counters(daemon, "utilization")
    driver.play()
    wait_for_counters(daemon, "power")


@pytest.fixture(scope="class")
def two_gpus(standin):
    with polling(standin, 2) as run:
        yield run


@pytest.mark.xdist_group("gpu_no_new_data")
class TestErrorsThatMeanNoNewData:
    @pytest.mark.parametrize("error", ["NOT_FOUND", "NO_DATA", "TIMEOUT", "INSUFFICIENT_SIZE"])
    def test_they_leave_no_gap(self, two_gpus, error):
        code = code_of(error)
        calls = ("PowerUsage", "ComputeRunningProcesses", "EventSetWait")
        # None of those calls is made less often than the temperature is read.
        errors = [(f"error:{call}", ALL, code) for call in calls]
        two_gpus.driver.play(*errors, ("temperature", 0, code))
        until(lambda: counters(two_gpus.daemon)["temperature"] == code, pause=0.05)
        trace = Trace(*two_gpus.daemon.dump())
        assert trace.counter("power") == [312.5, 312.5]
        assert counters_with_gaps(trace) == set()


@pytest.fixture(scope="module")
def failed_gpus(standin):
    """Every call fails with another error on each GPU, but for the last, which is healthy."""
    healthy = len(ERRORS_OF_A_FAILED_GPU)
    with polling(standin, healthy + 1) as run:
        errors = [("error:*", n, code_of(e)) for n, e in enumerate(ERRORS_OF_A_FAILED_GPU)]
        run.driver.play(*errors)
        until(lambda: not any(counters(run.daemon, index) for index in range(healthy)))
        run.driver.play(*errors, ("utilization", healthy, 5))
        until(lambda: counters(run.daemon, healthy)["utilization"] == 5)
        status = run.host.profctl("status").stdout
        return SimpleNamespace(trace=Trace(*run.daemon.dump()), healthy=healthy, status=status)


@pytest.mark.xdist_group("gpu_failed")
class TestAFailedGpu:
    @pytest.mark.parametrize("error", ERRORS_OF_A_FAILED_GPU)
    def test_status_and_the_trace_report_it(self, failed_gpus, error):
        trace = failed_gpus.trace
        index = ERRORS_OF_A_FAILED_GPU.index(error)
        pid = gpu_pid(trace, index)
        assert f"GPU {index}: NVML error {code_of(error)}" in failed_gpus.status
        assert [mark["pid"] for mark in trace.marks("GPU failed")].count(pid) == 1
        assert counters_with_gaps(trace, pid) >= {"power", "utilization"}

    def test_other_gpus_are_still_polled(self, failed_gpus):
        trace = failed_gpus.trace
        assert trace.counter("utilization", gpu_pid(trace, failed_gpus.healthy)) == [87, 5]
        assert len(trace.marks("GPU failed")) == len(ERRORS_OF_A_FAILED_GPU)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (("error:Init", ALL, code_of("DRIVER_NOT_LOADED")), "the NVIDIA driver is not loaded"),
        (("error:Init", ALL, code_of("LIBRARY_NOT_FOUND")), "no NVIDIA driver"),
        (("error:Init", ALL, code_of("LIB_RM_VERSION_MISMATCH")), "a reboot usually fixes that"),
        (("error:Init", ALL, 28), "NVML error 28"),
        (("count", ALL, 0), "reports no GPU"),
    ],
    ids=["not loaded", "no library", "version mismatch", "other error", "no GPU"],
)
def test_a_driver_that_does_not_work_is_reported_once_and_retried(host, driver, rule, reason):
    daemon = start_gpu_daemon(host, driver, rule)
    until(lambda: reason in daemon.status()["gpu_problem"], pause=0.05)
    trace = Trace(*daemon.dump())
    assert trace.counter("memory_total")  # the host's
    assert not any(event.get("cat") == "gpu" for event in trace.events)
    driver.play()
    wait_for_counters(daemon, "utilization")
    assert daemon.log.count(reason) == 1


def test_a_gpu_without_permission_is_left_out(host, driver):
    daemon = start_gpu_daemon(host, driver, ("error:HandleByIndex", 0, code_of("NO_PERMISSION")))
    wait_for_counters(daemon, "utilization", index=1)
    assert "GPU 0 is left out: no permission" in daemon.status()["gpu_problem"]


@pytest.mark.parametrize("error", ["UNINITIALIZED", "UNKNOWN", "INVALID_ARGUMENT"])
def test_after_a_driver_reload_gpus_are_matched_by_uuid(host, driver, error):
    daemon = start_gpu_daemon(host, driver, ("utilization", 1, 11))
    wait_for_counters(daemon, "utilization", index=1)
    poller = poller_of(daemon)
    driver.play(("error:*", ALL, code_of(error)))
    until(lambda: not counters(daemon) and not poller.is_running(), pause=0.1)

    swapped = [("serial", 0, 1), ("serial", 1, 0)]
    driver.play(*swapped, ("utilization", 0, 22))
    until(lambda: counters(daemon).get("utilization") == 22, pause=0.1)
    trace = Trace(*daemon.dump())
    assert trace.counter("utilization", gpu_pid(trace, 1)) == [11, 22]


@pytest.mark.long  # the daemon waits 5 s for an answer, and 2 s for the poller to exit
def test_a_call_that_never_returns_blocks_nothing_else(host, driver):
    daemon = start_gpu_daemon(host, driver)
    wait_for_counters(daemon, "utilization")
    driver.play(("hang:UtilizationRates", 1, 1))
    until(lambda: "the driver may be hung" in (daemon.status()["gpu_problem"] or ""), pause=0.1)

    host.start("daemon/one_range", "x").finish()
    trace = Trace(*daemon.dump())
    assert trace.names() == ["x"]
    assert "utilization" in counters_with_gaps(trace)
    assert len(psutil.Process(daemon.process.pid).children()) <= 1
    driver.play()
    wait_for_counters(daemon, "utilization")


def test_a_period_of_zero_releases_the_gpus(host, driver):
    daemon = start_gpu_daemon(host, driver)
    wait_for_counters(daemon, "utilization")
    daemon.configure(gpu_period=0)
    until(lambda: not psutil.Process(daemon.process.pid).children() and not daemon.status()["gpus"])
    assert "utilization" in counters_with_gaps(Trace(*daemon.dump()))
    daemon.configure(gpu_period="50ms")
    wait_for_counters(daemon, "utilization")


def test_the_poller_exits_when_the_daemon_is_killed(host, driver):
    daemon = start_gpu_daemon(host, driver)
    wait_for_counters(daemon, "utilization")
    poller = poller_of(daemon)
    daemon.kill()
    until(lambda: has_ended(poller.pid))
