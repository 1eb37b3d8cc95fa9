"""The watcher, in a real daemon: what it reports, where, and how often."""

import contextlib
import http.server
import json
import os
import pwd
import shlex
import shutil
import signal
import stat
import sys
import threading

import psutil
import pytest

from profd import protocol
from profd.errors import Error
from profd.launch import hook
from tests.support.host import BIN, until
from tests.support.metrics import free_port, scrape, values
from tests.support.paths import CHECKOUT
from tests.support.requirements import require
from tests.support.traces import Trace

EXAMPLES = CHECKOUT / "examples"
# It also saves its capabilities, and those of a program that it starts.
HOOK = "sh -c 'cat >> findings; grep -E \"^Cap(Inh|Prm|Eff|Amb)\" /proc/self/status > capabilities'"


def start_job(host, fault, **env):
    job = host.start("servers/watched_job", fault, env={"PROFD_JOB": "4711", **env})
    assert job.reached() == "warm"
    return job


def reported(daemon, check, state="new"):
    def matching():
        findings = daemon.ask(protocol.ListFindings())["findings"]
        return [each for each in findings if (each["check"], each["state"]) == (check, state)]

    (finding,) = until(matching, f"a {check} that is {state}", timeout=120, pause=0.2)
    return finding


def given_to_the_hook(host, check):
    path = host.root / "findings"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    findings = (json.loads(line) for line in lines if line.endswith("\n"))
    return [each for each in findings if each["check"] == check]


def test_a_hang_is_reported_once_and_everywhere_and_again_when_it_ends(host):
    port = free_port()
    daemon = host.daemon(watch=True, on_finding=HOOK, metrics_address=f"127.0.0.1:{port}")
    job = start_job(host, "hang", RANK="3")
    job.go_on()
    finding = reported(daemon, "hang")
    assert finding["where"].startswith("wait_for_storage") and finding["active"]
    assert finding["message"].endswith("Only this host's ranks were judged.")
    assert "hang in job 4711: " in host.profctl("status").stdout
    assert "hang in job 4711: " in host.profctl("top").stdout

    samples, labels = scrape(port), {"job_id": "4711", "rank": "3"}
    assert values(samples, "profd_active_findings", check="hang", **labels) == [1]
    assert values(samples, "profd_steps_total", **labels)[0] >= 60
    assert values(samples, "profd_last_step_seconds", **labels)[0] >= 0.02
    assert values(samples, "profd_since_progress_seconds", **labels)[0] >= 5
    assert values(samples, "profd_oldest_open_range_seconds", **labels)[0] >= 5
    assert values(samples, "profd_deaths_total", **labels) == [0]

    job.go_on()
    assert not reported(daemon, "hang", "ended")["active"]
    assert not values(scrape(port), "profd_active_findings", check="hang")
    assert daemon.log.count("hang in job 4711: ") == 1
    assert daemon.log.count("hang in job 4711 has ended") == 1
    assert [each["state"] for each in given_to_the_hook(host, "hang")] == ["new"]
    masks = [line.split()[1] for line in (host.root / "capabilities").read_text().splitlines()]
    assert masks == ["0" * 16] * 4

    daemon.dump()
    trace = Trace(host.export())
    assert [each["args"]["state"] for each in trace.marks("hang")] == ["new", "ended"]
    assert not any("where" in each["args"] for each in trace.marks("hang"))
    with_source = Trace(host.export("--source")).marks("hang")[0]
    assert "sys.stdin.readline()" in with_source["args"]["where"]
    (saved,) = trace.marks("stack at a hang")
    assert "wait_for_storage" in str(saved["args"]["traceback"])
    assert any(path.stat().st_mode & stat.S_ISVTX for path in host.files())


def test_a_slowdown_is_reported_and_so_is_its_end(host):
    daemon = host.daemon(watch=True, dump_period="3s")
    job = start_job(host, "slow")
    job.go_on()
    assert reported(daemon, "slowdown")["where"].startswith("upload_metrics")
    job.go_on()
    reported(daemon, "slowdown", "ended")
    assert daemon.log.count("slowdown in job 4711: ") == 1


def test_a_death_is_reported_and_a_hook_that_fails_harms_nothing(host):
    port = free_port()
    failing = "sh -c 'echo no route to host >&2; exit 3'"
    daemon = host.daemon(watch=True, on_finding=failing, metrics_address=f"127.0.0.1:{port}")
    start_job(host, "die").go_on()
    assert "ValueError: no such shard" in reported(daemon, "crash")["message"]
    assert values(scrape(port), "profd_deaths_total", job_id="4711") == [1]
    problems = until(lambda: daemon.status()["problems"])
    assert problems == ["on_finding failed: it exited with code 3: no route to host"]
    with pytest.raises(Error, match="cannot be set over the socket"):
        daemon.configure(on_finding="true")
    daemon.configure(**daemon.configure()["settings"])


def test_a_hook_does_not_inherit_the_daemons_single_blas_thread(host):
    """A hook may start the job again."""
    host.daemon(watch=True, on_finding=f"sh -c 'cd {host.root}; env > draft; mv draft variables'")
    start_job(host, "die").go_on()
    until((host.root / "variables").exists)
    names = {line.partition("=")[0] for line in (host.root / "variables").read_text().splitlines()}
    assert "PROFD_SOCKET" in names
    assert "OPENBLAS_NUM_THREADS" not in names


def test_run_prints_a_line_and_its_private_daemon_gives_the_hook_a_death(host):
    program = host.copy_program("servers/watched_job")
    settings = "--set", "watch=true", "--set", f"on_finding={HOOK}"
    run = host.spawn(BIN / "profctl", "run", *settings, "--", sys.executable, program, "hang")
    assert run.reached() == "warm"
    run.go_on()
    line = next(line for line in run.stderr if line.startswith("profctl: hang in job "))
    assert "Where: wait_for_storage" in line
    (hang,) = until(lambda: given_to_the_hook(host, "hang"))
    os.kill(hang["evidence"]["pid"], signal.SIGKILL)
    assert run.wait() == 128 + signal.SIGKILL
    until(lambda: given_to_the_hook(host, "crash"))


def test_run_refuses_a_hook_that_cannot_run(host):
    refusal = host.profctl("run", "--set", "on_finding=./missing", "--", "true", code=2)
    assert "./missing is not found" in refusal.stderr


def test_a_hook_that_hangs_is_killed_with_its_children(tmp_path):
    command = ["sh", "-c", "sleep 1000 & echo $! > child; wait"]
    assert hook.run(str(tmp_path), command, b"x" * 10**6, 2) == "it was killed after 2 s"
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        until(lambda: child.status() == psutil.STATUS_ZOMBIE)


def test_a_hook_gets_its_words_with_no_shell(tmp_path):
    assert hook.run(str(tmp_path), shlex.split("touch $HOME;x"), b"", 60) is None
    assert [path.name for path in tmp_path.iterdir()] == ["$HOME;x"]
    assert "cannot run nothing: No such file" in hook.run(str(tmp_path), ["nothing"], b"", 60)


def run_example(host, name, *arguments, check="hang", job="4711", env=None):
    finding = {"check": check, "message": "<!channel> stuck", "where": "f", "suggestion": "Look."}
    finding |= {"evidence": {"job": job, "host": "node"}, "uid": os.getuid()}
    process = host.spawn(sys.executable, EXAMPLES / "hooks" / name, *arguments, env=env)
    assert process.communicate(json.dumps(finding)) == ("", "")


def test_the_example_posts_to_a_webhook(host):
    posted = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        (host.root / "url").write_text(f"http://127.0.0.1:{server.server_port}/\n")
        run_example(host, "post_to_webhook.py", "url", env={"no_proxy": "*"})
    assert posted[0]["text"].startswith("hang in job 4711 on node: &lt;!channel&gt; stuck\n")


def test_the_example_cancels_only_a_hung_slurm_job_of_that_user(host):
    (scancel := host.root / "scancel").write_text('#!/bin/sh\necho "$@" >> cancelled\n')
    scancel.chmod(0o755)
    for check, job in ("hang", "4711"), ("slowdown", "4712"), ("hang", "--me"):
        run_example(host, "cancel_hung_job.py", check=check, job=job, env={"PATH": host.root})
    user = pwd.getpwuid(os.getuid()).pw_name
    assert (host.root / "cancelled").read_text() == f"--user={user} 4711\n"


def test_promtool_accepts_the_alert_rules_and_they_fire(host):
    require(shutil.which("promtool"), "promtool")
    host.run("promtool", "check", "rules", EXAMPLES / "prometheus-alerts.yml")
    host.run("promtool", "test", "rules", CHECKOUT / "tests/data/prometheus-alerts-test.yml")
