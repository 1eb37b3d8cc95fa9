"""/metrics, read by Prometheus's own parser."""

import socket
import time
import urllib.error
from contextlib import closing

import psutil
import pytest

from tests.support.frames import send_lines
from tests.support.host import BIN, Host, until
from tests.support.metrics import free_port, scrape, values, without_proxy
from tests.support.nvml import Driver

pytestmark = pytest.mark.xdist_group("metrics")

NAME_TO_ESCAPE = 'odd "\\\n'


@pytest.fixture(scope="module")
def port(standin):
    """The port of a daemon with two GPUs, that has had three ranges and one invalid message."""
    with closing(Host()) as host:
        port = free_port()
        driver = Driver(standin, host.root / "nvml.script")
        daemon = host.daemon(
            metrics_address=f"127.0.0.1:{port}", env=driver.environment, gpu_period="50ms"
        )
        now = time.monotonic_ns() - 10**9
        messages = []
        for milliseconds in (0.5, 1, 40):
            messages.append({"type": "range_start", "id": 1, "name": NAME_TO_ESCAPE, "ts": now})
            now += int(milliseconds * 1e6)
            messages.append({"type": "range_stop", "id": 1, "ts": now})
        send_lines(daemon.socket, [*messages, {"type": "nonsense"}])
        daemon.dump()
        until(lambda: values(scrape(port), "profd_gpu_power_watts", gpu="1"))
        yield port


def test_gpu_counters_are_in_base_units(port):
    samples = scrape(port)
    second_gpu = {"uuid": "GPU-00000001", "model": "Stand-in"}
    assert values(samples, "profd_gpu_utilization_ratio", **second_gpu) == [0.87]
    assert values(samples, "profd_gpu_energy_joules_total") == [5000, 5000]
    assert values(samples, "profd_gpu_sm_clock_hertz", gpu="0") == [1.98e9]


def test_range_durations_are_a_histogram(port):
    samples = scrape(port)
    buckets = {
        sample.labels["le"]: sample.value
        for sample in samples
        if sample.labels.get("name") == NAME_TO_ESCAPE and "le" in sample.labels
    }
    assert buckets.items() >= {"0.0001": 0, "0.001": 2, "0.025": 2, "0.1": 3, "+Inf": 3}.items()
    assert values(samples, "profd_range_duration_seconds_sum") == [pytest.approx(0.0415)]


def test_losses_are_counted_by_cause(port):
    assert values(scrape(port), "profd_lost_events_total", cause="bad_frame") == [1]


@pytest.mark.parametrize(
    "metric",
    [
        "process_cpu_seconds_total",
        "process_resident_memory_bytes",
        "profd_gpu_poller_process_resident_memory_bytes",
    ],
)
def test_the_daemon_reports_its_own_cost(port, metric):
    assert values(scrape(port), metric)[0] > 0


def test_idle_and_garbled_connections_do_not_block_a_scrape(port):
    address = "127.0.0.1", port
    with socket.create_connection(address), socket.create_connection(address) as garbled:
        garbled.sendall(b"\xff" * 20_000)
        assert values(scrape(port), "profd_recording") == [1]


def test_other_paths_are_not_found(port):
    with pytest.raises(urllib.error.HTTPError, match="404") as raised:
        without_proxy.open(f"http://127.0.0.1:{port}/other")
    raised.value.close()


def test_the_daemon_does_not_start_if_the_port_is_taken(host, port):
    result = host.run(BIN / "profd", "--user", f"--metrics-address=127.0.0.1:{port}", code=1)
    assert f"cannot serve metrics on 127.0.0.1:{port}" in result.stderr


def test_range_names_are_capped_and_every_range_is_counted(host):
    port = free_port()
    daemon = host.daemon(metrics_address=f"127.0.0.1:{port}")
    host.start("daemon/distinct_names").finish()
    daemon.dump()
    counts = values(scrape(port), "profd_range_duration_seconds_count")
    assert (len(counts), sum(counts), max(counts)) == (201, 5000, 4800)


def test_no_port_is_open_by_default(shared_daemon):
    assert psutil.Process(shared_daemon.process.pid).net_connections("inet") == []
