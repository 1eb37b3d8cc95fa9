"""Reading other tools' Chrome traces, and files that are not traces."""

import gzip
import itertools
import tracemalloc

import pytest

import profd
from profd.trace.foreign import parsing
from tests.support.analysis import by_name
from tests.support.paths import DATA

# MXNet 1.9.1 wrote this, and then ended without closing it.
MXNET = DATA / "mxnet-1.9.1.json.gz"
# The count and total ms of some operators, from MXNet's own dumps() in that run.
MXNET_TOTALS = {"dot": (3, 5.417), "relu": (3, 2.136), "prepare": (1, 1.158)}

UNREADABLE = pytest.mark.parametrize(
    ("content", "reason"),
    [
        pytest.param(b"", "it is empty", id="empty"),
        pytest.param(b"\x89PNG", "JSON is malformed", id="not JSON"),
        pytest.param(b'{"a": 1}', "missing required field `traceEvents`", id="other JSON"),
        pytest.param(b"[]", "it has no ranges", id="no events"),
        pytest.param(b'[{"ph": "X", "ts": "soon"}]', "$[0].ts", id="time is text"),
        pytest.param(b'[{"ph": "X", "ts": 1e300}]', "times", id="time is huge"),
        pytest.param(b"\x1f\x8b\x08 garbage garbage", "", id="broken gzip"),
    ],
)


def test_mxnets_ranges_add_up_to_its_own_totals():
    totals = {row["name"]: (row["count"], row["total_ms"]) for row in profd.load(MXNET).stats()}
    assert MXNET_TOTALS.items() <= totals.items()


def test_mxnets_counters_are_read():
    (memory,) = profd.load(MXNET).stats("counter", name="Memory: cpu")
    assert memory["max"] == 480_000


def test_a_trace_that_ends_inside_an_event_is_read_as_far_as_it_goes(tmp_path):
    text = gzip.decompress(MXNET.read_bytes())
    end = text.rindex(b'"ph": "E"', 0, text.rindex(b'"name": "relu"'))
    (tmp_path / "truncated.json").write_bytes(text[:end])
    assert by_name(profd.load(tmp_path / "truncated.json").stats())["dot"]["count"] == 3


@UNREADABLE
def test_an_unreadable_file_is_named_with_the_reason(tmp_path, content, reason):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(profd.Error, match=r"bad\.json is not a trace: .") as caught:
        profd.load(tmp_path / "bad.json")
    assert reason in str(caught.value)


@UNREADABLE
def test_an_unreadable_file_in_a_folder_is_skipped(tmp_path, caplog, content, reason):
    (tmp_path / "bad.json").write_bytes(content)
    (tmp_path / "good.json.gz").write_bytes(MXNET.read_bytes())
    assert profd.load(tmp_path).stats()
    assert f"skipped a file: {tmp_path}/bad.json" in caplog.text
    assert reason in caplog.text


GOOD_EVENT = b'{"ph": "X", "name": "good", "ts": 1, "dur": 1}'


@pytest.mark.parametrize(
    ("event", "problem"),
    [
        (b'{"ph": "X", "name": "x", "ts": null}', "with no usable time"),
        (b'{"ph": "X", "name": "x"}', "with no usable time"),
        (b'{"ph": "X", "name": "x", "ts": NaN}', "with no usable time"),
        (b'{"ph": "X", "name": "x", "ts": 1, "dur": 1e300}', "with no usable time"),
        (b'{"ph": "E", "ts": 5}', "with an end but no beginning"),
        (b'{"ph": "C", "ts": 5, "args": {"a": null}}', "with a counter that is not a number"),
    ],
)
def test_an_unusable_event_is_left_out_with_a_warning(tmp_path, caplog, event, problem):
    (path := tmp_path / "trace.json").write_bytes(b"[%b, %b]" % (event, GOOD_EVENT))
    assert list(by_name(profd.load(path).stats())) == ["good"]
    assert caplog.messages == [f"{path}: left out 1 event {problem}"]


def peak_memory_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_huge_file_that_is_no_trace_is_skipped_without_being_read(tmp_path, caplog):
    member = gzip.compress(b'{"text": "a line of a dataset"}\n' * 2**18)  # 8 MB
    (tmp_path / "dataset.json.gz").write_bytes(member * 250)
    (tmp_path / "trace.json").write_bytes(b"[%b]" % GOOD_EVENT)
    assert peak_memory_of(lambda: profd.load(tmp_path)) < 50 * 10**6
    (warning,) = caplog.messages
    assert "dataset.json.gz is not a trace: it has no events in its first 16" in warning


def test_a_trace_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_BYTES", 10**6)
    (path := tmp_path / "trace.json.gz").write_bytes(
        gzip.compress(b"[" + (GOOD_EVENT + b",") * 10**5)
    )
    with pytest.raises(profd.Error, match=r"has over 1.* MB of JSON, which is the limit"):
        profd.load(path)


@pytest.mark.parametrize(
    ("ending", "is_cut"), [(b"", False), (b",\n", False), (b', {"ph": "X', True)]
)
def test_only_a_trace_that_ends_within_an_event_is_called_cut_short(
    tmp_path, caplog, ending, is_cut
):
    (path := tmp_path / "trace.json").write_bytes(b"[" + GOOD_EVENT + ending)
    assert list(by_name(profd.load(path).stats())) == ["good"]
    assert caplog.messages == ([f"{path} is cut short; reading what is whole"] if is_cut else [])


def load_events(tmp_path, *events):
    (path := tmp_path / "trace.json").write_text(f"[{', '.join(events)}]")
    return profd.load(path)


def test_nanoseconds_on_epoch_times_are_exact(tmp_path):
    """As doubles, these times are rounded to 250 ns, and the inner range would end last."""
    rows = load_events(
        tmp_path,
        '{"ph": "X", "name": "outer", "ts": 1712195495406752.120, "dur": 1.010}',
        '{"ph": "X", "name": "inner", "ts": 1712195495406752.130, "dur": 0.999}',
    ).stats("scope")
    assert [(row["name"], row["depth"], row["self_ms"]) for row in rows] == [
        *(("outer", 0, 0.000011), ("inner", 1, 0.000999))
    ]


def test_async_pairs_with_one_id_nest(tmp_path):
    edges = ("b", 20), ("e", 50), ("b", 10), ("e", 110)  # clang writes the inner pair first
    events = (f'{{"ph": "{ph}", "name": "Source", "id": 0, "ts": {ts}}}' for ph, ts in edges)
    (row,) = load_events(tmp_path, *events).stats()
    assert (row["count"], row["self_ms"]) == (2, 0.1)


def test_one_trace_in_two_forms_counts_once(tmp_path):
    (tmp_path / "perfetto_trace.json").write_bytes(b'{"traceEvents": [%b]}' % GOOD_EVENT)
    with_more = b'{"metadata": {"highres-ticks": true},"traceEvents":[%b,{}]}' % GOOD_EVENT
    (tmp_path / "host.trace.json.gz").write_bytes(gzip.compress(with_more))
    assert [row["count"] for row in profd.load(tmp_path).stats()] == [1]


def test_a_trace_with_no_steps_or_requests_has_no_slow_ones(tmp_path):
    lengths = [10_000] * 60 + [3_000_000] + [80_000] * 60
    starts = itertools.accumulate(lengths, initial=0)
    events = (
        f'{{"ph": "X", "name": "ParseClass", "ts": {start}, "dur": {length}}}'
        for start, length in zip(starts, lengths, strict=False)
    )
    assert load_events(tmp_path, *events).advise() == []


def test_the_categories_of_2021_are_understood(tmp_path):
    traces = load_events(
        tmp_path,
        '{"ph": "X", "cat": "Operator", "name": "aten::mm", "pid": 5, "tid": "5", "ts": 0,'
        ' "dur": 9, "args": {"External id": 1}}',
        '{"ph": "X", "cat": "Runtime", "name": "cudaLaunchKernel", "pid": 5, "tid": "5", "ts": 1,'
        ' "dur": 5, "args": {"correlation": 3, "external id": 1}}',
        '{"ph": "X", "cat": "Kernel", "name": "gemm", "pid": 0, "tid": "stream 7", "ts": 9,'
        ' "dur": 50, "args": {"correlation": 3, "external id": 1, "device": 0, "stream": 7}}',
    )
    assert [(row["name"], row["range"]) for row in traces.stats("kernel")] == [("gemm", "aten::mm")]


def test_like_traces_of_other_times_both_count(tmp_path):
    for base in 1, 2:
        text = b'{"baseTimeNanoseconds": %d000000000, "traceEvents": [%b]}' % (base, GOOD_EVENT)
        (tmp_path / f"{base}.json").write_bytes(text)
    assert [row["count"] for row in profd.load(tmp_path).stats()] == [2]


def test_jaxs_annotated_ranges_are_steps(tmp_path, caplog):
    step = '{"ph": "X", "name": "train", "ts": 5, "dur": 9, "args": {"step_num": "12"}}'
    assert [row["name"] for row in load_events(tmp_path, step, "{}").stats("step")] == ["train 12"]
    assert caplog.messages == []
