"""The call site of each name, and the whole stacks that `traceback=True` keeps."""

import json

import pytest

from tests.support.host import until
from tests.support.paths import PROGRAMS, line_of
from tests.support.traces import Trace

pytestmark = pytest.mark.xdist_group("tracebacks")


def location(frame):
    """The function without its scope, which Python 3.10 does not give, and the line."""
    return frame.function.rpartition(".")[2], frame.line


def stack_of(stacks, event):
    return [location(frame) for frame in stacks[event["args"]["stack_id"]]]


def export_of(trace):
    return Trace(trace.host.export(*trace.paths))


class TestCallSites:
    @pytest.fixture(scope="class")
    @staticmethod
    def trace(module_trace_of):
        return module_trace_of("client/call_sites")

    def line(self, name):
        return line_of(PROGRAMS / "client/call_sites.py", f"# site of {name}")

    def test_each_name_has_the_site_of_its_first_use(self, trace):
        sites = trace.call_sites()
        assert {name: location(frame) for name, frame in sites.items()} == {
            "decorated": ("decorated", self.line("decorated")),
            "with": ("work", self.line("with")),
            "pushed": ("work", self.line("pushed")),
            "started": ("work", self.line("started")),
            "conv": ("work", self.line("conv")),
            "conv#1": ("work", self.line("conv")),
            "marked": ("work", self.line("marked")),
            "own": ("<module>", self.line("own")),
        }
        assert {frame.file for frame in sites.values()} == {f"{trace.host.root}/call_sites.py"}

    def test_only_the_first_range_of_a_name_shows_its_site(self, trace):
        site = f"work ({trace.host.root}/call_sites.py:{self.line('with')})"
        shown = [each["args"].get("call_site") for each in trace.ranges("with")]
        assert shown == [site, None, None]

    def test_the_programs_own_args_of_the_same_names_are_kept(self, trace):
        own = {"call_site": 1, "stack_id": 2, "traceback": 3}
        assert trace.one("own")["args"].items() >= own.items()

    def test_an_export_keeps_the_sites(self, trace):
        assert len(trace.call_sites()) == 8
        assert export_of(trace).call_sites().keys() == trace.call_sites().keys()


class TestWholeStacks:
    @pytest.fixture(scope="class", params=["written", "exported"])
    @staticmethod
    def trace(request, module_trace_of):
        written = module_trace_of("client/whole_stacks")
        trace = written if request.param == "written" else export_of(written)
        trace.script = written.host.root / "whole_stacks.py"
        return trace

    def line(self, comment):
        return line_of(PROGRAMS / "client/whole_stacks.py", f"# {comment}")

    def test_a_reused_range_has_the_stack_of_each_entry(self, trace):
        stacks = trace.code()
        *inner, last = (stack_of(stacks, each) for each in trace.ranges("reused"))
        expected = [
            ("<module>", self.line("calls outer")),
            ("outer", self.line("in outer")),
            ("unusual_function_name", self.line("in the loop")),
        ]
        assert inner == [expected] * 500
        assert last == [("<module>", self.line("at the top level"))]

    def test_stacks_of_decorators_and_marks_end_at_the_caller(self, trace):
        (mark,) = trace.marks("mark")
        ends = [stack_of(trace.code(), event)[-1] for event in (trace.one("decorated"), mark)]
        assert ends == [
            ("unusual_function_name", self.line("calls the decorated function")),
            ("unusual_function_name", self.line("records the mark")),
        ]

    def test_traceback_false_keeps_no_stack(self, trace):
        assert "stack_id" not in trace.one("plain")["args"]

    def test_the_first_use_shows_its_stack_as_text_beside_the_programs_own_arg(self, trace):
        args = trace.ranges("reused")[0]["args"]
        assert args["traceback"][1] == f"outer ({trace.script}:{self.line('in outer')})"
        assert args["traceback_"] == 1

    def test_a_file_does_not_repeat_a_stack_for_each_range(self, trace):
        assert 0 < json.dumps(trace.events).count("unusual_function_name") < 12

    def test_perfetto_reads_every_range(self, trace):
        assert len(trace.slices()) == 504


def test_a_range_keeps_its_traceback_through_rotation_death_and_fork(host, shared_daemon):
    path = host.copy_program("client/hang_after_fork")
    program = host.start("client/hang_after_fork")
    program.reached()
    shared_daemon.dump()
    program.kill()
    program.wait()
    last_file = Trace(*shared_daemon.dump())
    exported = Trace(host.export("--source"))
    for trace in last_file, exported:
        assert stack_of(trace.code(), trace.one("hung")) == [
            ("<module>", line_of(path, "# in the parent")),
            ("hang", line_of(path, '"hung"')),
        ]
    (frame,) = exported.code()[exported.one("child")["args"]["stack_id"]]
    assert frame.line == line_of(path, '"child"')
    assert frame.source == path.read_text()


class TestFullFrameTable:
    @pytest.fixture(scope="class")
    @staticmethod
    def trace(module_trace_of):
        return module_trace_of("client/too_many_frames", code=1)

    def test_further_stacks_are_left_out_and_counted(self, trace):
        marks = trace.marks("m")
        assert len(marks) == 9000
        assert 0 < sum("stack_id" not in mark["args"] for mark in marks) == trace.lost()["clipped"]

    def test_call_sites_and_uncaught_exceptions_still_get_frames(self, trace):
        assert "late" in trace.call_sites()
        assert trace.marks("uncaught exception")[0]["args"]["traceback"]


def test_stacks_still_resolve_after_a_write_has_failed(host):
    daemon = host.daemon(compress=False, sampler="off")
    program = host.start("client/marks_around_a_failure")
    program.reached()
    (partial,) = until(lambda: [p for p in host.partial_files() if b"before" in p.read_bytes()])
    prlimit = ("prlimit", f"--pid={daemon.process.pid}")
    host.run(*prlimit, f"--fsize={partial.stat().st_size}:")
    program.advance()
    until(lambda: "disk_full" in daemon.status()["lost"])
    host.run(*prlimit, "--fsize=unlimited:")
    program.advance()
    trace = Trace(*daemon.dump())
    marks = [mark for mark in trace.marks() if mark["cat"] == "mark"]
    functions = [trace.code()[mark["args"]["stack_id"]][-1].function for mark in marks]
    assert functions == [mark["name"] for mark in marks] == ["before", "during", "before"]
