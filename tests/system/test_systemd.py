"""The shipped service at work, under a real, private systemd."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pynvml
import pytest

from tests.support.host import BIN, Host, files_under, until
from tests.support.nvml import ALL
from tests.support.paths import CHECKOUT
from tests.support.recording import summary_of
from tests.support.requirements import require
from tests.support.systemd import Systemd, kill_program
from tests.support.traces import Trace, holds
from tests.support.users import IN_CONTAINER

POLL_PAUSE = 0.1  # seconds; each poll starts a process


@pytest.fixture
def service(systemd):
    """A systemd with the service installed and running, which restarts it at once."""
    systemd.override("RestartSec=0")
    systemd.profctl("install-service")
    yield systemd
    assert "Traceback" not in systemd.journal()


def wait_for_property(systemd, name, value):
    until(lambda: systemd.property(name) == value, f"{name}={value}", pause=POLL_PAUSE)


def test_the_system_unit_is_hardened():
    require(shutil.which("systemd-analyze"), "systemd-analyze")
    unit = CHECKOUT / "systemd/system/profd.service"
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=30", unit]
    subprocess.run(command, check=True, capture_output=True)


@pytest.fixture(scope="class")
def sandboxed(standin):
    """A running service with the stand-in driver, an odd output folder and a privileged port."""
    with closing(Host()) as host, closing(Systemd(host)) as systemd:
        shutil.copy(standin / "libnvidia-ml.so.1", host.root)
        systemd.override(f"Environment=LD_LIBRARY_PATH={host.root}")
        systemd.write_settings(
            'output_dir = "/srv/my traces 100%"\nmetrics_address = "127.0.0.1:80"\n'
            'on_finding = ["cp", "/proc/self/status", "/srv/my traces 100%/hook"]'
        )
        systemd.profctl("install-service")
        yield systemd
        assert "Traceback" not in systemd.journal()


@pytest.mark.xdist_group("sandboxed_service")
class TestInsideItsSandbox:
    def test_it_polls_gpus(self, sandboxed):
        until(lambda: any(gpu["counters"] for gpu in sandboxed.status()["gpus"]), pause=POLL_PAUSE)
        sandboxed.profctl("dump", "-o", "gpus.json.gz")
        assert 87 in Trace(sandboxed.host.root / "gpus.json.gz").counter("utilization")

    def test_it_writes_a_users_traces_to_the_configured_folder(self, sandboxed):
        sandboxed.start("daemon/one_range", "alices", user="alice").finish()
        assert sandboxed.profctl("dump", user="alice").stdout.startswith("/srv/my traces 100%/")
        assert Trace(sandboxed.export()).names() == ["alices"]

    def test_it_tells_a_container_from_the_host(self, sandboxed):
        program = sandboxed.host.copy_program("system/mark_and_dump")
        sandboxed.run(*IN_CONTAINER, sys.executable, program)
        assert list(sandboxed.path("/srv").glob("*/*/uid-0-in-*"))

    def test_it_records_even_if_it_may_not_open_the_metrics_port(self, sandboxed):
        status = sandboxed.status()
        assert status["recording"]
        assert "cannot serve metrics" in status["problems"][0]

    def test_it_tells_only_its_user_of_a_death_and_its_hook_has_no_capability(self, sandboxed):
        job = sandboxed.start("servers/watched_job", "die", user="alice")
        job.reached()
        job.go_on()
        saved = sandboxed.path("/srv/my traces 100%/hook")
        status = until(lambda: saved.exists() and saved.read_text())
        assert all(f"Cap{each}:\t{0:016}" in status for each in ("Inh", "Prm", "Eff", "Amb"))
        assert "no such shard" in sandboxed.profctl("status", user="alice").stdout
        other_user = "setpriv", "--reuid=65534", BIN / "profctl", "status"
        assert "Finding  none" in sandboxed.run(*other_user).stdout
        assert "(hidden)" in sandboxed.profctl("config", user="alice").stdout

    def test_it_samples_another_users_program_with_ebpf(self, sandboxed):
        def sampler():
            return sandboxed.status()["clients"][0]["sampler"]

        def functions_and_states():
            samples = Trace(sandboxed.export()).samples()
            return {(s.python[-1].function, s.args["state"]) for s in samples if s.python}

        def has_counters():
            trace = Trace(sandboxed.export())
            return all(map(trace.counter, ["private_memory", "run_queue_delay", "threads"]))

        program = sandboxed.start("system/spin", "and-sleep", user="alice")
        program.reached()
        try:
            assert until(sampler)["backend"] == "ebpf"
            until(lambda: functions_and_states() >= {("spin", "running"), ("asleep", "waiting")})
            assert "spin (" in sandboxed.profctl("stacks", user="alice").stdout
            until(has_counters)
        finally:
            kill_program(program)


class TestNvidiaDevicesThatBelongToAGroup:
    @pytest.fixture(autouse=True)
    def devices(self, systemd):
        """Only nvidiactl calls for a group: nvidia0 is open to all, and nvidia1 is root's."""
        with systemd.path("/etc/group").open("a") as groups:
            groups.write("video:x:44:\nunneeded:x:45:\n")
        for name, mode, gid in ("nvidiactl", 660, 44), ("nvidia0", 666, 45), ("nvidia1", 660, 0):
            systemd.run("mknod", "-m", mode, f"/dev/{name}", "c", "1", "3")  # as /dev/null
            os.chown(systemd.path(f"/dev/{name}"), 0, gid)

    def test_doctor_names_the_group(self, systemd, standin, driver):
        shutil.copy(standin / "libnvidia-ml.so.1", systemd.host.root)
        driver.play(("error:Init", ALL, pynvml.NVML_ERROR_NO_PERMISSION))
        env = driver.environment | {"LD_LIBRARY_PATH": systemd.host.root}
        assert "is for the group video:" in systemd.profctl("doctor", env=env, code=1).stdout

    def test_the_service_joins_the_group_and_can_open_them(self, systemd):
        probe = systemd.host.copy_program("system/open_nvidiactl")
        systemd.override(f"ExecStartPre={sys.executable} {probe}")
        systemd.profctl("install-service")
        assert systemd.property("SupplementaryGroups") == "video"
        assert "status=0" in systemd.property("ExecStartPre")
        assert systemd.property("DevicePolicy") == "auto"
        assert systemd.property("DeviceAllow") == ""


def test_reload_applies_the_settings_and_reports_errors_to_the_journal(service):
    service.write_settings("dump_period = 5")
    service.run("systemctl", "reload", "profd")
    until(lambda: 'dump_period = "5s"' in service.profctl("config").stdout)

    service.write_settings("dump_perod = 7")
    service.run("systemctl", "reload", "profd")
    (error,) = until(lambda: service.journal("--priority=err"), pause=POLL_PAUSE).splitlines()
    assert error.startswith("keeping the old settings: /etc/profd/config.toml: unknown setting")
    assert "listening on /run/profd/profd.sock" in service.journal()


@pytest.mark.long
class TestRestarts:
    def test_a_client_starts_the_service_through_its_socket(self, service):
        service.run("systemctl", "stop", "profd.service")
        service.start("daemon/one_range", "first", user="alice").finish()
        wait_for_property(service, "ActiveState", "active")
        assert Trace(service.export()).names() == ["first"]

    def test_the_sockets_folder_survives(self, service):
        """Containers mount that folder, and would not see a new one."""
        inode = service.path("/run/profd").stat().st_ino
        service.run("systemctl", "stop", "profd.service")
        service.run("systemctl", "restart", "profd.socket", "profd.service")
        assert service.path("/run/profd").stat().st_ino == inode

    def test_stop_finishes_the_files_and_start_recovers_other_users_programs(self, service):
        service.start("system/before_and_during", user="alice").reached()
        service.run("systemctl", "stop", "profd.service")
        assert service.property("Result") == "success"
        files = files_under(service.path("/var/lib/profd"), "profile*")
        traces = [path for path in files if path.suffix != ".parquet"]
        assert Trace(*traces).names() == ["before"]
        assert all(summary_of(trace) in files for trace in traces)

        service.run("systemctl", "start", "profd.service")
        (client,) = service.status()["clients"]
        assert client["open_ranges"][0]["name"] == "open"

    def test_the_watchdog_replaces_only_a_daemon_that_hangs(self, systemd):
        systemd.override("WatchdogSec=3", "RestartSec=0")
        systemd.profctl("install-service")
        first_pid = systemd.status()["pid"]
        ping_times = set()

        def has_pinged_often():
            ping_times.add(systemd.property("WatchdogTimestampMonotonic"))
            return len(ping_times) > 4

        until(has_pinged_often, pause=0.3)
        assert systemd.status()["pid"] == first_pid

        systemd.signal_daemon(signal.SIGSTOP)
        wait_for_property(systemd, "NRestarts", "1")
        assert systemd.status()["pid"] != first_pid

    def test_a_program_that_dies_while_the_daemon_is_down_is_still_recorded(self, service):
        program = service.start("system/before_and_during", user="alice")
        program.reached()
        wait_for_property(service, "NFileDescriptorStore", "1")
        service.signal_daemon(signal.SIGSTOP)
        program.advance()
        kill_program(program)
        service.start("daemon/one_range", "brief", user="alice").finish()
        service.signal_daemon(signal.SIGKILL)

        service.host.root.chmod(0o777)
        trace = Trace(service.export(user="alice"))
        assert trace.outline() == [("before", 0), ("open", 0), ("during", 1), ("brief", 0)]
        assert trace.one("open")["args"]["unfinished"]
        assert trace.lost() == {}
        wait_for_property(service, "NFileDescriptorStore", "0")

    def test_a_connection_that_was_accepted_but_not_read_outlives_the_daemon(self, service):
        program = service.start("system/late_message")
        program.reached()
        service.status()  # connections are accepted in order
        service.signal_daemon(signal.SIGSTOP)
        program.finish()
        service.signal_daemon(signal.SIGKILL)
        assert Trace(service.export()).marks("in flight")
        wait_for_property(service, "NFileDescriptorStore", "0")

    def test_a_program_whose_connection_died_with_the_daemon_connects_again(self, systemd):
        daemon = systemd.host.copy_program("daemon/killed_while_accepting")
        command = f"{sys.executable} {daemon} profd.daemon.main --system"
        systemd.override("ExecStart=", f"ExecStart={command}", "RestartSec=0")
        systemd.profctl("install-service")
        program = systemd.start("system/before_and_during", user="alice")
        program.reached()
        wait_for_property(systemd, "NRestarts", "1")
        program.finish()
        assert Trace(systemd.export()).outline() == [("before", 0), ("open", 0), ("during", 1)]

    @pytest.mark.parametrize("output_dir", ["/var/lib/profd", "/data/traces"])
    def test_a_deleted_output_folder_comes_back_with_the_current_file(self, systemd, output_dir):
        def is_written():
            partial_files = files_under(systemd.path(output_dir), "*.partial")
            return any(holds(path, b'"before"') for path in partial_files)

        systemd.write_settings(f'output_dir = "{output_dir}"')
        systemd.profctl("install-service")
        program = systemd.start("system/before_and_during", user="alice")
        program.reached()
        until(is_written)
        systemd.run("rm", "-r", output_dir)
        wait_for_property(systemd, "NRestarts", "1")
        program.finish()
        assert Trace(systemd.export()).outline() == [("before", 0), ("open", 0), ("during", 1)]
        wait_for_property(systemd, "NFileDescriptorStore", "0")

    def test_invalid_settings_are_reported_to_whoever_connects(self, service):
        service.write_settings('dump_period = "bogus"')
        service.run("systemctl", "restart", "profd", code=1)
        refusal = service.profctl("status", user="alice", code=1).stderr
        assert "the daemon cannot start: /etc/profd/config.toml: dump_period = 'bogus'" in refusal
        assert "FAIL  settings" in service.profctl("doctor", user="alice", code=1).stdout
        wait_for_property(service, "ActiveState", "failed")
