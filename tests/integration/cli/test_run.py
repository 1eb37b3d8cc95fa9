"""What `profctl run` records, with which daemon, and what it says afterwards."""

import os
import re
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.analysis import call_profctl
from tests.support.host import BIN, Host, SharesOneHost
from tests.support.paths import CHECKOUT, PROGRAMS, line_of
from tests.support.traces import Trace


def python(host, name, *arguments):
    """The words that end a `profctl run` of tests/programs/NAME.py."""
    return "--", sys.executable, host.copy_program(name), *arguments


@pytest.mark.xdist_group("run_demo")
class TestDemo(SharesOneHost):
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, host):
        command = sys.executable, CHECKOUT / "examples/pipeline.py"
        environment = {"SLURM_JOB_ID": "42", "PROFD_GPU_PERIOD": None}
        return host.profctl("run", "-o", "{job}-{host}.json", "--", *command, env=environment)

    def test_its_output_passes_through(self, result):
        assert result.stdout.startswith("trained for 12 steps")

    def test_the_summary_names_the_job_its_ranges_and_the_trace(self, host, result):
        assert "job 42 finished" in result.stderr
        assert "156 ranges from 1 process" in result.stderr
        assert re.search(r"trace: (.*)", result.stderr)[1] == str(*host.files())

    def test_the_export_is_named_by_job_and_host_and_has_layers_and_flows(self, host, result):
        trace = Trace(host.root / f"42-{os.uname().nodename}.json")
        assert trace.outline().count(("block#1.linear#1", 2)) == 12
        assert trace.flows() == [("load batch", "forward")] * 12


@pytest.mark.xdist_group("run_killed")
class TestKilledCommand:
    @pytest.fixture(scope="class")
    @classmethod
    def errors(cls):
        with closing(Host()) as host:
            return host.profctl("run", *python(host, "cli/killed_while_asleep"), code=137).stderr

    def test_the_signal_is_named(self, errors):
        assert "killed by signal 9" in errors

    def test_the_summary_has_the_crash_and_its_line_with_no_ranges(self, errors):
        line = line_of(PROGRAMS / "cli/killed_while_asleep.py", "time.sleep(2)")
        assert "crash, in job" in errors
        assert f"killed_while_asleep.py:{line}" in errors
        assert f"{line}: time.sleep(2) or os" in errors


def test_a_brief_command_is_analysed_if_it_or_its_child_has_failed(host, shared_daemon):
    child = "import subprocess, sys; subprocess.run([sys.executable, '-c', '1 / 0'])"
    for code, program in (1, "1 / 0"), (0, child):
        errors = host.profctl("run", "--", sys.executable, "-c", program, code=code).stderr
        assert "for more: profctl report" in errors


def test_the_summary_of_a_healthy_command_has_its_ranges_and_no_findings(host, shared_daemon):
    errors = host.profctl("run", *python(host, "analysis/single_range", "x")).stderr
    assert "TOTAL" in errors
    assert "  x\n" in errors
    assert "no findings" in errors


def test_a_setting_for_the_program_uses_the_running_daemon(host, shared_daemon):
    command = python(host, "cli/prints_variables", "PROFD_SOCKET", "PROFD_PROFILE_OPS")
    assert host.profctl("run", "--set", "profile_ops=on", *command).stdout == f"{host.socket} on\n"


def test_a_setting_for_the_daemon_starts_a_private_one(host, shared_daemon):
    settings = "--set", "profile_ops=on", "--set", "output_dir=here"
    command = python(host, "cli/prints_variables", "PROFD_SOCKET", "PROFD_PROFILE_OPS")
    socket, profile_ops = host.profctl("run", *settings, *command).stdout.split()
    assert socket != str(host.socket)
    assert profile_ops == "on"
    assert not Path(socket).parent.exists()
    assert Trace(*(host.root / "here").rglob("*.gz")).names() == ["x"]


def test_two_jobs_at_once_stay_apart(host):
    def start(name):
        command = python(host, "analysis/waits_in_range", name)
        return host.spawn(BIN / "profctl", "run", "-o", f"{name}.json", *command)

    jobs = {name: start(name) for name in "ab"}
    for job in jobs.values():
        job.reached()
    for name, job in jobs.items():
        job.communicate()
        assert Trace(host.root / f"{name}.json").names() == [name]
    _heading, *listed = call_profctl(host, "list").stdout.splitlines()
    assert len(listed) == 2


@pytest.mark.parametrize("flags", [[], ["-S"]], ids=["profd installed", "profd not installed"])
def test_children_that_never_import_profd_are_clients(host, shared_daemon, flags):
    (host.root / "own").mkdir()
    (host.root / "own/sitecustomize.py").write_text("MINE = True")
    as_child = "sh", "-c", '"$@" && true', "sh"
    command = *as_child, sys.executable, *flags, host.copy_program("cli/checks_startup")
    job = host.spawn(BIN / "profctl", "run", "--", *command, env={"PYTHONPATH": host.root / "own"})
    job.reached()
    (client,) = shared_daemon.status()["clients"]
    assert Trace(*shared_daemon.dump()).counter("rss", client["pid"])
    assert "0 ranges from 1 process" in job.communicate("\n")[1]


def test_the_command_waits_for_its_daemon_though_a_sitecustomize_prints(host):
    (host.root / "sitecustomize.py").write_text("print('own', flush=True)")
    paths = os.pathsep.join(filter(None, [str(host.root), os.environ.get("PYTHONPATH")]))
    host.profctl("run", "--", "sh", "-c", 'test -S "$PROFD_SOCKET"', env={"PYTHONPATH": paths})


def test_a_rank_set_after_start_up_is_seen(host, shared_daemon):
    host.profctl("run", *python(host, "cli/sets_rank"))
    assert 3 in [process.get("rank") for process in Trace(*host.files()).processes().values()]


@pytest.mark.xdist_group("run_non_client")
class TestNonClient(SharesOneHost):
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, host):
        wrong_variables = {"PROFD_RING_SIZE": "1kB", "PROFD_COMPRES": "1"}
        return host.profctl("run", "-o", "out.json", "true", env=wrong_variables)

    def test_it_still_gets_the_hosts_counters(self, host, result):
        assert Trace(host.root / "out.json").counter("memory_total")

    def test_wrong_variables_only_warn(self, result):
        assert "ignoring PROFD_RING_SIZE = '1kB': expected 64kB to 1GiB" in result.stderr


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        pytest.param(["--set", "dump=1"], 2, "did you mean 'dump_period'", id="unknown setting"),
        pytest.param(["--set", "ring_size=big"], 2, "expected a size", id="wrong value"),
        pytest.param(["-o", "missing/x.json"], 1, "no folder", id="missing folder"),
    ],
)
def test_a_mistake_is_caught_before_the_command_runs(host, flags, code, message):
    assert message in host.profctl("run", *flags, "--", "touch", "ran", code=code).stderr
    assert not (host.root / "ran").exists()


def test_a_command_is_required(host):
    assert "give a command" in host.profctl("run", "--", code=2).stderr


def test_the_command_runs_even_if_it_cannot_be_recorded(host):
    command = python(host, "cli/prints_variables", "HOME")
    result = host.profctl("run", "--set", "output_dir=/proc/nowhere", *command)
    assert result.stdout == f"{host.root}\n"
    assert "cannot write traces to /proc/nowhere" in result.stderr
    assert "without recording" in result.stderr


def test_stacks_says_how_to_reach_the_private_daemon_of_a_run(host):
    command = python(host, "cli/three_requests")
    job = host.spawn(BIN / "profctl", "run", *command, env={"TMPDIR": host.root})
    job.reached()
    (socket,) = host.root.glob("profd-run-*/profd.sock")
    assert f"PROFD_SOCKET={socket} profctl stacks" in host.profctl("stacks", code=1).stderr
    shown = host.profctl("stacks", env={"PROFD_SOCKET": socket}).stdout
    assert re.search(r"3 tasks in request \([^)]*\) > db \([^)]*\)\n", shown)
    job.communicate()
