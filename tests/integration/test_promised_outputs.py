"""The keys of JSON outputs, the columns of SQL tables and the metrics stay as they were released.

Each line of tests/data/released/outputs.txt is `OUTPUT: PATH: KEY KEY ...`. It says that every
object at PATH has those keys. PATH is `.` for the top object, or for the rows of a list. To pin
more keys, add another line, which may have the same OUTPUT and PATH.
"""

import json
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

import duckdb
import pytest

from profd import protocol
from profd.analysis.stats import VIEWS
from profd.daemon.recording import kernel_capture
from profd.diagnosis.advice import CHECKS
from profd.events import HOST_PID, Label, Process, counter_event
from profd.sources.gpu.report import UNITS
from tests.support.analysis import call_profctl
from tests.support.built_job import BuiltJob, stack
from tests.support.built_server import BuiltServer, awaiting, callback
from tests.support.gpu_counters import wait_for_counters
from tests.support.host import Host, until
from tests.support.metrics import free_port, scrape
from tests.support.nvml import Driver, holding_device
from tests.support.paths import DATA
from tests.support.recording import MS, program
from tests.support.torch_trace import TorchTrace

TRACES = DATA / "released/format-1"
SQL_TABLES = "steps", "ranges", "marks", "counters", "samples", "kernels", "frames", "processes"
STORED_JOBS = (
    "scorecard/half_a_core.summary.parquet",
    "scorecard/jax_metrics_server_down.summary.parquet",
    "scorecard/keeps_predictions.summary.parquet",
    "scorecard/lightning_slow_setup.summary.parquet",
    "scorecard/mismatched_collectives.summary.parquet",
    "scorecard/recompile_limit.summary.parquet",
    "scorecard/skipped_updates.summary.parquet",
    "scorecard/slow_tokenizer.summary.parquet",
    "scorecard/stale_lock.summary.parquet",
    "simgpu/absent_rank.json.gz",
    "simgpu/slow_link.json.gz",
    "released/summaries-1",
)
THERMAL_SLOWDOWN = 0x20  # NVML's bit in `throttle_reasons`


def pinned_keys():
    """Returns the released keys by output, and then by path."""
    pinned = defaultdict(lambda: defaultdict(set))
    for line in (DATA / "released/outputs.txt").read_text().splitlines():
        output, path, keys = line.split(": ")
        pinned[output][path].update(keys.split())
    return dict(pinned)


PINNED = pinned_keys()


def objects_in(value, path=""):
    """Yields each JSON object in `value` with its path, to which a list adds nothing."""
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item, path)
    elif isinstance(value, dict):
        yield path or ".", value
        for key, item in value.items():
            yield from objects_in(item, f"{path}.{key}")


def assert_has_pinned_keys(output, value):
    objects = list(objects_in(value))
    for path, keys in PINNED[output].items():
        found = [each for at, each in objects if at == path]
        assert found, f"{output} has nothing at {path}"
        missing = {key for each in found for key in keys - each.keys()}
        assert not missing, f"{output} has lost released keys at {path}"


@pytest.fixture(scope="module")
def host():
    """One for all the commands, so that they share its cache of summaries."""
    with closing(Host()) as host:
        yield host


def printed_json(host, *words):
    return json.loads(call_profctl(host, *words).stdout)


# ---- Commands that read traces ----


def needless_sync(trace):
    trace.layers(500)
    trace.item()
    trace.work("logging", 10_000)


@pytest.fixture
def kernels(tmp_path):
    """A trace with kernels, idle gaps and waits for the GPU."""
    return TorchTrace().steps(needless_sync).save(tmp_path / "kernels.json")


@pytest.mark.parametrize("view", VIEWS)
def test_stats(host, kernels, view):
    traces = kernels if view in ("gpu", "kernel") else TRACES
    by = view.replace("NAME", "step")
    rows = printed_json(host, "stats", traces, "--by", by, "--format=json")
    assert_has_pinned_keys(f"stats --by {view}", rows)


def test_diff(host):
    assert_has_pinned_keys("diff", printed_json(host, "diff", TRACES, TRACES, "--format=json"))


def test_list(host):
    assert_has_pinned_keys("list", printed_json(host, "list", TRACES, "--json"))


@pytest.mark.parametrize("table", SQL_TABLES)
def test_sql(host, kernels, table):
    traces = kernels if table == "kernels" else TRACES
    rows = printed_json(host, "sql", f"FROM {table} LIMIT 1", traces, "--format=json")
    assert_has_pinned_keys(f"sql {table}", rows)


def test_the_parquet_export(host):
    call_profctl(host, "export", TRACES, "--format=parquet", "-o", "events.parquet")
    with duckdb.connect() as database:
        columns = database.read_parquet(str(host.root / "events.parquet")).columns
    assert_has_pinned_keys("export --format parquet", dict.fromkeys(columns))


# ---- Findings. One check's evidence differs with the kind of job, so each job is an output. ----


def assert_findings_have_pinned_keys(host, name, traces):
    by_check = defaultdict(list)
    for finding in printed_json(host, "advise", traces, "--format=json"):
        assert_has_pinned_keys("advise", finding)
        by_check[finding["check"]].append(finding["evidence"])
    assert_has_pinned_keys(f"evidence of {name}", by_check)


def test_every_check_has_pinned_evidence():
    paths = {path for output in PINNED if output.startswith("evidence") for path in PINNED[output]}
    assert {f".{check}" for check in CHECKS} - paths == set()


@pytest.mark.parametrize("name", STORED_JOBS)
def test_findings_of_a_stored_job(host, name):
    assert_findings_have_pinned_keys(host, name.partition(".")[0], DATA / name)


def one_slow_step(job):
    trainer = job.start()
    trainer.run(60, lambda number: number == 30 and trainer.spend(2000, stack("stall")))


def costly_checkpoints(job):
    trainer = job.start()
    trainer.run(60, lambda number: number % 20 == 10 and trainer.work("save", "checkpoint", 1500))


def one_costly_layer(job):
    job.start().run(30, layer_ms=200)


def hot_gpu(job):
    trainer = job.start()
    trainer.run(100)
    gpu = Process(HOST_PID + 1, "GPU 0", "node", uuid="GPU-0")
    label = Label("throttle_reasons", "gpu", unit="mask")
    for at in MS, trainer.now:
        job.recording.events.append((gpu, counter_event(label, at, THERMAL_SLOWDOWN)))


def blocked_loop(job):
    BuiltServer(job).stall(2, 3000, callback("load_model"))


def slow_requests(job):
    server = BuiltServer(job)
    server.steady(0, 20, rate=10, path="/infer")
    server.steady(0.5, 18.5, 1, 2000, awaits=awaiting("search"), path="/search")


def slower_requests(job):
    server = BuiltServer(job)
    server.steady(0, 20)
    server.steady(20, 40, ms=120)


@pytest.mark.parametrize(
    "build",
    [
        *(one_slow_step, costly_checkpoints, one_costly_layer, hot_gpu),
        *(blocked_loop, slow_requests, slower_requests),
    ],
)
def test_findings_of_a_built_job(host, tmp_path, build):
    build(job := BuiltJob(tmp_path))
    job.load()
    assert_findings_have_pinned_keys(host, build.__name__, tmp_path)


def tiny_kernels(trace):
    for _ in range(40):
        trace.launch("k", 4)
        trace.now += 10
    trace.item()


def work_on_the_cpu(trace):
    trace.layers(5)
    trace.work("matching", 10_000)


@pytest.mark.parametrize("step", [needless_sync, tiny_kernels, work_on_the_cpu])
def test_findings_from_kernels(host, tmp_path, step):
    path = TorchTrace().steps(step).save(tmp_path / "trace.json")
    assert_findings_have_pinned_keys(host, step.__name__, path)


# ---- The daemon ----


def test_the_report_of_a_kernel_capture():
    """A real capture needs PyTorch, so this describes a stand-in client."""
    client = SimpleNamespace(process=program(), capture_report={})
    assert_has_pinned_keys("kernels in the reply to start", kernel_capture.describe(client))


@pytest.mark.xdist_group("promised_outputs")
class TestDaemon:
    @pytest.fixture(scope="class")
    @classmethod
    def port(cls):
        return free_port()

    @pytest.fixture(scope="class")
    @classmethod
    def daemon(cls, standin, port):
        """It has GPUs, a trainer, waiting tasks, a GPU process that is no client, and a crash."""
        with closing(Host()) as host:
            driver = Driver(standin, host.root / "nvml.script")
            driver.play((f"process:{host.spawn(*holding_device('cat')).pid}", 0, 1))
            daemon = host.daemon(
                env=driver.environment,
                gpu_period="50ms",
                metrics_address=f"127.0.0.1:{port}",
                watch=True,
                on_finding="sh -c 'cat > draft && mv draft finding.json'",
            )
            host.start("servers/watched_job", "die", env={"PROFD_JOB": "dies"}).go_on()
            host.start("steps/endless_steps", env={"PROFD_JOB": "trains", "RANK": 0})
            host.start("servers/waiting_tasks")
            until((host.root / "finding.json").exists, "the crash to be reported")
            for index in 0, 1:
                wait_for_counters(daemon, *UNITS, index=index)
            yield daemon

    def test_on_finding(self, daemon):
        finding = json.loads((daemon.host.root / "finding.json").read_text())
        assert_has_pinned_keys("on_finding", finding)

    def test_status(self, daemon):
        until(lambda: daemon.status()["gpus"][0]["unconnected"])
        until(lambda: any(client["sampler"] for client in daemon.status()["clients"]))
        assert_has_pinned_keys("status", printed_json(daemon.host, "status", "--json"))

    def test_status_with_activity(self, daemon):
        def when_measured():
            status = daemon.ask(protocol.Status(activity=True))
            has_ranges = any(client["activity"]["ranges"] for client in status["clients"])
            has_counters = all(len(client["counters"]) > 1 for client in status["clients"])
            return has_ranges and has_counters and status

        assert_has_pinned_keys("status with activity", until(when_measured))

    def test_stacks(self, daemon):
        until(lambda: any(each["awaits"] for each in daemon.ask(protocol.Stacks())["stacks"]))
        assert_has_pinned_keys("stacks", printed_json(daemon.host, "stacks", "--json"))

    def test_the_reply_to_start(self, daemon):
        reply = daemon.ask(protocol.Start(steps=1, job="trains"))
        assert_has_pinned_keys("reply to start", reply)

    def test_metrics(self, daemon, port):
        """A metric's name is a key at the top, and its labels are the keys within it."""
        samples = defaultdict(list)
        for sample in scrape(port):
            samples[sample.name].append(sample.labels)
        assert_has_pinned_keys("metrics", samples)
