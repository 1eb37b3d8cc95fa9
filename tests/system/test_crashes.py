"""The daemon, its summary writer and its clients are killed at random moments under load, and each
range is still counted once, in the traces and in the summaries.
"""

import contextlib
import fcntl
import random
import shutil
import struct
import sys
import time
from collections import defaultdict

import psutil
import pytest

import profd
from profd.trace.folder import COMPACTED, SUMMARY, is_finished_trace
from tests.support import core
from tests.support.host import files_under, until
from tests.support.processes import summary_writer_of
from tests.support.recording import summary_of
from tests.support.systemd import kill_program
from tests.support.traces import Trace

THREADS = 3
DAEMON_KILLS = 3
WRITER_KILLS = 3
SEEDS = [
    pytest.param(seed, marks=pytest.mark.long if seed in (0, 1, 3) else pytest.mark.slow)
    for seed in range(100)
]


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    return core.build("worker", tmp_path_factory.mktemp("worker"))


def install_with_random_settings(systemd, rng):
    hasty_daemon = systemd.host.copy_program("daemon/hasty_summaries")
    dump_period, max_file_size = (
        rng.choice(["30ms", "200ms", "60s"]),
        rng.choice(["200kB", "128MB"]),
    )
    has_few_files = (dump_period, max_file_size) == ("60s", "128MB")
    systemd.override(
        "ExecStart=",
        f"ExecStart={sys.executable} {hasty_daemon} profd.daemon.main --system",
        "RestartSec=0",
        "Nice=-10",  # so that other tests do not starve its writer
        f"Environment=PROFD_DUMP_PERIOD={dump_period}",
        f"Environment=PROFD_MAX_FILE_SIZE={max_file_size}",
        f"Environment=MAX_COMPACTED={4 if has_few_files else 16}",
        f"Environment=PROFD_COMPRESS={rng.choice(['true', 'false'])}",
    )
    systemd.profctl("install-service")


def kill_daemon(systemd):
    """Kills it at any moment but while it accepts a connection. Returns whether one was running.

    A client that is killed just after such a crash loses its events, as docs/service.md says.
    """
    with open(systemd.host.root / "hasty_summaries.py") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return systemd.signal_daemon()


def run_and_kill_at_random(systemd, program, rng):
    """Keeps two clients running while it kills them and the daemon. Returns the clients' jobs."""
    jobs = []
    running = []

    def start_client():
        job = f"client{len(jobs)}"
        environment = {"PROFD_JOB": job, "PROFD_RING_SIZE": "200MB"}
        client = systemd.spawn(program, job, THREADS, env=environment)
        client.reached()
        jobs.append(job)
        running.append(client)

    def kill_client():
        kill_program(running.pop(rng.randrange(len(running))))

    start_client()
    start_client()
    daemon_kills = 0
    while daemon_kills < DAEMON_KILLS:
        time.sleep(rng.choice([0.01, 0.3, 1.2]) * rng.random())  # the random moment
        if rng.random() >= 0.5:
            kill_client()
            start_client()
        elif kill_daemon(systemd):
            daemon_kills += 1
    while running:
        kill_client()
    return jobs


def kill_while_summarizing(systemd, rng):
    """Kills the writer or the daemon a few times as they work, and then lets them finish."""
    root = systemd.path("/var/lib/profd")

    for _ in range(WRITER_KILLS):
        systemd.profctl("dump")
        until(lambda: list(root.glob("*/.scratch-*")) or is_all_summarized(root), pause=0.002)
        time.sleep(rng.choice([0.02, 0.2]) * rng.random())  # the random moment
        if rng.random() < 0.3:
            kill_daemon(systemd)
        elif (daemon := systemd.daemon()) and (writer := summary_writer_of(daemon.pid)):
            with contextlib.suppress(psutil.NoSuchProcess):
                writer.kill()

    def is_compacted():
        systemd.profctl("dump")  # in case there are too few traces yet
        return files_under(root, f"*{COMPACTED}")

    # The daemon plans a compaction only after it has worked through the missing summaries.
    until(lambda: is_all_summarized(root), "the missing summaries", timeout=120)
    until(is_compacted, "a compaction")
    until(lambda: is_all_summarized(root), "the summaries", timeout=120)


def is_all_summarized(root):
    traces = (path for path in root.glob("*/uid-*/*") if is_finished_trace(path.name))
    return all(summary_of(trace).exists() for trace in traces)


def counts_in_summaries(systemd, jobs):
    """Each job's ranges, by the summaries alone."""
    copy = systemd.host.root / "summaries"
    copy.mkdir()
    for summary in files_under(systemd.path("/var/lib/profd"), f"*{SUMMARY}"):
        shutil.copy(summary, copy)
    counts = {}
    for job in jobs:
        counts[job] = sum(row["count"] for row in profd.load(copy, job=job).stats())
    return counts


def check_thread(ranges, begun, ended):
    """Checks the args of one thread's ranges against the counts that the thread itself kept.

    Every range that it ended is there, once, and finished. At most one more is there.
    """
    ranges = sorted(ranges, key=lambda args: args["n"][1])
    assert [args["n"][1] for args in ranges] == list(range(len(ranges)))
    assert begun <= len(ranges) <= ended + 1
    assert not any("unfinished" in args for args in ranges[:ended])


@pytest.mark.parametrize("seed", SEEDS)
def test_every_range_is_recorded_exactly_once(host, systemd, worker, seed):
    rng = random.Random(seed)
    install_with_random_settings(systemd, rng)
    jobs = run_and_kill_at_random(systemd, shutil.copy(worker, host.root), rng)
    kill_while_summarizing(systemd, rng)

    trace = Trace(systemd.export())
    job_of_pid = {pid: process.get("job") for pid, process in trace.processes().items()}
    ranges = defaultdict(list)
    for each in trace.ranges("work"):
        thread = each["args"]["n"][0]
        ranges[job_of_pid[each["pid"]], thread].append(each["args"])
    assert ranges
    for job in jobs:
        progress = list(struct.iter_unpack("QQ", (host.root / job).read_bytes()))
        assert len(progress) == THREADS
        for thread, (begun, ended) in enumerate(progress):
            check_thread(ranges[job, thread], begun, ended)

    in_traces = {job: sum(len(ranges[job, thread]) for thread in range(THREADS)) for job in jobs}
    assert counts_in_summaries(systemd, jobs) == in_traces
    assert trace.lost() == {}
    assert len(trace.fragments()) == len(trace.ranges())
    assert "Traceback" not in systemd.journal()
    files = sorted(files_under(systemd.path("/var/lib/profd"), "profile*.json*"))
    Trace(rng.choice(files)).query()  # fails if Perfetto finds fault with the file
