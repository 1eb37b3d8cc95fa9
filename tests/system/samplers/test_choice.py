"""Which sampler each client gets, and what users are told about it."""

import os
import sys

import pytest

from tests.support.host import BIN, until
from tests.support.sampling import (
    Collector,
    give_host_to,
    inside,
    require_ebpf,
    sampler_of,
    sampling_daemon,
)
from tests.support.traces import Trace
from tests.support.users import ALICE, require_root

HIDE_LIBBPF = """
for library in $(ldconfig -p | grep -o "/.*libbpf.so.*"); do
    mount --bind /dev/null "$library"
done
exec "$@"
"""


def count_perf_events(daemon):
    links = (os.path.realpath(each) for each in os.scandir(f"/proc/{daemon.process.pid}/fd"))
    return sum("perf_event" in link for link in links)


class TestRoot:
    @pytest.fixture
    def program(self, host, shared_daemon):
        """A client that the default sampler has begun to sample."""
        require_ebpf()
        program = host.start("samplers/waits")
        sampler_of(shared_daemon, program.pid)
        return program

    def test_ebpf_is_the_default(self, shared_daemon, program):
        expected = {"backend": "ebpf", "reason": None, "rate": 19, "torn": 0}
        assert sampler_of(shared_daemon, program.pid) == expected

    def test_status_and_doctor_name_the_sampler(self, host, program):
        assert "Sampler  ebpf at 19 Hz\n" in host.profctl("status").stdout
        assert "ok    sampler      ebpf at 19 Hz\n" in host.profctl("doctor").stdout

    def test_a_clients_perf_event_is_closed_when_it_ends(self, shared_daemon, program):
        assert count_perf_events(shared_daemon) == 1
        program.kill()
        until(lambda: count_perf_events(shared_daemon) == 0)

    def test_the_sampler_can_be_changed_while_it_runs(self, shared_daemon, program):
        daemon = shared_daemon
        daemon.configure(sampler="poll")
        until(lambda: sampler_of(daemon, program.pid)["backend"] == "poll")
        until(lambda: count_perf_events(daemon) == 0)
        daemon.configure(sampler="off")
        until(lambda: daemon.status()["clients"][0]["sampler"] is None)
        assert "`profctl config sampler=auto`" in daemon.status()["sampler"]["reason"]
        daemon.configure(sampler="auto")
        until(lambda: count_perf_events(daemon) == 1)

    def test_the_rate_can_be_changed_while_it_runs(self, host, shared_daemon):
        require_ebpf()
        sampler_of(shared_daemon, host.start("samplers/spins").pid)
        shared_daemon.configure(sample_rate=250)
        period_us = pytest.approx(4000, abs=5)
        Collector(shared_daemon).wait_for(3, lambda sample: sample.args["weight"] == period_us)


def test_an_ordinary_user_gets_polling_and_is_told_what_ebpf_needs(host):
    as_alice = give_host_to(host, ALICE)
    daemon = host.daemon(wrapper=as_alice, sample_rate=200)
    program = host.spawn(*as_alice, sys.executable, host.copy_program("samplers/spins"))
    Collector(daemon).wait_for(10, inside("spin"))
    program.kill()
    report = host.run(*as_alice, BIN / "profctl", "doctor").stdout
    assert "note  sampler      poll at 200 Hz\n" in report
    assert "-> eBPF needs CAP_BPF and CAP_PERFMON" in report


def test_an_ordinary_user_who_demands_ebpf_gets_no_sampler(host):
    as_alice = give_host_to(host, ALICE)
    daemon = host.daemon(wrapper=as_alice)
    daemon.configure(sampler="ebpf")
    assert daemon.status()["sampler"]["backend"] == "off"
    assert "FAIL  sampler" in host.run(*as_alice, BIN / "profctl", "doctor", code=1).stdout


def test_an_ordinary_users_run_samples_an_unmodified_script(host):
    as_alice = give_host_to(host, ALICE)
    output = host.socket.with_name("out.json")
    command = sys.executable, host.copy_program("samplers/plain_work")
    host.run(*as_alice, BIN / "profctl", "run", "-o", output, "--", *command)
    assert ["<module>", "work"] in [sample.functions for sample in Trace(output).samples()]


def test_without_libbpf_the_daemon_polls_and_names_the_package(host):
    require_root()
    daemon = host.daemon(wrapper=["unshare", "--mount", "sh", "-c", HIDE_LIBBPF, "sh"])
    status = daemon.status()["sampler"]
    assert status["backend"] == "poll"
    assert "libbpf1" in status["reason"]


def test_a_client_with_too_many_threads_for_ebpf_is_polled(host):
    require_ebpf()
    daemon = host.daemon(wrapper=["prlimit", "--nofile=200:200"])
    small = host.start("samplers/waits")
    large = host.start("samplers/spins", 60)
    assert sampler_of(daemon, small.pid)["backend"] == "ebpf"
    assert sampler_of(daemon, large.pid)["backend"] == "poll"
    status = host.profctl("status").stdout
    assert f"pid {large.pid}: poll at" in status
    assert "too many threads" in status
    assert {each.pid for each in Collector(daemon).wait_for(3, inside("spin"))} == {large.pid}


def test_polling_lowers_its_rate_to_keep_to_its_budget_and_says_so(host):
    daemon = sampling_daemon(host, "poll", rate=1000)
    program = host.start("samplers/many_deep_threads")
    until(lambda: "lowered to" in (sampler_of(daemon, program.pid)["reason"] or ""))
    assert sampler_of(daemon, program.pid)["rate"] < 1000
    assert "to keep to 5% of a core" in host.profctl("status").stdout
    until(lambda: "polls a second" in daemon.log)
    daemon.dump()
    assert Trace(*host.files()).marks("sample rate lowered")
