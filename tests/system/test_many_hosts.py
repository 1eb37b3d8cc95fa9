"""Four gloo ranks under two daemons, which stand for two hosts. One's wall clock is 250 ms off."""

import json
import re
import shlex
import shutil
import statistics
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

import pytest

import profd
from profd.analysis.inputs import Filters, open_catalog
from profd.cli import export
from tests.support.browser import open_page
from tests.support.clocks import wall_clock_from
from tests.support.cluster import Cluster, with_hostname
from tests.support.fork_server import ForkServer
from tests.support.host import BIN, Host, until
from tests.support.traces import Trace
from tests.support.users import require_root

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("many hosts")]

HANG_S = 6  # how long the ranks must have waited, for it to count as a hang


def start_two_daemons(host):
    offset = host.root / "offset"
    offset.write_text("+0.25")
    clocks = {"node-a": {}, "node-b": wall_clock_from(offset)}
    return [
        host.daemon(
            wrapper=with_hostname(name),
            socket=host.root / f"{name}.sock",
            env=clock,
            sampler="poll",  # eBPF would see these ranks, which only sleep, five times in each part
        )
        for name, clock in clocks.items()
    ]


def shortest_open_all_reduce_s(daemon):
    ranges = [each for client in daemon.status()["clients"] for each in client["open_ranges"]]
    return min((each["age_s"] for each in ranges if each["name"] == "all_reduce"), default=0)


@pytest.fixture(scope="module")
def job():
    """It runs well, then with a slow rank, and then one hangs. Each part has its own files."""
    require_root()
    with closing(Host()) as host:
        with closing(ForkServer()) as fork_server:
            daemons = start_two_daemons(host)
            ranks = [
                fork_server.start(
                    host,
                    "hosts/one_of_four_ranks",
                    env={"RANK": n, "PROFD_SOCKET": daemons[n // 2].socket},
                )
                for n in range(4)
            ]

            def files_of_next_part():
                for rank in ranks:
                    rank.reached()
                files = [path for daemon in daemons for path in daemon.dump()]
                for rank in ranks:
                    rank.go_on()
                return files

            healthy = files_of_next_part()
            slow = files_of_next_part()
            until(lambda: shortest_open_all_reduce_s(daemons[0]) > HANG_S, "the hang", pause=0.5)
            for daemon in daemons:
                daemon.stop()
        yield SimpleNamespace(host=host, healthy=healthy, slow=slow)


@pytest.fixture(scope="module")
def exported(job):
    """The export of the healthy part, with what profctl said of it as `notes`."""
    result = job.host.profctl("export", *job.healthy, "-o", "all.json")
    trace = Trace(job.host.root / "all.json")
    trace.notes = result.stderr
    return trace


def test_list_shows_one_job_on_both_hosts(job):
    (listed,) = json.loads(job.host.profctl("list", "--json", job.host.output_dir).stdout)
    assert (listed["hosts"], listed["ranks"]) == (["node-a", "node-b"], [0, 1, 2, 3])


def test_stats_by_rank_cover_both_hosts(job):
    rows = job.host.rows("stats", *job.slow, "--by", "rank", "--name", "prepare")
    assert [(row["rank"], row["count"]) for row in rows] == [(n, 30) for n in range(4)]
    assert [row["rank"] for row in rows if row["p50_ms"] > 90] == [2]


@pytest.mark.parametrize(
    ("filters", "ranks"), [({"host": "node-b"}, {2, 3}), ({"rank": [0, 3], "job": "job"}, {0, 3})]
)
def test_filters_pick_ranks_across_the_hosts(job, filters, ranks):
    rows = profd.load(job.host.output_dir, **filters).stats("rank")
    assert {row["rank"] for row in rows} == ranks


def test_the_export_reports_the_clocks_offset(exported):
    pattern = r"node-b's clock was ([\d.]+) ms ahead of node-a's \(±([\d.]+) ms"
    offset_ms, uncertainty_ms = map(float, re.search(pattern, exported.notes).groups())
    assert abs(offset_ms - 250) <= min(uncertainty_ms + 0.05, 2)


def test_collectives_end_together_on_both_hosts_in_the_export(exported):
    processes = exported.processes()
    ends = defaultdict(lambda: defaultdict(list))  # by sequence number and host
    for each in exported.ranges("all_reduce"):
        host = processes[each["pid"]]["host"]
        ends[each["args"]["sequence"]][host].append(each["ts"] + each["dur"])
    gaps_us = sorted(abs(min(each["node-a"]) - min(each["node-b"])) for each in ends.values())
    assert len(gaps_us) == 30
    assert gaps_us[15] < 2000


def test_a_flow_crosses_between_the_hosts_in_the_export(exported):
    assert exported.flows() == [("send", "recv")]
    assert exported.slices()


def test_the_export_sorts_processes_by_rank(exported):
    processes = exported.processes()
    order = [event["pid"] for event in exported.events if event["name"] == "process_sort_index"]
    assert [processes[pid].get("rank") for pid in order] == [0, 1, 2, 3, None, None]


def test_a_healthy_run_has_no_finding(job):
    assert profd.load(job.healthy).advise() == []


def test_the_straggler_is_named_with_its_cost_and_its_cause(job):
    (finding,) = profd.load(job.slow).advise()
    evidence = finding["evidence"]
    assert (finding["check"], evidence["rank"], evidence["range"]) == ("straggler", 2, "prepare")
    assert re.fullmatch(r"augment \(.*\): time.sleep\(0.1\)", finding["where"])
    assert evidence["cost_s"] == pytest.approx(3, rel=0.25)


def test_the_hung_rank_is_named(job):
    findings = job.host.rows("advise", job.host.output_dir)
    (hang,) = [each for each in findings if each["check"] == "hang"]
    evidence = hang["evidence"]
    assert (evidence["rank"], evidence["host"]) == (3, "node-b")
    assert sorted(evidence["waiting_ranks"]) == [0, 1, 2]
    assert (evidence["ranges"], evidence["last_range"]) == (["step 65", "checkpoint"], "prepare")
    assert re.match(r"save \(.*\): threading.Event\(\).wait\(\)", hang["where"])


def test_the_heat_map_shows_the_slow_rank(job):
    job.host.profctl("report", *job.slow, "-o", "report.html")
    with open_page() as page:
        page.goto((job.host.root / "report.html").as_uri())
        plots = page.evaluate("timelines[0].data.plots")
    (ranks,) = (each["series"] for each in plots if each["kind"] == "ranks")
    heats = [statistics.median(filter(None, each["y"])) for each in ranks]
    assert len(heats) == 4
    assert heats[2] > 1.5 * max(heats[:2] + heats[3:])


def test_dask_gives_the_same_results_though_a_worker_is_killed(job):
    host = job.host
    # With no summaries and no cache, the workers have to read every trace.
    traces = host.copy_output(host.root / "copy", without=["*.parquet"])
    uncached = {"env": {"XDG_CACHE_HOME": "/dev/null/cache"}}
    local_stats = host.rows("stats", "--by", "scope", host.output_dir)
    local_findings = host.rows("advise", traces)
    assert local_stats
    assert local_findings
    with closing(Cluster(host)) as cluster:
        on_cluster = (traces, "--dask", cluster.address)
        words = "stats", "--by", "scope", *on_cluster, "--format=json"
        stats = host.spawn(BIN / "profctl", *words, **uncached)
        cluster.kill_the_worker_that_stalls()
        assert json.loads(stats.communicate()[0]) == local_stats
        assert stats.returncode == 0
        findings = host.profctl("advise", *on_cluster, "--format=json", **uncached)
        assert json.loads(findings.stdout) == local_findings
        host.profctl("report", *on_cluster, "-o", "cluster.html", **uncached)
    host.profctl("report", traces, "-o", "local.html")
    pages = [(host.root / f"{name}.html").read_text() for name in ("cluster", "local")]
    assert len({re.sub(r"nonce\W+\w+", "", page) for page in pages}) == 1


def test_load_takes_any_executor(job):
    traces = [shutil.copy(trace, job.host.root) for trace in job.slow]  # without their summaries
    uncached = {"XDG_CACHE_HOME": "/dev/null/cache"}
    job.host.start("hosts/load_with_executors", *traces, env=uncached).finish()


def test_an_export_too_big_for_a_viewer_gets_a_narrower_command(job, monkeypatch, capsys):
    monkeypatch.setattr(export, "MAX_BYTES_FOR_A_VIEWER", 50_000)
    names = list(map(str, job.healthy))
    with open_catalog(names, Filters(host=["node-a"])) as catalog:
        export.write(catalog, job.host.root / "big.json")
    job.host.profctl(*shlex.split(capsys.readouterr().err.partition("or: profctl")[2]))
    whole, part = (Trace(job.host.root / name) for name in ("big.json", "part.json.gz"))
    assert 0 < len(part.ranges()) < len(whole.ranges())
