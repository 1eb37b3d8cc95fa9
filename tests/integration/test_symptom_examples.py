"""Each example of docs/troubleshooting.md gets the finding, and the line, that the page quotes."""

import sys

from tests.support.host import BIN, TIMEOUT, until
from tests.support.paths import CHECKOUT, line_of

EXAMPLES = CHECKOUT / "examples/symptoms"
SILENCE_S = 7  # `advise` takes 5 s without progress for a hang


def assert_finding(host, summary, check, example, code):
    """Both the summary of `run` and `advise` must have the check, and blame the line `code`."""
    place = f"{example.name}:{line_of(example, code)}): {code}"
    findings = host.rows("advise")
    assert any(each["check"] == check and place in each["where"] for each in findings), findings
    assert f"{check}, in job" in summary


def test_the_slow_job_has_a_slowdown_at_its_logging_call(host):
    example = EXAMPLES / "slow_job.py"
    summary = host.profctl("run", "--", sys.executable, example).stderr
    assert_finding(host, summary, "slowdown", example, "time.sleep(0.3)")


def test_the_hung_job_has_a_hang_at_its_lock(host, daemon):
    def has_hung():
        ranges = [each for client in daemon.status()["clients"] for each in client["open_ranges"]]
        return any(each["name"] == "update cache" and each["age_s"] > SILENCE_S for each in ranges)

    example = EXAMPLES / "hung_job.py"
    run = host.spawn(BIN / "profctl", "run", "--", sys.executable, example)
    # The page uses `timeout`, whose time a slow start on a busy machine could use up.
    until(has_hung, "the job to hang", pause=0.2)
    run.terminate()
    _, summary = run.communicate(timeout=TIMEOUT)
    assert_finding(host, summary, "hang", example, "cache_lock.acquire()")


def test_the_dead_job_has_a_crash_at_its_bad_key(host):
    example = EXAMPLES / "dead_job.py"
    summary = host.profctl("run", "--", sys.executable, example, code=1).stderr
    assert_finding(host, summary, "crash", example, 'return record["label"]')


def test_the_slow_server_has_a_blocked_loop_at_its_blocking_call(host):
    example = EXAMPLES / "slow_server.py"
    summary = host.profctl("run", "--", sys.executable, example).stderr
    assert_finding(host, summary, "blocked_loop", example, "time.sleep(0.5)")


def test_an_isolated_python_does_not_connect(host):
    result = host.profctl("run", "--", sys.executable, "-I", "-c", "import time; time.sleep(1)")
    assert "none of the command's processes connected" in result.stderr
