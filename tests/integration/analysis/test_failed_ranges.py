"""A range has failed only if an exception ended it, whatever its args are called."""

import pytest

from profd.analysis.inputs import Filters, open_catalog
from profd.diagnosis.advice import advise
from profd.diagnosis.checks import hangs
from profd.summaries.engine import open_engine
from profd.trace.reader import open_reader
from tests.support.frames import send_ranges
from tests.support.host import until
from tests.support.traces import Trace

USERS_ARGS = {
    "number": {"error": 0.01},
    "text": {"error": "timeout"},
    "nested": {"result": {"error": "timeout"}},
}


def failed_in(*paths):
    """Whether the reader takes each range for failed, by name."""
    query = "SELECT name, failed FROM events WHERE ph IN ('X', 'b')"
    with open_catalog(list(map(str, paths)), Filters()) as catalog, open_reader(catalog) as reader:
        return {
            name: failed
            for _ in reader.parts()
            for name, failed in reader.database.execute(query).fetchall()
        }


@pytest.mark.parametrize("is_exported", [False, True])
def test_only_an_exception_fails_a_range(host, daemon, is_exported):
    host.start("failures/error_args").finish()
    paths = [host.export()] if is_exported else daemon.dump()
    assert failed_in(*paths) == {
        **dict.fromkeys([*USERS_ARGS, "text in a task"], False),
        **dict.fromkeys(["raises", "raises in a task"], True),
    }
    trace = Trace(*paths)
    for name, args in USERS_ARGS.items():
        assert trace.one(name)["args"].items() >= args.items()
    assert trace.one("raises")["args"]["error"] == "KeyError"
    assert len(trace.slices()) == 6


def test_an_arg_in_a_message_does_not_fail_a_range(daemon):
    send_ranges(daemon.socket, *((name, 0, 1, {"args": args}) for name, args in USERS_ARGS.items()))
    assert failed_in(*daemon.dump()) == dict.fromkeys(USERS_ARGS, False)


def test_the_released_client_reports_an_exception_by_its_arg_alone(host, daemon):
    with daemon.stopped():  # it reads the header's features once, when the client connects
        host.start("failures/as_released_client").finish()
    assert failed_in(*daemon.dump()) == {"number": False, "text": True}


@pytest.mark.parametrize("error", ["0.01", '"none"'])
def test_an_arg_named_error_does_not_hide_a_hang(host, daemon, monkeypatch, error):
    monkeypatch.setattr(hangs, "_MIN_SILENCE", 10**8)
    host.start("failures/hangs_after_error_args", error).reached()
    paths = []

    def finds_the_hang():
        paths.extend(map(str, daemon.dump()))
        with open_catalog(paths, Filters()) as catalog, open_engine(catalog) as engine:
            return "hang" in [finding.check for finding in advise(engine)]

    until(finds_the_hang, "a finding of the hang", timeout=20)
