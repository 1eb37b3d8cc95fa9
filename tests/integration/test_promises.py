"""What has been released stays. In tests/data/released, lines and files are only ever added."""

import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
import typing
from collections import Counter
from importlib.metadata import files
from pathlib import Path

import duckdb
import pytest

import profd
import profd.aio
import profd.torch
from profd import config, protocol
from profd.analysis.notebook import Traces
from profd.analysis.outcomes import Outcome
from profd.analysis.stats import VIEWS, Request
from profd.cli.main import COMMANDS, parser_of
from profd.daemon.main import _parser as daemon_parser
from profd.diagnosis.account import ALL_PHASES
from profd.diagnosis.advice import CHECKS
from profd.events import Loss
from profd.summaries import writer
from profd.summaries.jobs import Summarize
from tests.support.frames import exchange, unframe
from tests.support.paths import CHECKOUT, DATA
from tests.support.traces import Trace

RELEASED = DATA / "released"
PRIVATE_FRAMES = (
    protocol.Attach,
    protocol.Wake,
    protocol.ListTraces,
    protocol.ListFindings,
    protocol.OpenTrace,
    protocol.CommandExit,
)


def python_names(title, thing):
    yield title
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:
        parameters = ()
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        need = "required" if each.default is each.empty else "optional"
        yield f"{title}({each.name}) {need}" + f" at {position}" * is_positional
    if inspect.isclass(thing) and not issubclass(thing, Exception):
        for name in (name for name in dir(thing) if not name.startswith("_")):
            yield from python_names(f"{title}.{name}", getattr(thing, name))


def public_interface():
    for module in profd, profd.aio, profd.asgi, profd.torch:
        for name in set(module.__all__) - {"aio", "asgi"}:
            yield from python_names(f"{module.__name__}.{name}", getattr(module, name))
    for name in "stats", "sql", "advise":
        yield from python_names(f"profd.load().{name}", getattr(Traces, name))
    for name in COMMANDS:
        for action in parser_of(name)._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                choices = VIEWS if (name, flag) == ("stats", "--by") else action.choices
                yield from (f"profctl {name} {flag} {c}".strip() for c in choices or [""])
    for view in "name", "scope", "code":  # the views whose sorts the docs list
        yield from (f"profctl stats --by {view} --sort {sort}" for sort in Request(view)._sorts)
    flags = {flag for action in daemon_parser()._actions for flag in action.option_strings}
    yield from (f"profd {flag}" for flag in flags - {"--private"})
    settings = *config.SETTINGS, *config.ALIASES, *config.ENVIRONMENT_ONLY
    yield from (f"setting {name}" for name in settings)
    yield from (f"check {name}" for name in CHECKS)
    yield from (f"phase {name}" for name in ALL_PHASES)
    yield from (f"outcome {each.value}" for each in Outcome)
    yield from (f"loss {cause.name}" for cause in Loss)
    perl = (CHECKOUT / "clients/perl/lib/Profd.pm").read_text()
    yield from (f"Perl {name}" for name in re.findall(r"^sub ([a-z]\w*)", perl, re.MULTILINE))
    for message in set(typing.get_args(protocol.Inbound)) - set(PRIVATE_FRAMES):
        tag = message.__struct_config__.tag
        yield from (f"frame {tag} {field}" for field in ("type", *message.__struct_fields__))
    library = next(file for file in files("profd") if file.name == "libprofd.so.1").locate()
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()
    yield from (f"C {name}" for name in symbols if "@@" in name and "_core_" not in name)


def test_the_public_names_commands_and_settings():
    pinned, now = (
        set((RELEASED / "interface.txt").read_text().splitlines()),
        set(public_interface()),
    )
    assert pinned - now == set(), "these were released, and must keep working"
    assert now - pinned == set(), "these would stay for good; if that is meant, pin them"


def test_a_released_program_records_the_same(host, shared_daemon):
    host.run(sys.executable, RELEASED / "program.py")
    trace = Trace(*shared_daemon.dump())
    assert trace.lost() == {}
    work = {"step": 0, "samples": 32, "tokens": 4096, "flops": 2.5e12}
    assert trace.one("step")["args"].items() >= work.items()
    for event in *map(trace.one, ("op", "pushed", "started")), *trace.marks("mark"):
        assert event["args"].items() >= {"domain": "llm", "user": 7}.items()
    assert trace.one("pushed")["cat"] == trace.marks("mark")[0]["cat"] == "mine"
    assert trace.counter("db.queue") == [12]


def test_traces_of_format_1_open_whole(host):
    folder = RELEASED / "format-1"
    written, joined = Trace(*sorted(folder.glob("*.gz"))), Trace(host.export(folder, "--source"))

    def facts(trace):
        ranges = [(e["name"], e["args"]["id"], "unfinished" in e["args"]) for e in trace.ranges()]
        samples = [(s.args["weight"], s.functions, s.python[:1]) for s in trace.samples()]
        counters = [set(trace.counter(name)) for name in ("loss", "utilization", "rss")]
        return sorted(ranges), sorted(samples), counters, [e["name"] for e in trace.marks()]

    assert facts(joined) == facts(written)
    ranges, samples, counters, marks = facts(written)
    assert ranges and samples and marks and all(counters)
    assert joined.slices() and joined.flows() == [("load", "forward")] * 4
    traces = profd.load(folder)
    for view, expected in json.loads((RELEASED / "format-1-stats.json").read_text()).items():
        for row, then in zip(traces.stats(view), expected, strict=True):
            for key, value in then.items():
                assert row[key] == (pytest.approx(value, 0.02) if type(value) is float else value)
    assert [each["check"] for each in traces.advise()][:1] == ["crash"]


@pytest.mark.parametrize("format", [1, 2])
def test_summaries_of_each_format_open_whole(format):
    """Of format 1, one is of the simulated GPU and one is compacted. Of 2, both are real jobs'."""
    traces = profd.load(RELEASED / f"summaries-{format}")
    then = json.loads((RELEASED / f"summaries-{format}.json").read_text())
    sorts = {"code": "self"}  # the default order now leaves out idle helpers' time
    answers = {view: traces.stats(view, sort=sorts.get(view), limit=6) for view in then["stats"]}
    answers["steps"] = traces.sql("FROM steps ORDER BY time_ns DESC, process LIMIT 4")
    for view, expected in (then["stats"] | {"steps": then["steps"]}).items():
        for row, old in zip(answers[view], expected, strict=True):
            for key, value in old.items():
                assert row[key] == (pytest.approx(value) if type(value) is float else value)
    assert {each["check"] for each in traces.advise()} >= set(then["checks"])


def test_summaries_of_both_formats_are_read_together():
    def phases(*formats):
        traces = profd.load([RELEASED / f"summaries-{each}" for each in formats])
        return Counter({row["name"]: row["total_ms"] for row in traces.stats("phase")})

    old, new = phases(1), phases(2)
    assert old["backward"] > 0
    assert +phases(1, 2) == pytest.approx(old + new)


def test_a_new_summary_adds_up_with_those_of_format_1():
    """So the hashes of names and scopes are the same."""
    old, traces = RELEASED / "summaries-1", RELEASED / "format-1"
    compacted = next(old.glob("*.compacted.*"))
    scopes = (
        "SELECT DISTINCT s.scope, s.name_id FROM (SELECT unnest(scopes) AS s FROM read_parquet(?))"
    )
    with tempfile.TemporaryDirectory() as scratch, duckdb.connect() as database:
        for trace in traces.glob("*.gz"):
            writer.do(Summarize(Path(shutil.copy(trace, scratch))), database, Path(scratch))
        new = database.execute(scopes, [f"{scratch}/*.parquet"]).fetchall()
        assert sorted(new) == sorted(database.execute(scopes, [str(compacted)]).fetchall()) != []


@pytest.mark.parametrize("encoding", ["jsonl", "msgpack"])
def test_a_recorded_conversation(daemon, encoding):
    answer = exchange(daemon.socket, (RELEASED / f"client.{encoding}").read_bytes())
    replies = (
        unframe(answer) if encoding == "msgpack" else list(map(json.loads, answer.splitlines()))
    )
    then = json.loads((RELEASED / "daemon-replies.json").read_text())
    for reply, (kind, keys) in zip(replies, then, strict=True):
        assert reply["type"] == kind and reply.keys() >= set(keys)
    trace = Trace(*replies[-1]["paths"])
    assert trace.outline()[:3] == [("request", 0), ("conv", 1), ("conv#1", 1)]
    assert (
        trace.one("request")["args"].items() >= {"user": 7, "tokens": 128, "domain": "llm"}.items()
    )
    assert trace.flows() == [("request", "reply")] and trace.counter("queue") == [12]
    assert trace.lost() == {"bad_frame": 1, "not_sent": 2}
    assert {"rank": 3, "job": "4711"}.items() <= trace.processes()[
        trace.one("reply")["pid"]
    ].items()
