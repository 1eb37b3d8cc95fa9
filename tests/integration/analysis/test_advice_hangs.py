"""`profctl advise` finds a program that is stuck, and tells it from one that is idle."""

import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

import profd
from profd.diagnosis.checks import hangs
from tests.support.analysis import checks, only_finding, served_host
from tests.support.host import Host, until

pytestmark = pytest.mark.xdist_group("advice_hangs")

SECOND = 10**9  # in ns
# A range counts as stuck after 5 s.
LONG_ENOUGH_S = 6


def wait_until_stuck(daemon, program, name):
    """Waits until the program's range of this name has been open for long enough."""

    def ages():
        clients = (each for each in daemon.status()["clients"] if each["pid"] == program.pid)
        return [each["age_s"] for c in clients for each in c["open_ranges"] if each["name"] == name]

    until(lambda: max(ages(), default=0) > LONG_ENOUGH_S, pause=0.2)


class TestFinishedFiles:
    @pytest.fixture(scope="class")
    @classmethod
    def stuck(cls, daemon_pool):
        """A daemon with programs that have been stuck or idle for long enough, all at once."""
        with served_host(daemon_pool) as (host, daemon):

            def findings(program):
                daemon.dump()
                return profd.load(host.output_dir, pid=program.pid).advise()

            stuck = SimpleNamespace(
                host=host,
                findings=findings,
                waits_for_job=host.start("analysis/idle", "for_a_job"),
                in_event_loop=host.start("analysis/idle", "in_event_loop"),
                on_event=host.start("analysis/idle", "on_event"),
                deadlocked=host.start("analysis/training_loop", "Deadlock"),
                to_interrupt=host.start("analysis/training_loop", "Deadlock"),
            )
            wait_until_stuck(daemon, stuck.waits_for_job, "wait for job")
            wait_until_stuck(daemon, stuck.deadlocked, "log")
            wait_until_stuck(daemon, stuck.to_interrupt, "log")
            yield stuck

    def test_a_hang_is_found_while_it_lasts(self, stuck):
        finding = only_finding(stuck.findings(stuck.deadlocked), "hang")
        assert finding["evidence"]["ranges"] == ["iteration 1009", "log"]
        assert finding["evidence"]["stuck_s"] >= 5
        assert "lock.acquire()  # never returns" in finding["where"]

    def test_a_hang_is_still_found_after_the_program_was_interrupted(self, stuck):
        stuck.to_interrupt.send_signal(signal.SIGINT)
        stuck.to_interrupt.communicate()
        assert checks(stuck.findings(stuck.to_interrupt)) == ["hang", "crash"]

    def test_a_wait_that_has_just_begun_is_no_hang(self, stuck):
        program = stuck.host.start("analysis/training_loop", "Deadlock")
        program.reached()
        assert stuck.findings(program) == []

    def test_a_wait_for_work_is_no_hang(self, stuck):
        assert stuck.findings(stuck.waits_for_job) == []
        assert stuck.waits_for_job.poll() is None

    @pytest.fixture
    def short_timeout(self, monkeypatch):
        """With no ranges to go by, a hang is otherwise reported only after a minute."""
        monkeypatch.setattr(hangs, "_SILENCE_OF_A_FIRST_CALL", 4 * SECOND)

    def test_a_hang_with_no_ranges_is_found_from_samples(self, stuck, short_timeout):
        finding = only_finding(until(lambda: stuck.findings(stuck.on_event), pause=1), "hang")
        assert finding["evidence"]["pid"] == stuck.on_event.pid
        assert "Event().wait()" in finding["where"]

    def test_an_idle_event_loop_is_no_hang(self, stuck, short_timeout):
        until(lambda: stuck.findings(stuck.on_event), "the hang of a program as old", pause=1)
        assert stuck.findings(stuck.in_event_loop) == []


class TestPartialFile:
    @pytest.fixture(scope="class")
    @classmethod
    def partial(cls):
        """The folder of a killed daemon, and the findings from just before it was killed."""
        with closing(Host()) as host:
            daemon = host.daemon(dump_period="1h")
            program = host.start("analysis/training_loop", "Deadlock")
            program.reached()
            daemon.dump()
            wait_until_stuck(daemon, program, "log")
            findings = until(lambda: profd.load(host.output_dir).advise(), pause=1)
            daemon.kill()
            program.kill()
            yield SimpleNamespace(folder=host.output_dir, findings=findings)

    def test_a_hang_is_found_before_its_file_is_finished(self, partial):
        only_finding(partial.findings, "hang")

    def test_an_abandoned_file_shows_that_the_daemon_died_too(self, partial):
        findings = profd.load(partial.folder).advise()
        assert checks(findings) == ["hang", "crash"]
        assert "the daemon stopped abruptly" in findings[1]["message"]
        assert "lock.acquire()  # never returns" in findings[1]["where"]
