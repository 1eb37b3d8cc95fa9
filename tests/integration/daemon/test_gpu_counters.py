"""GPU counters, read through the unmodified pynvml from the stand-in driver."""

import statistics
import time

import psutil
import pynvml
import pytest

from profd.sources.gpu.report import UNITS
from tests.support import nvml
from tests.support.gpu_counters import (
    counters,
    counters_with_gaps,
    gpu_pid,
    poller_of,
    start_gpu_daemon,
    wait_for_counters,
)
from tests.support.host import until
from tests.support.nvml import ALL
from tests.support.traces import Trace

MIB = 2**20
GIB = 2**30
PCIE_RATE = 12e9  # bytes a second, as the stand-in counts them


def test_a_gpu_has_its_drivers_version(host, driver):
    daemon = start_gpu_daemon(host, driver)
    wait_for_counters(daemon, "utilization")
    gpus = [each for each in Trace(*daemon.dump()).manifest().values() if "uuid" in each]
    assert gpus
    assert all(gpu["versions"] == [["driver", "580.65.06"]] for gpu in gpus)


def test_every_counter_of_every_gpu_reaches_perfetto(host, driver):
    daemon = start_gpu_daemon(host, driver, ("utilization", 1, 12))
    for index in (0, 1):
        wait_for_counters(daemon, *UNITS, index=index)
    trace = Trace(*daemon.dump())
    (rows,) = trace.query("""
        select process.name as gpu, track.name, value from counter
        join process_counter_track track on track.id = track_id join process using (upid)
        order by ts
    """)
    first_gpu = {row["name"]: row["value"] for row in rows if row["gpu"] == "GPU 0: Stand-in"}
    assert first_gpu == {
        "utilization %": 87,
        "memory_utilization %": 41,
        "energy J": 5000,
        "memory_used bytes": 20 * GIB,
        "memory_total bytes": 80 * GIB,
        "power W": 312.5,
        "power_limit W": 700,
        "temperature C": 61,
        "memory_temperature C": 70,
        "sm_clock MHz": 1980,
        "memory_clock MHz": 2619,
        "throttle_reasons mask": 0,
        "pcie_rx bytes/s": 210 * MIB,
        "pcie_tx bytes/s": 200 * MIB,
        "nvlink_rx bytes/s": pytest.approx(18e9, rel=0.2),
        "nvlink_tx bytes/s": pytest.approx(18e9, rel=0.2),
        "ecc_corrected errors": 3,
        "ecc_uncorrected errors": 1,
        "sm_activity %": 20,
        "sm_occupancy %": 30,
        "tensor_activity %": 50,
        "dram_activity %": 100,
    }
    assert trace.counter("utilization", gpu_pid(trace, 1)) == [12]
    pid = gpu_pid(trace, 0)
    assert {e["cat"] for e in trace.events if e["ph"] == "C" and e["pid"] == pid} == {"gpu"}


def test_counters_are_written_on_change_and_once_in_every_file(host, driver):
    one_gpu = ("count", ALL, 1)
    daemon = start_gpu_daemon(host, driver, one_gpu)
    wait_for_counters(daemon, "utilization")
    driver.play(one_gpu, ("utilization", 0, 5))
    until(lambda: counters(daemon)["utilization"] == 5)
    assert Trace(*daemon.dump()).counter("utilization") == [87, 5]
    assert Trace(*daemon.dump()).counter("utilization") == [5]


def test_an_old_driver_is_read_through_the_older_calls(host, tmp_path):
    driver = nvml.Driver(nvml.build(tmp_path, "-DOLD_DRIVER"), host.root / "script")
    no_pcie_counts = [
        (f"error:field{field}", ALL, pynvml.NVML_ERROR_NOT_SUPPORTED)
        for field in (
            pynvml.NVML_FI_DEV_PCIE_COUNT_TX_BYTES,
            pynvml.NVML_FI_DEV_PCIE_COUNT_RX_BYTES,
        )
    ]
    daemon = start_gpu_daemon(host, driver, ("throttle", ALL, 5), *no_pcie_counts)
    expected = {
        "memory_used": 21 * GIB,
        "temperature": 61,
        "throttle_reasons": 4,  # without the bit for "idle"
        "pcie_rx": 7e6,
        "pcie_tx": 3e6,
    }
    values = wait_for_counters(daemon, *expected)
    assert values.items() >= expected.items()
    assert "sm_activity" not in values


def test_traffic_is_computed_from_wrapping_pcie_counts_and_nvlink5_fields(host, driver):
    older_nvlink_field = f"error:field{pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX}"
    daemon = start_gpu_daemon(
        host,
        driver,
        ("gpm", ALL, 0),
        (older_nvlink_field, ALL, pynvml.NVML_ERROR_NOT_SUPPORTED),
        ("links", ALL, 4),
        ("link_down", ALL, 1),
    )
    wait_for_counters(daemon, "pcie_rx", "nvlink_rx")
    trace = Trace(*daemon.dump())
    for name, rate in (("pcie_rx", PCIE_RATE), ("nvlink_rx", 6e9), ("nvlink_tx", 9e9)):
        values = trace.counter(name)
        assert statistics.median_high(values) == pytest.approx(rate, rel=0.2)
        assert min(values) > 0


def test_pcie_counts_that_may_have_wrapped_twice_leave_a_gap(host, driver):
    daemon = start_gpu_daemon(host, driver, ("gpm", ALL, 0), ("count", ALL, 1))
    wait_for_counters(daemon, "pcie_rx")
    poller = poller_of(daemon)
    daemon.dump()
    poller.suspend()
    until(lambda: poller.status() == psutil.STATUS_STOPPED)
    wrapped_at = time.monotonic() + 2**32 / PCIE_RATE
    until(lambda: time.monotonic() > wrapped_at)
    poller.resume()
    until(lambda: "pcie_rx" in counters_with_gaps(Trace(*daemon.dump())))
    wait_for_counters(daemon, "pcie_rx")


def test_a_rate_that_cannot_be_computed_leaves_a_gap(host, driver):
    daemon = start_gpu_daemon(host, driver)
    wait_for_counters(daemon, "nvlink_rx", "pcie_rx")
    wait_for_counters(daemon, "nvlink_rx", index=1)
    count_falls = ("nvlink_kib", 0, 0)
    count_is_unavailable = ("nvlink_kib", 1, -1)
    sample_times_out = ("error:GpmSampleGet", 0, pynvml.NVML_ERROR_TIMEOUT)
    driver.play(count_falls, count_is_unavailable, sample_times_out)
    until(lambda: "nvlink_rx" not in counters(daemon, 1) and "pcie_rx" not in counters(daemon))
    until(lambda: not counters(daemon).get("nvlink_rx"))
    trace = Trace(*daemon.dump())
    missing = counters_with_gaps(trace, gpu_pid(trace, 0))
    assert missing >= {"nvlink_rx", "nvlink_tx", "pcie_rx", "sm_activity"}


def test_xids_and_throttling_are_marks(host, driver):
    daemon = start_gpu_daemon(host, driver)
    wait_for_counters(daemon, "throttle_reasons")
    driver.play(("xid", 1, 79), ("throttle", 0, 0x45))
    until(lambda: counters(daemon)["throttle_reasons"] and "GPU 1 reports Xid 79" in daemon.log)
    trace = Trace(*daemon.dump())
    assert [mark["pid"] for mark in trace.marks("Xid 79")] == [gpu_pid(trace, 1)]
    reasons = trace.marks("throttled")[0]["args"]["reasons"]
    assert reasons == ["power cap", "hardware thermal slowdown"]


def test_gpu_memory_is_recorded_for_clients_and_for_unconnected_processes(host, driver):
    daemon = start_gpu_daemon(host, driver)
    client = nvml.start_gpu_program(host, "daemon/mark_and_wait")
    stranger = host.spawn(*nvml.holding_device("cat"))
    unknown_size = host.spawn(*nvml.holding_device("cat"))
    client.reached()
    driver.play(
        (f"process:{client.pid}", 1, 3 * GIB),
        (f"process:{stranger.pid}", 1, GIB),
        (f"process:{unknown_size.pid}", 1, -1),
    )

    def unconnected():
        gpus = daemon.status()["gpus"]
        return gpus[1]["unconnected"] if gpus else []

    assert until(unconnected) == [
        {"pid": stranger.pid, "name": "cat", "memory": GIB},
        {"pid": unknown_size.pid, "name": "cat", "memory": None},
    ]
    assert f"cat ({stranger.pid})" in host.profctl("status").stdout

    driver.play()
    until(lambda: not unconnected())
    trace = Trace(*daemon.dump())
    assert trace.counter("gpu1_memory", client.pid) == [3 * GIB, 0]
    assert trace.counter(f"process_memory {stranger.pid}") == [GIB, 0]
    assert trace.counter(f"process_memory {unknown_size.pid}") == []


def test_sentinel_values_and_garbled_names_are_not_reported(host, driver):
    sentinels = [(key, ALL, -1) for key in ("utilization", "power", "memory", "energy")]
    daemon = start_gpu_daemon(host, driver, *sentinels, ("garbled_name", 0, 1))
    values = wait_for_counters(daemon, "temperature", "memory_total")
    assert values.keys().isdisjoint(["utilization", "power", "memory_used", "energy"])
    assert daemon.status()["gpus"][0]["name"] == "unknown model"


def test_energy_keeps_rising_when_the_drivers_count_restarts(host, driver):
    daemon = start_gpu_daemon(host, driver)
    wait_for_counters(daemon, "energy")
    driver.play(("energy", ALL, 2000))  # in mJ, after 5,000 J
    until(lambda: counters(daemon)["energy"] == 5002)
