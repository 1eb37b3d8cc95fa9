"""Other tools' Chrome traces are exported in a form that Perfetto reads."""

import json
import re

import pytest

from tests.support.analysis import call_export
from tests.support.paths import DATA
from tests.support.torch_trace import TorchTrace
from tests.support.traces import Trace

LAUNCH = {"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9}
KERNEL = {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7}
EVENTS = [
    {"ph": "M", "name": "thread_name", "pid": 9, "tid": 9, "args": {"name": "trainer"}},
    LAUNCH | {"ts": 1.5, "dur": 2, "args": {"correlation": 4}},
    KERNEL | {"ts": 5, "dur": 9, "args": {"correlation": 4, "id": "x", "loss": float("nan")}},
    {"ph": "B", "name": "never ends", "pid": "text", "tid": "text", "ts": 2},
]


@pytest.fixture
def trace(host):
    """The export of EVENTS, from a file with a byte order mark and no closing bracket."""
    (host.root / "a.json").write_text("\ufeff" + json.dumps(EVENTS)[:-1] + ",\r\n")
    return Trace(call_export(host, "a.json"))


def test_a_kernel_gets_a_flow_from_its_launch(trace):
    assert trace.flows() == [("cudaLaunchKernel", "gemm")]


def test_a_thread_keeps_its_name(trace):
    assert trace.threads()[9] == "trainer"


def test_a_stream_is_drawn_under_the_program_that_launched_on_it(trace):
    kernel = trace.one("gemm")
    assert (kernel["pid"], trace.threads()[kernel["tid"]]) == (9, "cuda:0 stream 7")


def test_a_range_that_never_ends_lasts_to_the_end_of_the_trace(trace):
    durations = {(each["name"], each["dur"]) for each in trace.fragments()}
    assert durations >= {("gemm", 9), ("never ends", 12)}


def test_mxnets_trace_is_exported(host):
    assert Trace(host.export(DATA / "mxnet-1.9.1.json.gz")).outline().count(("dot", 0)) == 3


def range_at(name, tid, ts, dur=10, **more):
    return {"ph": "X", "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur} | more


def flow_point(phase, id, tid, ts, **more):
    return {"ph": phase, "name": "f", "cat": "f", "id": id, "pid": 1, "tid": tid, "ts": ts} | more


def test_every_flow_that_perfetto_draws_is_kept(host):
    events = [
        *(range_at(name, 1 + n % 2, 20 * n) for n, name in enumerate("abcdef")),
        range_at("inner", 1, 2, 5),
        *(flow_point("s", 1, 1, 3), flow_point("t", 1, 2, 25), flow_point("f", 1, 1, 45, bp="e")),
        *(flow_point("s", 2, 1, 9), flow_point("f", 2, 2, 55)),  # it ends at the next range
        *(flow_point("s", 1, 1, 82), flow_point("f", 1, 2, 102, bp="e")),  # an id is used again
        range_at("g", 1, 200, bind_id="0x7", flow_out=True),
        range_at("h", 2, 220, bind_id="0x7", flow_in=True),
    ]
    (host.root / "a.json").write_text(json.dumps({"traceEvents": events}))
    expected = [("a", "d"), ("b", "c"), ("e", "f"), ("g", "h"), ("inner", "b")]
    assert sorted(Trace(call_export(host, "a.json")).flows()) == expected


def test_perfetto_drops_no_range_that_overlaps_another(host):
    events = [range_at("a", 1, 0), range_at("b", 1, 5), range_at("c", 1, 9.999)]
    (host.root / "a.json").write_text(json.dumps(events))
    assert sorted(each["name"] for each in Trace(call_export(host, "a.json")).slices()) == [*"abc"]


def test_an_export_keeps_the_gpus_figures(host):
    path = TorchTrace().steps(lambda trace: trace.layers(50)).save(host.root / "a.json")
    before, after = (host.rows("stats", p, "--by", "gpu") for p in (path, call_export(host, path)))
    assert before == after
    assert before[0]["count"] == 160


def test_diff_compares_kernels_and_the_gpus_time(host):
    for name, length in ("a.json", 100), ("b.json", 200):
        TorchTrace().steps(lambda trace, us=length: trace.layers(us)).save(host.root / name)
    output = host.profctl("diff", "a.json", "b.json").stdout
    assert "compute: 4.0 ms in A and 8.0 ms in B" in output
    assert re.search(r"\+100% .* k3 \(on the GPU\)", output)
    assert "ProfilerStep" not in output
