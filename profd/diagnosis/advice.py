"""Runs every check on every job, and leaves one finding for each incident."""

import shlex
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace

from profd.diagnosis import detect
from profd.diagnosis.checks import (
    compilation,
    crashes,
    event_loop,
    expensive,
    gpus,
    hangs,
    kernels,
    losses,
    memory,
    phases,
    requests,
    starvation,
    steps,
    stragglers,
    updates,
    waiting,
)
from profd.diagnosis.job import QUERY, Finding, Job, jobs_in, program_jobs
from profd.evidence import RSS, RUN_QUEUE_DELAY
from profd.kernels.loading import has_kernels, profiles_of
from profd.kernels.profile import Profile
from profd.kernels.timeline import Timeline, timelines_of
from profd.summaries.engine import QueryEngine
from profd.summaries.reading.summary import Summary

# Every value of a finding's `check`.
CHECKS = (
    *("hang", "crash", "slowdown", "recompilation", "cpu_starved", "throttling", "straggler"),
    *("input_bound", "slow_step", "slow_start", "skipped_updates", "communication"),
    *("launch_bound", "gpu_idle", "expensive_operation", "memory_growth", "data_loss"),
    *("blocked_loop", "needless_sync"),
)

# Causes come before what they may explain.
_IN_ORDER: tuple[Callable[[Job], Iterator[Finding]], ...] = (
    *(hangs.hang, losses.vanished, crashes.crash, gpus.gpu_faults),
    *(event_loop.blocked_loop, requests.slower_requests, requests.slow_requests),
    *(compilation.recompilation, steps.slowdown, starvation.cpu_starved, gpus.throttling),
    *(stragglers.straggler, waiting.input_bound, kernels.input_bound),
    *(phases.garbage_collection, phases.planned_work, steps.slow_step, phases.slow_start),
    *(updates.skipped_updates, waiting.communication, kernels.communication),
    *(kernels.needless_sync, kernels.launch_bound, gpus.launch_bound),
    *(kernels.gpu_idle, gpus.gpu_idle),
    *(kernels.expensive_operation, expensive.expensive_operation),
    *(memory.memory_growth, losses.data_loss),
)
# These judge by CPU time, so they are skipped for another tool's trace that has kernels.
_BY_THE_CPUS_TIME = (
    *(steps.slowdown, waiting.input_bound, waiting.communication, stragglers.straggler),
    expensive.expensive_operation,
)

_STALLS = {
    *("recompilation", "cpu_starved", "straggler", "input_bound", "slowdown", "slow_step"),
    "blocked_loop",
}
# A finding is left out if earlier ones of these checks cost at least half as much as it does.
_EXPLAINED_BY = {
    "straggler": {"recompilation", "cpu_starved", "throttling", "slowdown"},
    "input_bound": {"cpu_starved", "straggler"},
    "slow_step": {"cpu_starved", "straggler", "slowdown"},
    "communication": _STALLS,
    "launch_bound": _STALLS | {"needless_sync"},
    "gpu_idle": _STALLS | {"launch_bound", "communication", "needless_sync"},
    "expensive_operation": _STALLS,
}
_ONCE_FOR_A_JOB = (
    *("cpu_starved", "input_bound", "communication"),
    *("launch_bound", "gpu_idle", "expensive_operation"),
)
_CLEARER_WITH_KERNELS = (
    *("slowdown", "straggler", "communication"),
    *("launch_bound", "gpu_idle", "expensive_operation"),
)
_AFTER_LIMIT_S = 10  # a slowdown that begins this near the recompile limit is put down to it
_ENDINGS = ("hang", "crash")


def _explains_growth(earlier: Finding, growth: Finding) -> bool:
    facts = earlier.evidence
    if facts.get("out_of_memory"):  # its message has the growth
        return bool(facts["pid"] == growth.evidence["pid"])
    # Memory grows while a function is recompiled, since every compiled version is kept.
    is_compiling = earlier.check == "recompilation" and not facts["hit_limit"]
    return is_compiling and growth.evidence["counter"] == RSS


def _is_explained(finding: Finding, earlier: list[Finding]) -> bool:
    """Whether `earlier`, the findings so far about its job, make this one redundant."""
    check, facts = finding.check, finding.evidence
    checks = {each.check for each in earlier}
    if check in _ONCE_FOR_A_JOB and check in checks:
        return True
    if check == "straggler" and any(
        each.check == check and each.evidence["pid"] == facts["pid"] for each in earlier
    ):
        return True
    if check == "crash":  # a job that hangs is told to end at its time limit
        return facts.get("signal") == signal.SIGTERM and "hang" in checks
    if check == "memory_growth":
        return any(_explains_growth(each, finding) for each in earlier)
    if check == "slowdown":  # past its limit, the compiler leaves calls uncompiled
        limits = (each for each in earlier if each.evidence.get("hit_limit"))
        return any(abs(each.evidence["time"] - facts["time"]) < _AFTER_LIMIT_S for each in limits)
    causes = _EXPLAINED_BY.get(check, set())
    if check == "slow_step":
        causes = causes | {"input_bound"} if facts["phase"] == "data" else causes
        causes = set() if facts["phase"] in ("checkpoint", "evaluation") else causes
    if "device" in facts:  # findings from kernels are of times that do not overlap
        earlier = [each for each in earlier if "device" not in each.evidence]
    return sum(each.cost for each in earlier if each.check in causes) >= finding.cost / 2 > 0


def _rank(finding: Finding) -> tuple[int, float]:
    """Hangs and deaths come first, and then the most costly."""
    if finding.check in _ENDINGS:
        return _ENDINGS.index(finding.check), 0
    return len(_ENDINGS) + (finding.check == "data_loss"), -finding.cost


def _with_capture_command(job: Job, finding: Finding) -> Finding:
    """Adds how to capture kernels, if the job could and they would say more."""
    uses_gpus = job.has_torch and any(job.catalog.processes[pid].gpus for pid in job.pids)
    is_missing = uses_gpus and not job.timelines and finding.evidence.get("phase") != "data"
    if finding.check not in _CLEARER_WITH_KERNELS or not is_missing:
        return finding
    key = "job" if finding.evidence["job"] else "pid"
    command = f"profctl start --steps 5 --kernels --{key} {shlex.quote(str(finding.evidence[key]))}"
    return replace(
        finding, suggestion=f"{finding.suggestion} To see its kernels, while it runs: {command}"
    )


def _latest_timelines(job: Job, profiles: list[Profile]) -> list[Timeline]:
    latest = {each.pid: each for each in profiles if each.pid in job.pids}
    return [gpu for profile in latest.values() for gpu in timelines_of(profile)]


def advise(
    engine: QueryEngine, summary: Summary | None = None, with_kernels: bool = True
) -> list[Finding]:
    """Returns the findings of all the jobs: hangs and deaths first, then the most costly.

    `summary` is the answer to QUERY, if the caller has it already.
    """
    findings: list[Finding] = []
    for job in jobs_in(engine, summary or engine.summarize(QUERY)):
        job.timelines = _latest_timelines(job, profiles_of(engine) if with_kernels else [])
        skipped = _BY_THE_CPUS_TIME if job.timelines and job.is_foreign else ()
        # The GPUs are checked last, so a job's finding may have named a throttled one already.
        named = {each.evidence["uuid"] for each in findings if each.check == "throttling"}
        own: list[Finding] = []
        for finding in (each for check in _IN_ORDER if check not in skipped for each in check(job)):
            is_named = finding.check == "throttling" and finding.evidence["uuid"] in named
            if not is_named and not _is_explained(finding, own):
                own.append(_with_capture_command(job, finding))
        findings += own
    return sorted(findings, key=_rank)


def describe_limits(engine: QueryEngine, summary: Summary, jobs: list[Job] | None = None) -> str:
    """Says what was checked and what could not be, for when there is no finding."""
    jobs = jobs or program_jobs(engine, summary)
    has_torch = any(job.has_torch for job in jobs)
    has_steps = has_torch or any(each.steps for job in jobs for _, each in job.processes)
    no_steps = "too few steps" if has_steps else "no steps; `--torch` or profd.step() marks them"
    topics = {
        "hangs and deaths": None,
        "step times and phases": None
        if any(detect.is_long_enough(loop) for job in jobs for loop in job.loops.values())
        else no_steps,
        "lines of code": None if summary.samples else "no samples",
        "memory": None if any(name == RSS for _, name in summary.levels) else "not recorded",
        "CPU contention": None
        if any(name == RUN_QUEUE_DELAY for _, name in summary.levels)
        else "not recorded",
        "GPUs": None
        if any(each.uuid for each in engine.catalog.processes.values())
        else "no counters",
    }
    if has_kernels(engine.catalog):
        topics |= {"kernels": None, "GPUs' counters": topics.pop("GPUs") and "not recorded"}
    elif any(each.gpus for each in engine.catalog.processes.values()) and has_torch:
        topics["kernels"] = "none; `profctl start --steps 5 --kernels` captures them"
    text = f"checked {', '.join(topic for topic, why in topics.items() if not why)}"
    if missing := [f"{topic} ({why})" for topic, why in topics.items() if why]:
        text += f"; could not check {', '.join(missing)}"
    return text
