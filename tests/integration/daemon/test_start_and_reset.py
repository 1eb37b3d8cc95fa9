"""A daemon's start and end: a signal as it starts, a slow disk, and a reset of the host."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import profd
from profd.daemon.processes import boot_id
from tests.support.analysis import call_profctl, only_finding
from tests.support.frames import frame
from tests.support.host import BIN, TIMEOUT, files_under, until
from tests.support.native import SOURCES, compile_c
from tests.support.traces import Trace


def test_a_sigterm_during_start_up_loses_no_client(host):
    with socket.socket(socket.AF_UNIX) as client:
        daemon = host.spawn(BIN / "profd", "--config", host.root / "empty.toml")
        until(lambda: client.connect_ex(str(host.socket)) == 0, pause=0)
        client.sendall(frame({"type": "mark", "name": "early"}))
        daemon.terminate()
        assert daemon.wait(TIMEOUT) == 0
    assert len(Trace(*host.files()).marks("early")) == 1


class TestSlowDisk:
    @pytest.fixture
    def daemon(self, host):
        library = compile_c(host, "slow.so", SOURCES / "slow_fsync.c", "-shared", "-fPIC")
        (host.root / "fsyncs").touch()
        return host.daemon(env={"LD_PRELOAD": library}, compress=False)

    @staticmethod
    def synced(host):
        return (host.root / "fsyncs").read_text().splitlines()

    def test_a_file_gets_its_name_only_after_fsync_and_recording_goes_on(self, host, daemon):
        (host.root / "hold").touch()
        host.start("analysis/single_range", "first").finish()
        with ThreadPoolExecutor() as threads:
            dump = threads.submit(daemon.dump)
            try:
                until(lambda: partial_with(host, b'"profd_end","pid":0,"args":{"processes"'))
                host.start("analysis/single_range", "second").finish()
                until(lambda: partial_with(host, b'"second"'), "recording during the fsync")
                assert host.files() == []
                assert not dump.done()
            finally:
                (host.root / "hold").unlink()
            (path,) = dump.result(TIMEOUT)
        assert Trace(path).names() == ["first"]
        assert str(path.parent) in self.synced(host)

    def test_the_open_file_is_synced_again_and_again(self, host, daemon):
        host.start("daemon/hold_ranges", "x").reached()
        until(lambda: sum(path.endswith(".partial") for path in self.synced(host)) >= 2, pause=0.2)
        assert host.files() == []


def partial_with(host, text):
    return [path for path in host.partial_files() if text in path.read_bytes()]


def pretend_to_reboot(host):
    """Gives what the daemon has stored another boot's id, of the same length."""
    for path in [*host.partial_files(), *files_under(host.output_dir, "rings.state")]:
        other = boot_id().translate(str.maketrans("0123456789abcdef", "123456789abcdef0"))
        path.write_bytes(path.read_bytes().replace(boot_id().encode(), other.encode()))


def job_in(host):
    (job,) = json.loads(call_profctl(host, "list", "--json", host.output_dir).stdout)
    return job


@pytest.fixture
def running(host):
    """A daemon, and a program that is in its open file."""
    daemon = host.daemon(compress=False)
    program = host.start("endings/ends", "keeps_running")
    until(lambda: partial_with(host, b'"started"'))
    return daemon, program


@pytest.mark.parametrize(
    ("has_rebooted", "cause"), [(True, "the host rebooted"), (False, "daemon stopped abruptly")]
)
def test_a_vanished_job_is_still_reported_after_the_repair(host, running, has_rebooted, cause):
    daemon, program = running
    daemon.kill()
    program.kill()
    program.wait()
    before = job_in(host)
    assert before["outcome"] == "vanished"
    if has_rebooted:
        pretend_to_reboot(host)

    host.daemon().dump()
    assert cause in only_finding(profd.load(host.output_dir).advise(), "crash")["message"]
    after = job_in(host)
    assert after["outcome"] == "vanished"
    assert after["end"] == pytest.approx(before["end"], abs=0.01)  # not the time of the restart
    (mark,) = Trace(host.files()[0]).marks("recording interrupted")
    assert mark["args"]["rebooted"] is has_rebooted


def test_a_reset_just_after_a_rotation_is_reported_too(host, running):
    daemon, program = running
    daemon.dump()
    daemon.kill()
    program.kill()
    for path in host.partial_files():
        path.unlink()  # it had not reached the disk
    pretend_to_reboot(host)
    host.daemon().dump()
    finding = only_finding(profd.load(host.output_dir).advise(), "crash")
    assert "the host rebooted" in finding["message"]
    assert job_in(host)["outcome"] == "vanished"


def test_a_job_that_outlives_its_daemon_has_not_vanished(host, running):
    daemon, program = running
    daemon.kill()
    daemon = host.daemon()
    assert job_in(host)["outcome"] == "running"
    program.finish()
    daemon.dump()
    assert job_in(host)["outcome"] == "finished"
    assert profd.load(host.output_dir).advise() == []


def test_a_storm_of_forks_loses_nothing(trace_of):
    trace = trace_of("daemon/many_forks")
    children = trace.ranges("child")
    assert sorted(each["args"]["number"] for each in children) == list(range(300))
    assert len({each["pid"] for each in children}) == 300
    assert trace.lost() == {}
