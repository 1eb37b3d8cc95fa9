"""`profctl advise` finds each fault that is planted in a real program, and nothing else."""

import json

import pytest

import profd
from tests.support.analysis import call_profctl, only_finding, served_host
from tests.support.traces import Trace


@pytest.mark.xdist_group("advice_faults")
class TestLastingFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def traces(cls, daemon_pool):
        """The traces of each faulty job, by its class. They mostly sleep, so all run at once."""
        with served_host(daemon_pool) as (host, daemon):
            faults = "SlowLoader", "SlowSync", "SlowLayer", "Leak", "UnmatchedPop"
            programs = {fault: host.start("analysis/training_loop", fault) for fault in faults}
            for program in programs.values():
                program.finish()
            paths = daemon.dump()
            yield {fault: profd.load(paths, pid=each.pid) for fault, each in programs.items()}

    @staticmethod
    def about_the_share_of(traces, name):
        """Sleeps make it 55% on an idle machine, but a busy one stretches them unevenly."""
        rows = traces.stats()
        steps = sum(row["total_ms"] for row in rows if row["name"].startswith("iteration"))
        (total,) = (row["total_ms"] for row in rows if row["name"] == name)
        return pytest.approx(total / steps, abs=0.1)

    def test_a_slow_loader_is_input_bound(self, traces):
        finding = only_finding(traces["SlowLoader"].advise(), "input_bound")
        evidence = finding["evidence"]
        assert evidence["range"] == "load batch"
        assert evidence["share"] == self.about_the_share_of(traces["SlowLoader"], "load batch")
        assert finding["where"].startswith("SlowLoader.load")

    def test_a_slow_allreduce_is_communication(self, traces):
        evidence = only_finding(traces["SlowSync"].advise(), "communication")["evidence"]
        assert evidence["range"] == "allreduce"
        assert evidence["share"] == self.about_the_share_of(traces["SlowSync"], "allreduce")

    def test_a_slow_layer_is_an_expensive_operation(self, traces):
        evidence = only_finding(traces["SlowLayer"].advise(), "expensive_operation")["evidence"]
        assert (evidence["range"], evidence["count"]) == ("c", 30)

    def test_a_leak_is_memory_growth(self, traces):
        evidence = only_finding(traces["Leak"].advise(), "memory_growth")["evidence"]
        assert evidence["to_bytes"] - evidence["from_bytes"] > 150e6

    def test_unmatched_pops_are_data_loss(self, traces):
        evidence = only_finding(traces["UnmatchedPop"].advise(), "data_loss")["evidence"]
        assert (evidence["cause"], evidence["count"]) == ("bad_call", 2)


def test_a_slow_step_is_found_with_its_line_and_a_command_to_see_it(host):
    daemon = host.daemon(dump_period="1s")  # The step spans several files.
    host.start("analysis/training_loop", "SlowStep").finish()
    daemon.dump()
    finding = only_finding(profd.load(host.output_dir).advise(), "slow_step")
    assert (finding["evidence"]["step"], finding["evidence"]["range"]) == (1017, "log")
    assert "time.sleep(3)  # saves a checkpoint" in finding["where"]
    filters = finding["suggestion"].partition("profctl view")[2].split()
    assert filters
    rows = json.loads(call_profctl(host, "stats", *filters, "--name=log", "--format=json").stdout)
    assert rows[0]["max_ms"] > 3000


def test_a_slow_steps_line_is_never_taken_from_another_range(host):
    daemon = host.daemon(sampler="poll")
    host.start("analysis/unsampled_slow_range").finish()
    paths = daemon.dump()
    assert Trace(*paths).samples()
    (finding,) = [each for each in profd.load(paths).advise() if each["check"] == "slow_step"]
    assert finding["evidence"]["range"] == "save"
    assert "the longest stay" not in finding["where"]
    assert "other" not in finding["where"]
