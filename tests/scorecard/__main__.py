"""Runs the scorecard's jobs, and says for how many `profctl advise` gave the right answer.

It exits with 1 if under 90% of the incidents get the right cause first, or if a healthy job gets
any finding. Each job's recording and output are kept in build/scorecard/NAME.
"""

import argparse
import fnmatch
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import profd
from tests.scorecard import running, schedule
from tests.scorecard.job import RECORDINGS, Job
from tests.scorecard.running import Recorder, Run
from tests.scorecard.table import HELD_OUT, JOBS

MIN_RIGHT_PERCENT = 90


@dataclass(frozen=True)
class Verdict:
    job: Job
    run: Run
    findings: list[dict] = field(default_factory=list)
    error: str = ""  # why the job counts as wrong


def judge(job: Job, run: Run, advise: Callable[[Job], list[dict]]) -> Verdict:
    if run.skipped:
        return Verdict(job, run)
    if run.failure:
        return Verdict(job, run, error=f"did not run as planned: {run.failure}")
    try:
        findings = advise(job)
    except Exception as error:  # one job's failure must not cost the others their score
        return Verdict(job, run, error=f"advise failed: {error!r}")
    if not job.answers:
        return Verdict(job, run, findings, "a false alarm" if findings else "")
    if not findings:
        return Verdict(job, run, error="missed")
    measurements = running.measurements(job)
    mismatches = [list(a.mismatches(findings[0], job.name, measurements)) for a in job.answers]
    return Verdict(job, run, findings, "; ".join(min(mismatches, key=len)))


def advise_in_process(job: Job) -> list[dict]:
    return profd.load(job.folder / "traces").advise()


def describe(verdict: Verdict, is_verbose: bool) -> str:
    job, run = verdict.job, verdict.run
    if run.skipped:
        return f"skipped {'':5} {job.label:30} {run.skipped}"
    expected = " or ".join(map(str, job.answers)) or "nothing"
    came = ", ".join(each["check"] for each in verdict.findings) or "nothing"
    line = f"{'WRONG' if verdict.error else 'right':7} {run.seconds:3.0f} s {job.label:30} "
    line += f"expected {expected}; got {came}" + (f" ({verdict.error})" if verdict.error else "")
    details = [json.dumps(each, indent=2, default=str) for each in verdict.findings if is_verbose]
    return "\n".join([line, *details])


def print_totals(verdicts: list[Verdict]) -> bool:
    """Returns whether the score is good enough."""
    judged = [each for each in verdicts if not each.run.skipped]
    incidents = [each for each in judged if each.job.answers]
    held_out = [each for each in incidents if each.job in HELD_OUT]
    healthy = [each for each in judged if not each.job.answers]
    print()
    for title, group in ("Incidents", incidents), ("Of those, held out", held_out):
        if group:
            right, share = _count_right(group), _count_right(group) / len(group)
            print(f"{title}: {right} of {len(group)} got the right cause first ({share:.0%})")
    if healthy:
        alarms = sum(bool(each.findings) for each in healthy)
        print(f"Healthy jobs: {alarms} of {len(healthy)} got a finding")
    for title, labels in (
        ("Did not run as planned", [each.job.label for each in verdicts if each.run.failure]),
        ("Skipped", [each.job.label for each in verdicts if each.run.skipped]),
    ):
        if labels:
            print(f"{title}: {', '.join(labels)}")
    finds_enough = 100 * _count_right(incidents) >= MIN_RIGHT_PERCENT * len(incidents)
    return bool(judged) and finds_enough and _count_right(healthy) == len(healthy)


def _count_right(verdicts: list[Verdict]) -> int:
    return sum(not each.error for each in verdicts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.scorecard", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="NAME", help="a job, or a pattern such as 'sim_*'")
    add("--held-out", action="store_true", help="pick only among the held-out incidents")
    add("--rejudge", action="store_true", help="run nothing, and judge the kept recordings again")
    add("-v", "--verbose", action="store_true", help="print the findings in full")
    add("--cuda-venv", type=Path, default=".venv-cuda", help="for the simulator's jobs")
    arguments = parser.parse_args()

    candidates = HELD_OUT if arguments.held_out else JOBS
    picked = set()
    for pattern in arguments.patterns or ["*"]:
        if not (labels := fnmatch.filter([job.label for job in candidates], pattern)):
            parser.error(f"no job matches {pattern!r}; see tests/scorecard/table.py")
        picked.update(labels)
    arguments.jobs = [job for job in candidates if job.label in picked]
    return arguments


def main() -> int:
    arguments = parse_arguments()
    start = time.monotonic()
    verdicts = []

    def report(verdict: Verdict) -> None:
        verdicts.append(verdict)
        print(describe(verdict, arguments.verbose) + "\n", end="", flush=True)  # in one write

    if arguments.rejudge:
        os.environ["XDG_CACHE_HOME"] = str(RECORDINGS / "cache")
        for job in arguments.jobs:
            report(judge(job, Run.kept(job), advise_in_process))
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs end too
        recorder = Recorder(arguments.cuda_venv)
        schedule.run_all(
            arguments.jobs,
            lambda job: report(judge(job, recorder.record(job), running.advise)),
            recorder.cancel,
        )
    has_passed = print_totals(verdicts)
    print(f"It took {time.monotonic() - start:.0f} s")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
