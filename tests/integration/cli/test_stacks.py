"""`profctl stacks`."""

import json
import signal
import sys

import psutil
import pytest

from profd import protocol
from tests.support.frames import send_lines
from tests.support.host import until
from tests.support.paths import line_of


def stacks(host, *words):
    return json.loads(host.profctl("stacks", "--json", *words).stdout)


def functions(thread):
    """Without their classes, which Python 3.10 does not give."""
    return [frame["function"].rpartition(".")[2] for frame in thread["frames"]]


def wait_until_blocked(daemon, function, count=1):
    """Waits until this many threads are blocked with this function innermost."""

    def count_blocked():
        threads = daemon.ask(protocol.Stacks())["stacks"]
        return sum(functions(t)[-1:] == [function] and t["state"] == "waiting" for t in threads)

    until(lambda: count_blocked() == count, pause=0.05)


def test_a_process_that_is_deadlocked_with_the_gil_held_is_shown(host, shared_daemon):
    program = host.start("cli/deadlocked")
    script = host.copy_program("cli/deadlocked")

    def frame(function, text):
        return {"function": function, "file": str(script), "line": line_of(script, text)}

    wait_until_blocked(shared_daemon, "deadlock")
    main, worker = stacks(host)
    assert main["frames"] == [frame("<module>", "# the entry"), frame("deadlock", "# never")]
    assert main["pid"] == main["tid"] == program.pid
    assert main["ranges"] == ["epoch", "step"]
    assert (worker["thread"], worker["ranges"]) == ("loader", ["loading"])
    assert "worker" in functions(worker)


def test_it_works_with_the_sampler_and_the_recording_off(host):
    host.daemon(sampler="off", autostart=False)
    host.start("cli/stuck", "spin").reached()
    (thread,) = stacks(host)
    assert functions(thread) == ["<module>", "spin"]
    assert (thread["state"], thread["ranges"]) == ("running", ["busy"])


def test_a_stopped_process_is_shown_and_stays_stopped(host, shared_daemon):
    program = host.start("cli/stuck", "spin")
    program.reached()
    program.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(program.pid).status() == psutil.STATUS_STOPPED)
    (thread,) = stacks(host, "--pid", program.pid)
    assert functions(thread) == ["<module>", "spin"]
    assert (thread["state"], thread["ranges"]) == ("stopped", ["busy"])
    assert psutil.Process(program.pid).status() == psutil.STATUS_STOPPED


def test_the_rank_that_differs_comes_first(host, shared_daemon):
    ranks = [
        host.start("cli/stuck", "as_rank", env={"RANK": rank, "PROFD_JOB": "j"})
        for rank in range(8)
    ]
    host.start("analysis/waits_in_range", "of another job").reached()
    wait_until_blocked(shared_daemon, "all_reduce", 7)
    wait_until_blocked(shared_daemon, "load_batch")
    odd, usual = host.profctl("stacks", "--job", "j").stdout.split("\n\n")

    heading = f"1 thread of stuck.py rank 5 (pid {ranks[5].pid}): MainThread; waiting"
    assert odd.startswith(f"{heading}\n  in step (")
    assert "> data (" in odd
    script = host.copy_program("cli/stuck")
    location = f"{script}:{line_of(script, '# only in rank 5')}"
    assert f"    step ({location})  <- differs from the others here\n    load_batch" in odd

    assert usual.startswith("7 threads of stuck.py ranks 0, 1, 2, 3, 4, 6, 7 (pids ")
    assert usual.count("all_reduce") == 1
    assert "differs" not in usual


def test_of_many_tasks_the_running_one_comes_last_and_the_rest_are_counted(host, shared_daemon):
    host.start("cli/stuck", "among_tasks")
    wait_until_blocked(shared_daemon, "sleep")
    (thread,) = stacks(host)
    assert thread["ranges"] == ["serve", *["request"] * 198, "blocker"]
    assert thread["open_count"] == 1002
    assert "1,002" in host.profctl("stacks").stdout


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a task cannot be given a context")
def test_the_running_task_is_recognised_when_its_hint_collides_with_others(host, shared_daemon):
    host.start("samplers/colliding_contexts").reached()
    (thread,) = stacks(host)
    assert thread["ranges"] == ["1", "2", "3", "4", "5", "6", "7", "0"]


def test_recursion_is_shown_as_one_line(host, shared_daemon):
    host.start("cli/stuck", "recurse")
    wait_until_blocked(shared_daemon, "recurse")
    assert "[51 times]" in host.profctl("stacks").stdout


def test_a_ranges_name_cannot_steer_the_terminal(host, shared_daemon):
    host.start("cli/stuck", "in_hostile_range")
    wait_until_blocked(shared_daemon, "sleep")
    (thread,) = stacks(host)
    assert thread["ranges"] == ["blocks\x1b[2J"]
    text = host.profctl("stacks").stdout
    assert "blocks\\x1b[2J" in text
    assert "\x1b" not in text


def test_a_client_that_only_sends_messages_shows_its_ranges_and_why_no_stack(host, shared_daemon):
    host.start("cli/socket_client").reached()
    (reply,) = send_lines(host.socket, [{"type": "stacks"}])
    assert [thread["ranges"] for thread in reply["stacks"]] == [["open"]]
    assert "no Python stack: it has no CPython" in host.profctl("stacks").stdout


def test_with_no_clients_it_says_so(host, shared_daemon):
    assert stacks(host) == []
    assert "you have no clients" in host.profctl("stacks").stderr


def test_an_unknown_pid_is_an_error(host, shared_daemon):
    assert "`profctl status` lists them" in host.profctl("stacks", "--pid", 1, code=1).stderr
