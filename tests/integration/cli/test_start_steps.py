"""`profctl start --steps N` records N whole steps of a job in one file."""

import socket
import time

import pytest

from tests.support.frames import frame
from tests.support.host import BIN, until
from tests.support.traces import Trace


def fragment_flags(trace, pid=None):
    """Returns, for each step in the file, the args that say it is not whole."""
    steps = [each["args"] for each in trace.fragments("step") if pid in (None, each["pid"])]
    return [args.keys() & {"earlier", "continues"} for args in steps]


def values_of(trace, name, key, pid):
    return [each["args"][key] for each in trace.fragments(name) if each["pid"] == pid]


def start_steps(host, *words):
    return host.spawn(BIN / "profctl", "start", "--steps", *words)


@pytest.mark.parametrize("autostart", [True, False])
def test_the_file_has_exactly_that_many_whole_steps_of_each_rank(host, autostart):
    daemon = host.daemon(autostart=autostart)
    ranks = [host.start("steps/endless_steps", env={"PROFD_JOB": "j"}) for _ in range(2)]
    host.start("steps/endless_steps", env={"PROFD_JOB": "other"})
    until(lambda: daemon.open_ranges().count("step") == 3)
    (path,) = host.profctl("start", "--steps", 5, "--job", "j").stdout.split()
    trace = Trace(path)
    for rank in ranks:
        assert fragment_flags(trace, rank.pid) == [set()] * 5
        steps = values_of(trace, "step", "step", rank.pid)
        assert steps == list(range(steps[0], steps[0] + 5))
        assert values_of(trace, "work", "n", rank.pid) == steps
    assert trace.slices()
    assert daemon.status()["recording"] == autostart


def test_a_recording_that_is_under_way_loses_nothing(host, daemon):
    ranks = [host.start("steps/endless_steps", env={"PROFD_JOB": "j"}) for _ in range(2)]
    until(lambda: daemon.open_ranges().count("step") == 2)
    host.profctl("start", "--steps", 5, "--job", "j")
    everything = Trace(host.export("--pid", ranks[0].pid))
    numbers = [each["args"]["n"] for each in everything.ranges("work")]
    assert len(numbers) >= 5
    assert numbers == list(range(len(numbers)))
    assert daemon.status()["lost"] == {}


@pytest.mark.parametrize("disorder", ["late step", "other thread first"])
def test_the_count_is_exact_whatever_the_order_of_arrival(host, daemon, disorder):
    """Rings have these orders by chance. Message frames carry their own times, and force them."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(daemon.socket))
        connection.sendall(frame({"type": "step", "ts": time.monotonic_ns()}))
        until(lambda: "step" in daemon.open_ranges())
        before_rotation = time.monotonic_ns()
        profctl = start_steps(host, 3)
        until(host.files, "the rotation that begins the recording")
        if disorder == "late step":
            connection.sendall(frame({"type": "step", "ts": before_rotation}))

        def step_unless_done():
            step = frame({"type": "step", "ts": time.monotonic_ns()})
            mark = frame({"type": "mark", "name": "m", "tid": 2, "ts": time.monotonic_ns()})
            connection.sendall(mark + step if disorder == "other thread first" else step)
            return profctl.poll() is not None

        until(step_unless_done)
    trace = Trace(*profctl.communicate()[0].split())
    assert (profctl.returncode, fragment_flags(trace)) == (0, [set()] * 3)
    daemon.dump()
    numbers = [each["args"]["step"] for each in Trace(host.export()).ranges("step")]
    assert len(numbers) > 3
    assert numbers == list(range(len(numbers)))


def test_the_partial_step_of_a_late_rank_is_not_counted(host, daemon):
    host.start("steps/endless_steps")
    late = host.start("steps/endless_steps", "late")
    until(lambda: daemon.open_ranges().count("step") == 2)
    profctl = start_steps(host, 3)
    until(lambda: len(host.files()) >= 2, "the daemon to give up waiting for it")
    late.go_on()
    paths, errors = profctl.communicate()
    flags = fragment_flags(Trace(*paths.split()), late.pid)
    if profctl.returncode:  # on a busy machine it can be late again
        assert f"has only {flags.count(set())} whole step" in errors
    else:
        assert flags == [{"earlier"}] + [set()] * 3


def test_stopping_the_recording_ends_the_wait_though_another_user_gave_up(host, daemon):
    waiting = start_steps(host, 10**6)
    assert "waiting for 1,000,000 steps" in waiting.stderr.readline()
    program = host.start("steps/endless_steps", "late")
    program.reached()
    abandoned = start_steps(host, 2, "--pid", program.pid)
    abandoned.stderr.readline()
    abandoned.kill()
    daemon.ask_to_stop()
    assert waiting.wait() == 1
    assert "has only 0 whole steps" in waiting.stderr.read()


def test_an_unknown_pid_is_refused(host, shared_daemon):
    assert "no client with pid 1" in host.profctl("start", "--steps", 1, "--pid", 1, code=1).stderr


@pytest.mark.parametrize("words", [("--steps", 0), ("--job", "j")], ids=["zero", "no --steps"])
def test_bad_usage_is_refused(host, words):
    host.profctl("start", *words, code=2)


@pytest.mark.parametrize(
    ("words", "code", "reason"),
    [
        (["--kernels"], 2, "give --steps too"),
        (["--kernels", "--steps", 101], 2, "up to 100 steps"),
        (["--kernels", "--steps", 2], 1, "start it with `profctl run --torch`"),
    ],
)
def test_kernels_are_refused_with_the_reason(host, daemon, words, code, reason):
    host.start("steps/endless_steps")
    assert reason in host.profctl("start", *words, code=code).stderr
