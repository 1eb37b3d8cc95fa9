"""`profctl sql`, and the same tables as Parquet."""

import re
from types import SimpleNamespace

import duckdb
import pytest

import profd
from profd.analysis import tables
from profd.analysis.tables import TABLES
from tests.support.analysis import call_profctl, served_host
from tests.support.paths import CHECKOUT
from tests.support.sampling import Collector, inside

pytestmark = pytest.mark.xdist_group("sql")

MANUAL = (CHECKOUT / "docs/analysis.md").read_text()


@pytest.fixture(scope="module")
def running(daemon_pool):
    """A daemon whose one client, rank 3 of job j, is waiting in a range."""
    with served_host(daemon_pool) as (host, daemon):
        program = host.start("analysis/every_kind_of_event", env={"RANK": 3, "PROFD_JOB": "j"})
        program.reached()
        Collector(daemon).wait_for(1, inside("wait", "waiting"))
        yield SimpleNamespace(host=host, pid=program.pid)


@pytest.fixture(scope="module")
def traces(running):
    return profd.load(running.host.output_dir, rank=3)


@pytest.fixture(scope="module")
def ranges(running):
    return running.host.rows("sql", "SELECT * FROM ranges WHERE category != 'step' ORDER BY time")


def test_ranges_have_their_labels_process_and_args(running, ranges):
    keys = "name", "category", "domain", "open", "pid", "rank", "job"
    assert [tuple(row[key] for key in keys) for row in ranges] == [
        ("it's", "rpc", "d", False, running.pid, 3, "j"),
        ("open", "range", None, True, running.pid, 3, "j"),
    ]
    assert ranges[0]["args"]["user"] == [7]


def test_a_range_that_spans_two_files_has_the_duration_that_stats_gives(traces, ranges):
    assert ranges[0]["duration_ms"] == traces.stats(name="it's")[0]["total_ms"]


def test_counters_have_their_unit_and_value(traces):
    rows = traces.sql("SELECT unit, value FROM counters WHERE name = 'queue'")
    assert rows == [{"unit": "value", "value": 1.5}]


def test_marks_have_their_name(traces):
    assert traces.sql("SELECT name FROM marks WHERE category = 'mark'") == [{"name": "saved"}]


def test_samples_join_to_their_frames_and_source(traces):
    rows = traces.sql("""
        SELECT state, stack[1] AS root, source FROM samples JOIN frames USING (stack_id, function)
        WHERE function = 'wait' ORDER BY time DESC LIMIT 1
    """)
    assert rows == [{"state": "waiting", "root": "<module>", "source": "sys.stdin.readline()"}]


@pytest.mark.parametrize("table", TABLES)
def test_every_column_is_documented(traces, table):
    own = re.search(rf"^\| `{table}` \|.*", MANUAL, re.M)[0]
    common = re.search(r"The first six have .*?\.\n", MANUAL, re.S)[0]
    columns = [row["column_name"] for row in traces.sql(f"DESCRIBE {table}")]
    assert columns
    assert [column for column in columns if f"`{column}`" not in own + common] == []


def test_the_documented_queries_give_rows(traces):
    queries = re.findall(r"```sql\n(.*?)```", MANUAL, re.S)
    assert queries
    for query in queries:
        assert traces.sql(query), query


def test_columns_of_the_same_name_are_both_kept(traces):
    assert traces.sql("SELECT 1 AS a, 2 AS a") == [{"a": 1, "a_1": 2}]


def test_a_wrong_query_is_explained_without_a_traceback(running):
    errors = call_profctl(running.host, "sql", "SELECT nope FROM ranges", code=2).stderr
    assert '"nope"' in errors
    assert "Traceback" not in errors


def test_csv_escapes_a_formula_but_not_a_negative_number(running):
    result = call_profctl(running.host, "sql", "SELECT '=1' AS a, -1 AS b", "--format=csv")
    assert result.stdout.splitlines() == ["a,b", "'=1,-1"]


def test_parquet_holds_every_kind_of_event(running, ranges):
    running.host.profctl("export", "--format", "parquet", "-o", "it's.parquet")
    events = duckdb.read_parquet(str(running.host.root / "it's.parquet"))
    assert set(events["kind"].fetchall()) == {("range",), ("mark",), ("counter",), ("sample",)}
    in_domain = events.filter("domain = 'd'").project("duration_ms, rank").fetchall()
    assert in_domain == [(ranges[0]["duration_ms"], 3)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT name, sum(duration_ms) FROM ranges GROUP BY ALL ORDER BY ALL",
        "SELECT count(*) FROM (SELECT DISTINCT * FROM ranges)",
        "SELECT count(DISTINCT r) FROM ranges r",
        "SELECT max(r.to_json()) FROM ranges r",
        "SELECT count(DISTINCT #5) FROM ranges",
        "SELECT max(e) FROM ranges t(a, b, c, d, e)",
        "SELECT max(COLUMNS('_ms$')) FROM ranges",
        "SELECT count(*) FROM ranges NATURAL JOIN (SELECT 1 AS process) FULL JOIN marks ON false",
        'SELECT max("Function"), count(rank) FROM samples',
        "SELECT count(*), max(value) FROM counters",
    ],
)
def test_leaving_out_unneeded_columns_changes_no_answer(traces, query, monkeypatch):
    answer = traces.sql(query)
    monkeypatch.setattr(tables, "reads_only_named_columns", lambda *_: False)
    assert traces.sql(query) == answer


def test_only_the_columns_that_a_query_names_are_loaded(traces):
    with tables.query(traces._engine, "SELECT max(name) FROM ranges", lambda: None) as (_, rows):
        database = rows.gi_frame.f_locals["result"]
        assert database.execute("SELECT count(name) > 0, count(args) FROM ranges").fetchall() == [
            (True, 0)
        ]
        assert ("marks",) not in database.execute("SHOW TABLES").fetchall()
