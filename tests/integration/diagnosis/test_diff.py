"""`profctl diff` of two training runs: the change in step time, and why."""

import json
import re

import pytest

from tests.support.analysis import call_profctl
from tests.support.built_job import WAITING, BuiltJob, stack


def record(root, logging_ms=0, torch="2.12.0", **how):
    job = BuiltJob(root)
    trainer = job.start(torch=torch)
    trainer.run(150, lambda _: trainer.spend(logging_ms, stack("log_metrics"), WAITING), **how)
    job.load()
    return root


def test_it_opens_with_the_step_time_and_then_gives_the_line_and_the_versions(host, tmp_path):
    runs = record(tmp_path / "a"), record(tmp_path / "b", logging_ms=20, torch="2.13.0")
    first, *rest = call_profctl(host, "diff", *runs).stdout.splitlines()
    figures = re.fullmatch(r"A step takes (.*) ms in A and (.*) ms in B, .*: (.*)% slower.", first)
    assert list(map(float, figures.groups())) == pytest.approx([40, 60, 50], rel=0.05)
    assert "  Where: log_metrics (/job/parts.py:7)" in rest
    assert "  torch went from 2.12.0 to 2.13.0." in rest


def test_it_lists_no_layer_that_only_shared_in_a_general_slowdown(host, tmp_path):
    runs = record(tmp_path / "a"), record(tmp_path / "b", slower=1.4, layer_ms=8)
    table = call_profctl(host, "diff", *runs).stdout.partition("CHANGE")[2]
    assert [line.split()[-1] for line in table.splitlines()[1:]] == ["step", "Net", "Net.1"]
    rows = json.loads(
        call_profctl(host, "diff", *runs, "--format=json", "--fail-above=5%", code=1).stdout
    )
    assert {row["name"]: row["verdict"] for row in rows}["Net.0"] == "general"


def test_a_checkpoint_in_each_step_is_the_reason_and_no_layer_is(host, tmp_path):
    job = BuiltJob(tmp_path / "b")
    trainer = job.start()
    trainer.run(150, lambda _: trainer.work("torch.save", "checkpoint", 30))
    job.load()
    opening = call_profctl(host, "diff", record(tmp_path / "a"), tmp_path / "b").stdout.partition(
        "CHANGE"
    )[0]
    assert "Its phase `checkpoint` took" in opening
    assert "Net" not in opening
