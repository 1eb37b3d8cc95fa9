"""Traces keep the source of the user's own files, unless `send_source` is false."""

import json

import pytest

from tests.support.host import SharesOneHost
from tests.support.sampling import Collector, inside, start_unmodified
from tests.support.traces import Trace


def text_of(trace):
    return json.dumps(trace.events, ensure_ascii=False)


def module_text(name):
    """A module that records a range of this name, and has characters that JSON must escape."""
    return (
        "import profd\n"
        "def work():\n"
        f'    with profd.range("{name}", traceback=True): pass  # {name} "\\\\" }}\n'
    )


LATIN_1_MODULE = "# coding: latin-1\n" + module_text("é")


@pytest.mark.xdist_group("copied trace")
class TestCopiedTrace(SharesOneHost):
    """A copy of the traces, read after the daemon and all the source files have gone."""

    @pytest.fixture(scope="class")
    @staticmethod
    def folder(host, daemon_pool):
        (host.root / "venv/site-packages").mkdir(parents=True)
        (host.root / "venv/site-packages/installed.py").write_text(module_text("installed"))
        (host.root / "mine.py").write_text(module_text("first"), "utf-8-sig", newline="\r\n")
        (host.root / "latin.py").write_text(LATIN_1_MODULE, "latin-1")
        (host.root / "unused.py").write_text("PASSWORD = 'never on a stack'")
        with daemon_pool.lend(host) as daemon:
            program = host.start("client/reloaded_modules")
            program.reached()
            (host.root / "mine.py").write_text(module_text("the second"))
            program.go_on()
            program.finish()
            daemon.dump()
            folder = host.copy_output(host.root / "copy")
        for path in host.root.glob("*.py"):
            path.unlink()
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def trace(host, folder):
        return Trace(host.export(folder, "--source"))

    def test_each_range_shows_the_source_as_it_was_when_it_ran(self, trace):
        stacks = trace.code()
        source = {r["name"]: stacks[r["args"]["stack_id"]][-1].source for r in trace.ranges()}
        assert source == {
            "first": module_text("first"),
            "the second": module_text("the second"),
            "é": LATIN_1_MODULE,
            "installed": None,
        }

    def test_the_standard_library_has_no_source(self, trace):
        through_json = trace.code()[trace.marks("json")[0]["args"]["stack_id"]]
        assert [bool(frame.source) for frame in through_json] == [True, False, False, False, True]

    def test_each_file_is_stored_once(self, trace):
        assert text_of(trace).count("This comment is in the main program only.") == 1

    def test_a_file_that_is_on_no_stack_is_left_out(self, trace):
        assert "PASSWORD" not in text_of(trace)

    def test_perfetto_reads_the_export(self, trace):
        assert len(trace.slices()) == 7

    def test_an_export_of_the_export_keeps_the_source(self, host, trace):
        assert Trace(host.export(*trace.paths, "--source")).code() == trace.code()

    def test_an_export_has_no_source_by_default(self, host, folder, trace):
        assert "import profd" in text_of(trace)
        assert "import profd" not in text_of(Trace(host.export(folder)))


def test_every_file_has_the_source_that_its_samples_need(host):
    daemon = host.daemon(sample_rate=200)
    start_unmodified(host, "client/hot_loop")
    is_spinning = inside("spin")
    for _ in range(2):
        assert "the hot line" in Collector(daemon).wait_for(1, is_spinning)[0].python[-1].source
    samples = filter(is_spinning, Trace(host.export("--source")).samples())
    lines = {sample.args.get("code") for sample in samples}
    assert lines & {"while True:  # the hot line", "pass  # the hot line"}
    assert "the hot line" not in text_of(Trace(host.export()))


@pytest.mark.parametrize("how", ["daemon", "environment", "config"])
def test_send_source_false_keeps_source_out(host, how):
    daemon = host.daemon(sample_rate=200, send_source=how != "daemon")
    setting = "false" if how == "environment" else None
    program = host.start("client/secret_loop", env={"PROFD_SEND_SOURCE": setting})
    program.reached()
    if how == "config":
        host.profctl("config", "--pid", program.pid, "send_source=false")
        daemon.dump()
    program.go_on()
    collector = Collector(daemon)
    collector.wait_for(3, inside("spin"))
    assert "trade secret" not in text_of(Trace(*collector.paths))


def test_send_source_false_applies_to_a_thread_that_is_already_waiting(host, shared_daemon):
    program = start_unmodified(host, "client/secret_wait")
    is_blocked = inside("block", "waiting")
    assert "trade secret" in Collector(shared_daemon).wait_for(1, is_blocked)[0].python[-1].source
    host.profctl("config", "--pid", program.pid, "send_source=false")
    shared_daemon.dump()
    collector = Collector(shared_daemon)
    collector.wait_for(1, is_blocked)
    assert "trade secret" not in text_of(Trace(*collector.paths))


def test_searching_for_source_does_not_disturb_the_program(host, trace_of):
    (host.root / "lazy.py").write_text("print('loaded')")
    trace = trace_of("client/awkward_sources")
    assert trace.output == ""
    assert len(trace.marks("m")) == 3
