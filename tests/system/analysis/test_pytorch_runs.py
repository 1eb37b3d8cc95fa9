"""Analysis of real PyTorch programs: findings about a DataLoader, and torch.profiler's traces."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest

import profd
from tests.support.analysis import by_name, call_export, only_finding, served_host
from tests.support.fork_server import ForkServer
from tests.support.traces import Trace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("analysis_of_pytorch")]


@pytest.fixture(scope="module")
def fork_server():
    with closing(ForkServer()) as server:
        yield server


class TestDataLoader:
    @pytest.fixture(scope="class")
    @classmethod
    def traces(cls, daemon_pool, fork_server):
        """By job. A busy machine stretches whatever needs the CPU, so sleeps must outweigh that."""
        with served_host(daemon_pool) as (host, daemon):

            def start(job, load_s, work_s, torch=True):
                program = "analysis/data_loader"
                return fork_server.start(host, program, load_s, work_s, job=job, torch=torch)

            programs = {
                "healthy": start("healthy", load_s=0, work_s=0.3),
                "starved": start("starved", load_s=0.3, work_s=0.03),
                "uninstrumented": start("uninstrumented", load_s=0.4, work_s=0.03, torch=False),
            }
            for program in programs.values():
                program.finish()
            daemon.dump()
            yield {job: profd.load(host.output_dir, job=job) for job in programs}

    def test_a_healthy_run_gets_no_finding(self, traces):
        assert traces["healthy"].advise() == []

    def test_a_slow_loader_is_found_from_its_range(self, traces):
        finding = only_finding(traces["starved"].advise(), "input_bound")
        assert finding["evidence"]["range"] == "wait for data"
        assert "time.sleep(load_seconds)" in finding["where"]

    def test_a_slow_loader_is_found_from_samples_alone(self, traces):
        finding = only_finding(traces["uninstrumented"].advise(), "input_bound")
        assert "time.sleep(load_seconds)" in finding["where"]

    def test_a_layer_has_its_scope_parameters_and_count(self, traces):
        rows = traces["healthy"].stats("scope", name="Net.layers.0.fc1")
        row = next(row for row in rows if row["scope"] == ["Net", "Net.layers.0"])
        assert (row["name"], row["parameters"], row["count"]) == ("Net.layers.0.fc1", 72, 25)


class TestTorchProfiler:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, daemon_pool, fork_server):
        with served_host(daemon_pool) as (host, daemon):
            output, _ = fork_server.start(host, "analysis/under_torch_profiler").communicate()
            joined = Trace(call_export(host, *daemon.dump(), "torch.json"))
            yield SimpleNamespace(host=host, totals=json.loads(output), joined=joined)

    def test_stats_of_its_trace_agree_with_its_own(self, run):
        rows = by_name(run.host.rows("stats", "torch.json"))
        assert len(run.totals) > 30
        for name, (count, total_us, self_us) in run.totals.items():
            figures = [rows[name][key] for key in ("count", "total_ms", "self_ms")]
            expected = [count, total_us / 1000, self_us / 1000]
            assert figures == pytest.approx(expected, abs=1e-4), name

    def test_its_trace_lies_on_profds_timeline(self, run):
        """Its range began 5 ms or more after one of profd's, and as long before another."""
        around, within, innermost = map(run.joined.one, ["around", "within", "innermost"])
        assert around["ts"] < within["ts"] < innermost["ts"]

    def test_perfetto_shows_its_operators_beside_profds_layers(self, run):
        assert {"aten::addmm", "Net.layers.0.fc1"} <= {each["name"] for each in run.joined.slices()}
