"""Faults around a running daemon, each injected for real. tests/system has those that need root."""

import contextlib
import os
import resource
import shutil
import socket
import time
from pathlib import Path

import pytest

from tests.support.clocks import wall_clock_from
from tests.support.frames import frame, send_lines, unframe
from tests.support.host import BIN, until
from tests.support.traces import Trace


def test_a_stopped_daemon_never_blocks_a_program(host, daemon):
    small_ring = {"PROFD_RING_SIZE": "64kB"}
    program = host.start("daemon/bursts", "after_connecting", 300_000, env=small_ring)
    program.reached()
    files = daemon.dump()
    with daemon.stopped():
        program.advance()
        host.start("daemon/bursts", "flat", 10).finish()
    files += daemon.dump()
    program.finish()
    trace = Trace(*files, *daemon.dump())
    assert len(trace.ranges("x")) + trace.lost()["ring_full"] == 300_010
    assert trace.marks("resumed")


@pytest.mark.long  # profctl waits for 10 s
def test_profctl_gives_up_on_a_stopped_daemon(host, daemon):
    with daemon.stopped():
        error = host.profctl("status", code=1).stderr
    assert "did not answer within 10 s; it may be stopped" in error
    assert daemon.is_up()


@pytest.mark.long  # the daemon reports the disk after 10 s
def test_a_hung_disk_blocks_neither_status_nor_a_socket_client(host, daemon):
    (own_folder,) = host.output_dir.iterdir()
    daemon.dump()
    os.mkfifo(own_folder / "rings.new")  # the recorder's next write of it waits for a reader
    program = host.start("daemon/hold_ranges", "x")
    program.reached()
    until(lambda: "has been waiting" in (daemon.status()["traces"]["problem"] or ""), pause=0.2)

    marks = [{"type": "mark", "name": "m", "args": {"a": "b" * 30_000}}] * 1200
    assert send_lines(daemon.socket, marks) == []
    assert daemon.open_ranges() == ["x"]

    (own_folder / "rings.new").read_bytes()
    program.finish()
    daemon.dump()
    trace = Trace(*host.files())
    assert trace.names() == ["x"]
    assert 0 < trace.lost()["queue_full"] == 1200 - len(trace.marks("m"))


def open_files(pid):
    paths = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            paths.append(os.readlink(descriptor))
    return paths


def test_deleting_the_output_folder_loses_nothing_of_the_current_file(host, daemon):
    def delete_folder():
        shutil.rmtree(host.output_dir, ignore_errors=True)  # the daemon may be writing in it
        return not host.output_dir.exists()

    program = host.start("daemon/bursts", "twice", 100)
    until(host.partial_files)
    program.reached()
    until(delete_folder)
    program.finish()

    trace = Trace(*daemon.dump())
    assert len(trace.ranges("x")) == 200
    assert trace.lost() == {}
    names = [Path(path).name for path in open_files(daemon.process.pid)]
    assert "lock" in names
    assert "lock (deleted)" not in names


def test_a_live_socket_is_not_replaced(host, daemon):
    assert "another daemon is listening" in host.run(BIN / "profd", "--user", code=1).stderr
    assert daemon.is_up()


def test_a_stale_socket_is_replaced(host, daemon):
    daemon.kill()
    assert "nothing is listening" in host.profctl("status", code=1).stderr
    host.daemon().stop()


def test_a_file_at_the_sockets_path_is_not_replaced(host):
    host.socket.write_text("precious")
    assert "is not a socket" in host.run(BIN / "profd", "--user", code=1).stderr
    assert host.socket.read_text() == "precious"


def test_near_its_descriptor_limit_the_daemon_refuses_clients_but_not_requests(host):
    daemon = host.daemon(wrapper=["prlimit", "--nofile=96:96"])
    programs = [host.start("daemon/reconnecting") for _ in range(16)]
    for program in programs:
        program.reached()
    accepted = {client["pid"] for client in daemon.status()["clients"]}
    assert 5 < len(accepted) < 16
    assert Trace(*daemon.dump()).fragments("x")
    assert "near its limit of 96 descriptors" in daemon.log

    # Those that were accepted end first, which makes room for the rest.
    for program in sorted(programs, key=lambda program: program.pid not in accepted):
        program.advance()
        program.finish()
        daemon.dump()
    assert len(Trace(*host.files()).ranges("x")) == 16


def test_with_no_descriptor_left_the_daemon_waits_and_recovers(host, daemon):
    host.start("daemon/hold_ranges", "connected").reached()
    daemon.dump()
    pid = daemon.process.pid
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    host.start("daemon/one_range", "queued").finish()
    until(lambda: "cannot accept a client: Too many open files" in daemon.log)

    resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
    assert daemon.open_ranges() == ["connected"]
    assert Trace(*daemon.dump()).names() == ["queued"]


def wall_clock_offset(path):
    """The seconds by which the wall clock was ahead of the monotonic one when the file began."""
    header = Trace(path).document
    return (header["baseTimeNanoseconds"] - header["profd"]["monotonic_ns"]) / 1e9


@pytest.mark.parametrize("step", ["-3600", "+3600"])
def test_a_step_of_the_wall_clock_changes_no_duration_or_nesting(host, step):
    offset = host.root / "offset"
    offset.write_text("+0")
    daemon = host.daemon(env=wall_clock_from(offset))
    began = time.monotonic_ns()
    program = host.start("daemon/before_across_after")
    program.reached()
    (first,) = daemon.dump()

    draft = host.root / "draft"
    draft.write_text(step)
    draft.replace(offset)
    daemon.dump()
    program.finish()
    (second,) = daemon.dump()

    assert wall_clock_offset(second) - wall_clock_offset(first) == pytest.approx(int(step), abs=1)
    joined = Trace(host.export())
    assert joined.outline() == [("outer", 0), ("before", 1), ("across", 1), ("after", 1)]
    assert joined.one("outer")["dur"] * 1000 < time.monotonic_ns() - began


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        ("head", "is not within a lap of its tail"),
        ("label", "a label that was never published"),
    ],
)
def test_a_corrupt_ring_disconnects_only_its_own_program(host, daemon, field, reason):
    bystander = host.start("daemon/hold_ranges", "bystander")
    culprit = host.start("daemon/corrupt_ring", field)
    bystander.reached()
    culprit.reached()
    files = daemon.dump()
    with daemon.stopped():  # or it might read the record before the damage is done
        culprit.advance()
    until(lambda: reason in daemon.log)
    culprit.finish()
    bystander.finish()

    trace = Trace(*files, *daemon.dump())
    assert trace.names() == ["bystander"]
    assert trace.lost() == {"corrupt_ring": 1}


@pytest.mark.parametrize("field", ["negative time", "future time"])
def test_an_event_with_an_impossible_time_is_dropped_alone(host, daemon, field):
    program = host.start("daemon/corrupt_ring", field)
    program.reached()
    files = daemon.dump()
    with daemon.stopped():
        program.advance()
    program.finish()
    trace = Trace(*files, *daemon.dump())
    assert (len(trace.marks("a")), len(trace.marks("b")), len(trace.ranges("x"))) == (1, 0, 100)
    assert trace.lost() == {"bad_time": 1}


def test_shared_memory_that_could_shrink_is_refused(daemon):
    with socket.socket(socket.AF_UNIX) as connection, open(os.memfd_create("x"), "wb") as memory:
        memory.truncate(20 << 20)
        connection.connect(str(daemon.socket))
        socket.send_fds(connection, [frame({"type": "attach"})], [memory.fileno()])
        (reply,) = unframe(connection.recv(4096))
    assert "not a memfd that is sealed against shrinking" in reply["message"]
