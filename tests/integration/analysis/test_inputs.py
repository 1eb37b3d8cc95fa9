"""`profctl list`, and how the commands choose their traces: by job, filter, file or folder."""

import json
from types import SimpleNamespace

import pytest

from tests.support.analysis import call_export, call_profctl, served_host
from tests.support.traces import Trace

pytestmark = pytest.mark.xdist_group("inputs")


@pytest.fixture(scope="module")
def recorded(daemon_pool):
    """A daemon with a file for each of the ranges a0, a1 and b0, named by their job and rank."""
    with served_host(daemon_pool) as (host, daemon):
        pids = {}
        for name in "a0", "a1", "b0":
            job, rank = name
            environment = {"PROFD_JOB": job, "RANK": rank}
            program = host.start("analysis/single_range", name, env=environment)
            program.finish()
            pids[name] = program.pid
            daemon.dump()
        yield SimpleNamespace(host=host, pids=pids)


def exported_names(host, *words):
    return Trace(call_export(host, *words)).names()


class TestList:
    def test_json_has_each_job_with_its_ranks_and_times(self, recorded):
        jobs = json.loads(call_profctl(recorded.host, "list", "--json").stdout)
        assert [(job["id"], job["ranks"]) for job in jobs] == [("a", [0, 1]), ("b", [0])]
        assert jobs[0]["start"] < jobs[0]["end"] < jobs[1]["start"]

    def test_the_table_has_a_line_for_each_job(self, recorded):
        heading, first, _ = recorded.host.profctl("list").stdout.splitlines()
        assert heading.split() == ["JOB", "HOSTS", "RANKS", "START", "END", "OUTCOME", "COMMAND"]
        job, _, ranks, *_ = first.split()
        assert (job, ranks) == ("a", "0-1")
        assert first.endswith("single_range.py a0")


class TestFilters:
    def test_by_job(self, recorded):
        assert Trace(recorded.host.export("job:a")).names() == ["a0", "a1"]
        assert exported_names(recorded.host, "--job", "a", "--last", "1h") == ["a0", "a1"]

    def test_by_rank(self, recorded):
        assert exported_names(recorded.host, "--rank", 0) == ["a0", "b0"]

    def test_by_several_pids(self, recorded):
        words = "--pid", recorded.pids["a1"], "--pid", recorded.pids["b0"]
        assert exported_names(recorded.host, *words) == ["a1", "b0"]

    def test_a_job_comes_with_its_hosts_counters(self, recorded):
        assert Trace(call_export(recorded.host, "job:b")).counter("memory_total")

    @pytest.mark.parametrize("word", ["job:c", "--host=elsewhere", "--until=2001-01-01"])
    def test_an_empty_selection_is_an_error_and_writes_no_file(self, recorded, word):
        result = call_profctl(recorded.host, "export", word, "-o", "x.json", code=1)
        assert "nothing in the daemon" in result.stderr
        assert not list(recorded.host.root.glob("*x.json*"))


class TestWithoutDaemon:
    @pytest.fixture(autouse=True)
    def copies(self, host, recorded):
        """The traces are copied to `host`'s output folder, and to this one beside another file."""
        recorded.host.copy_output(host.output_dir)
        copies = recorded.host.copy_output(host.root / "copies/deep")
        (copies / "notes.json").write_text("{}")
        return copies

    def test_the_output_folder_is_the_default(self, host):
        assert Trace(host.export()).names() == ["a0", "a1", "b0"]

    def test_a_folder_is_searched_to_any_depth(self, host, copies):
        assert exported_names(host, copies.parent) == ["a0", "a1", "b0"]

    def test_a_glob_is_expanded(self, host, copies):
        assert exported_names(host, f"{copies}/**/*.gz") == ["a0", "a1", "b0"]

    def test_a_file_and_its_copy_count_once(self, host, copies):
        assert exported_names(host, copies, host.files()[0]) == ["a0", "a1", "b0"]

    def test_an_export_can_be_filtered_again(self, host):
        assert Trace(call_export(host, call_export(host), "--job", "b")).outline() == [("b0", 0)]

    def test_a_named_file_that_is_no_trace_is_an_error(self, host, copies):
        result = call_profctl(host, "list", copies / "notes.json", code=1)
        assert "notes.json is not a trace" in result.stderr

    def test_a_missing_file_is_an_error(self, host):
        assert "no such file or folder" in call_profctl(host, "list", "missing", code=1).stderr

    def test_an_input_is_not_overwritten(self, host):
        path = host.files()[0]
        result = call_profctl(host, "export", path, "-o", path, code=2)
        assert "is one of the inputs" in result.stderr


class TestWrongTimes:
    def test_a_time_that_cannot_be_parsed_gets_an_example(self, host):
        result = host.profctl("list", "--since", "noon", code=2)
        assert "expected a time such as 14:05" in result.stderr

    def test_a_window_cannot_end_before_it_begins(self, host):
        result = call_profctl(host, "list", "--since=2020-01-02", "--until=2020-01-01", code=2)
        assert "later than" in result.stderr
