"""`run --asgi` and the middleware, with the real FastAPI, uvicorn and Hypercorn on loopback."""

import gzip
import http.client
import json
import socket
import sys
from contextlib import closing

import pytest
from websockets.sync.client import connect

from tests.support.analysis import call_profctl, served_host
from tests.support.host import BIN, TIMEOUT, until
from tests.support.traces import Trace

SECRET = "s3cr3t"


class Server:
    """web_app.py, under a command in which FD stands for a listening socket."""

    def __init__(self, host, daemon, *command, asgi=True, env=None):
        self.host, self.daemon = host, daemon
        host.copy_program("servers/web_app")
        listeners = [
            socket.create_server(("127.0.0.1", 0)) for each in command if "FD" in str(each)
        ]
        self.ports = [each.getsockname()[1] for each in listeners]
        descriptors = [each.fileno() for each in listeners]
        left = iter(descriptors)
        words = [w.replace("FD", str(next(left))) if "FD" in w else w for w in map(str, command)]
        launcher = [BIN / "profctl", "run", "--asgi", "--"] * asgi
        host.spawn(*launcher, sys.executable, *words, env=env, pass_fds=descriptors)
        for each in listeners:
            each.close()

    def connect(self, worker=0):
        return closing(http.client.HTTPConnection("127.0.0.1", self.ports[worker], TIMEOUT))

    def ask(self, path, method="GET", worker=0):
        with self.connect(worker) as connection:
            connection.request(method, path, f"body {SECRET}", {"Authorization": SECRET})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def requests(self):
        until(lambda: "request" not in self.daemon.open_ranges())
        self.daemon.dump()
        return Trace(self.host.export()).ranges("request")


UVICORN = "-m", "uvicorn", "web_app:app", "--fd", "FD", "--log-level", "critical"


def described(requests):
    return sorted((e["args"]["method"], e["args"]["route"], e["args"]["status"]) for e in requests)


@pytest.fixture(scope="module")
def served(daemon_pool):
    """A server that has both the flag and the middleware, and the answers to its requests."""
    with served_host(daemon_pool) as (host, daemon):
        server = Server(host, daemon, *UVICORN, env={"MIDDLEWARE": "1"})
        paths = "/v1/orders/X", "/static/files/X", "/tenants/X/files/X", "/X", "/fail", "/started"
        server.answers = {path: server.ask(path.replace("X", SECRET)) for path in paths}
        server.answers["user"] = server.ask(f"/users/{SECRET}?token={SECRET}", "POST")
        server.ask("/later")
        server.open_after_later = daemon.open_ranges()
        with server.connect() as connection:
            connection.request("GET", "/stream")
            stream = connection.getresponse()
            server.answers["first part"] = stream.readline()
            server.ask("/release")
            server.answers["second part"] = stream.read()
        with connect(f"ws://127.0.0.1:{server.ports[0]}/echo", proxy=None) as websocket:
            websocket.send("ping")
            server.answers["echo"] = websocket.recv()
        server.ranges = server.requests()
        yield server


@pytest.mark.xdist_group("asgi")
class TestRequests:
    def test_each_has_one_range_with_the_pattern_of_its_route(self, served):
        assert described(served.ranges) == [
            ("GET", "(no route)", 404),
            ("GET", "/fail", 500),
            ("GET", "/later", 200),
            ("GET", "/release", 200),
            ("GET", "/started", 200),
            ("GET", "/static/files/{name}", 200),
            ("GET", "/stream", 200),
            ("GET", "/v1/orders/{order}", 200),
            ("GET", "/…/files/{name}", 200),
            ("POST", "/users/{user}", 200),
        ]

    def test_nothing_that_a_client_sent_is_recorded(self, served):
        texts = [gzip.decompress(path.read_bytes()) for path in served.host.files()]
        assert any(b"/users/{user}" in text for text in texts)
        assert not any(SECRET.encode() in text for text in texts)

    def test_answers_streams_websockets_and_lifespan_pass_through(self, served):
        answers = served.answers
        assert answers["user"] == (200, f'"{SECRET}"')
        assert answers["/fail"] == (500, "Internal Server Error")
        assert json.loads(answers["/started"][1])[0] is True
        assert (answers["first part"], answers["second part"]) == (b"first\n", b"second\n")
        assert answers["echo"] == "ping"

    def test_an_error_and_a_stream_are_noted(self, served):
        by_route = {each["args"]["route"]: each["args"] for each in served.ranges}
        assert by_route["/fail"]["error"] == "KeyError"
        assert [route for route, args in by_route.items() if args.get("streamed")] == ["/stream"]

    def test_a_background_task_is_no_part_of_its_request(self, served):
        assert served.open_after_later == []

    def test_stats_by_an_arg(self, served):
        output = call_profctl(served.host, "stats", "--by", "arg:status", "--format", "json").stdout
        counts = {(row["name"], row["value"]): row["count"] for row in json.loads(output)}
        assert counts == {("request", "200"): 8, ("request", "404"): 1, ("request", "500"): 1}
        assert (
            "request  /v1/orders/{order}" in served.host.profctl("stats", "--by=arg:route").stdout
        )
        assert "no range with the arg 'x'" in served.host.profctl("stats", "--by=arg:x").stderr


def test_the_middleware_needs_no_launcher(host, shared_daemon):
    server = Server(host, shared_daemon, *UVICORN, asgi=False, env={"MIDDLEWARE": "1"})
    server.ask("/v1/orders/7")
    server.ask("/fail")
    expected = [("GET", "/fail", 500), ("GET", "/v1/orders/{order}", 200)]
    assert described(server.requests()) == expected


def test_each_forked_worker_records_its_own_requests(host, shared_daemon):
    server = Server(host, shared_daemon, host.copy_program("servers/forked_workers"), "FD", "FD")
    pids = [json.loads(server.ask("/started", worker=each)[1])[1] for each in (0, 1)]
    assert sorted(each["pid"] for each in server.requests()) == sorted(pids)


def test_hypercorns_spawned_worker_records(host, shared_daemon):
    server = Server(host, shared_daemon, "-m", "hypercorn", "web_app:app", "--bind", "fd://FD")
    server.ask("/users/7", "POST")
    assert described(server.requests()) == [("POST", "/users/{user}", 200)]
