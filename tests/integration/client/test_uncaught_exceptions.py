"""The exception that ends a program is recorded, even if the program does not import profd."""

import pytest

from tests.support.paths import line_of
from tests.support.sampling import PYTHONS, start_unmodified
from tests.support.traces import Trace


@pytest.mark.parametrize("python", PYTHONS)
def test_the_exception_is_recorded_with_its_cause_and_stack(host, shared_daemon, python):
    program = start_unmodified(host, "client/chained_exception", python=PYTHONS[python])
    assert program.finish(1) == "the program's own hook\n"  # and `__str__` was not run
    trace = Trace(*shared_daemon.dump())
    (mark,) = trace.marks("uncaught exception")
    args = mark["args"]
    path = host.copy_program("client/chained_exception")
    assert (args["error"], args["message"]) == ("Odd", 'say "no"\n, 7')
    assert args["caused_by"] == f"KeyError: 'wëight' ({path}:{line_of(path, 'wëight')})"
    assert args["traceback"] == [
        f"<module> ({path}:{line_of(path, '# at the top level')})",
        f"main ({path}:{line_of(path, 'raise Odd')})",
    ]
    assert trace.code()[args["stack_id"]][-1].source == path.read_text()


@pytest.mark.parametrize(
    ("ending", "errors"),
    [
        ("recursion", ["RecursionError"]),
        ("interrupt", ["KeyboardInterrupt"]),
        ("plain_exit", []),
        ("syntax_error", ["SyntaxError"]),
        ("missing_file", ["FileNotFoundError"]),
    ],
)
def test_a_program_ends_just_as_it_would_without_profd(host, shared_daemon, ending, errors):
    (host.root / "broken.py").write_text("def (")
    recorded = start_unmodified(host, "client/ending_cases", ending)
    stdout, stderr = recorded.communicate()
    alone = host.start("client/ending_cases", ending)
    assert (stdout, stderr) == alone.communicate()
    assert recorded.returncode == alone.returncode
    marks = Trace(*shared_daemon.dump()).marks("uncaught exception")
    assert [mark["args"]["error"] for mark in marks] == errors
    assert [line.partition(":")[0] for line in stderr.splitlines()[-1:]] == errors


def test_the_exception_that_ends_a_multiprocessing_worker_is_recorded(host, shared_daemon):
    _, errors = start_unmodified(host, "client/failing_workers").communicate()
    assert errors == host.start("client/failing_workers").communicate()[1]
    first, second = (
        each["args"] for each in Trace(*shared_daemon.dump()).marks("uncaught exception")
    )
    assert (first["error"], second["error"]) == ("KeyError", "ValueError")
    assert first["traceback"][-1].startswith("raises (")
    assert (len(first["message"]), first["message"][-8:]) == (1000, "the end'")


def test_the_exception_that_ends_a_thread_is_recorded(host, shared_daemon):
    _, errors = start_unmodified(host, "client/failing_thread").communicate()
    assert errors == host.start("client/failing_thread").communicate()[1]
    (mark,) = Trace(*shared_daemon.dump()).marks("thread exception")
    facts = {"error": "ValueError", "message": "bad shard", "function": "prefetch"}
    assert mark["args"].items() >= facts.items()
