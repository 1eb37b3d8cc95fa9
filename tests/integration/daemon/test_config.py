"""How a running daemon takes its settings: at start, from profctl, on reload and per program."""

import re
import signal

import pytest

from tests.support.host import BIN, until
from tests.support.traces import Trace


def test_later_sources_of_settings_override_earlier_ones(host):
    file = host.root / "config.toml"
    file.write_text("dump_period = 1000\nmax_age = 1000\nsample_rate = 1\nprofile_symbolic = false")
    environment = {"PROFD_MAX_AGE": "2000", "PROFD_SAMPLE_RATE": "2"}
    daemon = host.daemon("--no-compress", config=file, env=environment, sample_rate=3)
    assert f"read settings from {file}" in daemon.log
    assert host.profctl("config", "file-name=mine").stdout == 'file_name = "mine"\n'
    shown = set(host.profctl("config").stdout.splitlines())
    assert shown >= {
        'dump_period = "1000s"',
        'max_age = "2000s"',
        "sample_rate = 3",
        "profile_layers = false",
    }
    assert re.fullmatch(r"mine-.*\.json", daemon.dump()[0].name)


@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        (
            ["--dump-perod", "5"],
            {},
            "profd: --dump-perod: unknown setting 'dump-perod'; did you mean 'dump_period'?",
        ),
        (
            [],
            {"PROFD_COMPRES": "1"},
            "profd: PROFD_COMPRES: unknown setting 'compres'; did you mean 'compress'?",
        ),
        (["--config", "/no/such.toml"], {}, "profd: /no/such.toml: No such file or directory"),
    ],
    ids=["flag", "variable", "file"],
)
def test_the_daemon_does_not_start_with_invalid_settings(host, words, environment, message):
    result = host.run(BIN / "profd", "--user", *words, env=environment, code=2)
    assert result.stderr == message + "\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dump_period=5 compres=no", "did you mean 'compress'?"),
        ("dump_period=5 output_dir=/tmp/x", "restart"),
        ("dump_period", "NAME=VALUE"),
    ],
)
def test_an_invalid_change_is_refused_as_a_whole(host, shared_daemon, words, message):
    assert message in host.profctl("config", *words.split(), code=2).stderr
    assert shared_daemon.configure()["settings"]["dump_period"] == "60s"


class TestReload:
    @pytest.fixture
    def reload(self, host):
        """Gives a function that rewrites the file, sends SIGHUP, and returns the settings."""
        file = host.root / "config.toml"
        file.write_text("max_age = '3d'")
        daemon = host.daemon(config=file)
        daemon.configure(sample_rate=7)

        def reload(text, expected_log):
            file.write_text(text)
            daemon.process.send_signal(signal.SIGHUP)
            until(lambda: expected_log in daemon.log)
            return daemon.configure()["settings"]

        return reload

    def test_it_applies_the_file_and_keeps_changes_made_at_run_time(self, reload):
        settings = reload("max_age = '4d'", "reloaded")
        assert (settings["max_age"], settings["sample_rate"]) == ("4d", 7)

    def test_an_invalid_file_leaves_the_settings_as_they_were(self, reload):
        reload("max_age = '4d'", "reloaded")
        settings = reload("max_age = '5d'\noops = 1", "keeping the old")
        assert (settings["max_age"], settings["sample_rate"]) == ("4d", 7)


class TestPerProgramSettings:
    def start_client(self, host, **environment):
        program = host.start("daemon/hold_ranges", "x", env=environment)
        program.reached()
        return program.pid

    def test_a_variable_applies_only_to_its_program(self, host, shared_daemon):
        default = self.start_client(host)
        without_memory = self.start_client(host, PROFD_PROFILE_MEMORY="0")
        trace = Trace(*shared_daemon.dump())
        assert trace.counter("rss", default)
        assert not trace.counter("rss", without_memory)
        assert not trace.counter("private_memory", without_memory)

    def test_status_shows_an_invalid_variable(self, host, shared_daemon):
        self.start_client(host, PROFD_RING_SIZE="big")
        assert "PROFD_RING_SIZE = 'big': expected a size" in host.profctl("status").stdout

    def test_a_change_for_a_job_applies_only_to_that_job(self, host, daemon):
        in_job = self.start_client(host, PROFD_JOB="a")
        other = self.start_client(host)
        host.profctl("config", "--job", "a", "profile_ops=true")
        assert "profile_ops = true" in host.profctl("config", "--pid", in_job).stdout
        assert "profile_ops = false" in host.profctl("config", "--pid", other).stdout

    def test_a_setting_of_the_daemon_cannot_be_changed_for_a_job(self, host, shared_daemon):
        self.start_client(host, PROFD_JOB="a")
        assert "whole daemon" in host.profctl("config", "--job", "a", "compress=no", code=2).stderr

    def test_an_unknown_job_is_an_error(self, host, shared_daemon):
        self.start_client(host, PROFD_JOB="a")
        assert "no client with job 'b'" in host.profctl("config", "--job", "b", code=1).stderr
