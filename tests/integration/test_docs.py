"""The docs' examples run. Those in C and Perl are with the tests of their clients."""

import gzip
import json
import shutil
import sys

import pytest

from tests.support.docs import blocks, command_lines, page  # noqa: F401
from tests.support.host import BIN
from tests.support.paths import CHECKOUT
from tests.support.requirements import require
from tests.support.torch_trace import TorchTrace
from tests.support.traces import Trace

PYTHON_EXAMPLES = blocks("README.md", "python") + blocks("docs/python.md", "python")
READ_ONLY_COMMANDS = {
    "advise",
    "diff",
    "export",
    "list",
    "report",
    "sql",
    "stacks",
    "stats",
    "status",
}


def run_example(host, code):
    (host.root / "example.py").write_text(code)
    host.run(sys.executable, "example.py")


def can_run(name, words):
    """False for what needs a cluster or a running job, or may rightly fail."""
    if name not in READ_ONLY_COMMANDS or {"--dask", "--fail-above", "--pid"} & set(words):
        return False
    return (name, words[:1]) != ("stacks", ["--job"])


@pytest.fixture
def recorded_jobs(host, shared_daemon):
    """The jobs and the files that the examples name."""
    for job, file in ("4711", "trace"), ("4711", "main"), ("4712", "branch"):
        host.start("client/docs_job", env={"PROFD_JOB": job, "RANK": 0}).finish()
        host.profctl("dump", "-o", f"{file}.json.gz")
    TorchTrace().steps(lambda trace: trace.layers(500)).save(host.root / "kernels.json")
    host.profctl("export", "kernels.json", "-o", "capture.json.gz")
    torchs_own = gzip.compress((host.root / "kernels.json").read_bytes())
    (host.root / "torch_trace.json.gz").write_bytes(torchs_own)


@pytest.mark.parametrize("code", PYTHON_EXAMPLES, ids=range(len(PYTHON_EXAMPLES)))
def test_python_example_records_without_loss(host, shared_daemon, code):
    run_example(host, code)
    trace = Trace(*shared_daemon.dump())
    assert trace.slices()
    assert trace.lost() == {}


@pytest.mark.long
def test_read_only_command_lines_succeed(host, recorded_jobs):
    stand_ins = {"/shared/traces": host.output_dir, "job:$SLURM_JOB_ID": "job:4711"}
    original = shutil.copy(host.root / "trace.json.gz", host.root / "original")
    lines = [(name, words) for name, *words in command_lines() if can_run(name, words)]
    assert {name for name, _ in lines} == READ_ONLY_COMMANDS
    for name, words in lines:
        shutil.copy(original, host.root / "trace.json.gz")  # an example may have overwritten it
        host.profctl(name, *(stand_ins.get(word, word) for word in words))


def test_notebook_example_runs(host, recorded_jobs):
    (code,) = blocks("docs/analysis.md", "python")
    run_example(host, code)


def test_socat_example_records(host, shared_daemon):
    require(shutil.which("socat"), "socat")
    (script,) = blocks("docs/frames.md", "sh")
    trace = Trace(*json.loads(host.run("sh", "-c", script).stdout)["paths"])
    assert trace.outline() == [("conv", 0), ("saved", 0)]
    assert trace.counter("queue") == [12]


def test_kubernetes_manifest_is_valid(host):
    host.run(BIN / "kubernetes-validate", "--strict", CHECKOUT / "examples/daemonset.yaml")
