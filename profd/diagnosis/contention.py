"""Follows a process that was ready to run to what had its core: a quota, itself or a neighbour."""

from profd import evidence
from profd.diagnosis.cause import Cause
from profd.diagnosis.job import Job
from profd.summaries.tables import Window
from profd.text import count

_MIN_THROTTLED = 20  # percent of its cgroup's periods
_MIN_OWN_USE = 0.7  # of the cores that it may use, for the job to be crowding itself out
_MAX_OWN_USE = 1.15  # above this, the job's processes cannot all be on those cores
_MIN_NEIGHBOUR = 25  # percent of a core, for another recorded process to be named


def time_without_a_core(wall: float, cpu: float, run_queue: float) -> float:
    """The wall time that a process lost, from its threads' time on a core and in the queue."""
    return run_queue * wall / max(wall, cpu + run_queue, 1)


def _cpu_of_others(job: Job, pid: int, window: Window) -> dict[int, float]:
    """The mean percent of a core, over the whole window, of each recorded process on its host."""
    host, use = job.catalog.processes[pid].host, {}
    for other, process in job.catalog.processes.items():
        if process.is_program and process.host == host:
            first, last = job.lifetime(other)
            share = (min(last, window[1]) - max(first, window[0])) / max(window[1] - window[0], 1)
            if share > 0:
                use[other] = share * (job.mean_of(other, evidence.CPU, window) or 0)
    return use


def what_had_the_core(job: Job, pid: int, window: Window) -> Cause:
    level = job.summary.levels.get((pid, evidence.THREADS))
    threads = round(level.highest) if level else None
    throttled = job.mean_of(pid, evidence.CPU_THROTTLED, window) or 0
    if throttled >= _MIN_THROTTLED and (limit := job.last_of(pid, evidence.CPU_LIMIT)):
        return Cause(
            f"Its cgroup has a CPU quota of {limit:.3g} cores, and was throttled in "
            f"{throttled:.0f}% of its periods.",
            f"its counters `{evidence.CPU_THROTTLED}` and `{evidence.CPU_LIMIT}`",
            "Raise the quota (a pod's CPU limit, Docker's --cpus, systemd's CPUQuota), or fit the "
            "threads and DataLoader workers to it: libraries size their pools by the host's cores.",
            "cpu_starved",
            {"cause": "quota", "cpu_limit": limit, "threads": threads},
        )
    cores = round(job.mean_of(pid, evidence.CPUS_ALLOWED, window) or 0)
    use = _cpu_of_others(job, pid, window)
    team = {*job.loops, *(each for each in job.pids if job.is_loader_worker(each)), pid}
    own = sum(use.get(each, 0) for each in team)
    where = f"its counters `{evidence.RUN_QUEUE_DELAY}` and `{evidence.CPU}`"
    facts = {"cpus_allowed": cores or None, "threads": threads}
    if cores and _MIN_OWN_USE <= own / 100 / cores <= _MAX_OWN_USE:
        processes = sum(use.get(each, 0) > 0 for each in team)
        return Cause(
            f"The job has too many threads for the {count(cores, 'core')} that it may use: this "
            f"process has {threads or 'many'}"
            + f", and {processes:,} of the job's processes were running" * (processes > 1)
            + ".",
            where,
            "Use fewer threads (OMP_NUM_THREADS, torch.set_num_threads), ranks or DataLoader "
            "workers, or give the job more cores, as with Slurm's --cpus-per-task.",
            "cpu_starved",
            facts | {"cause": "threads"},
        )
    text = "A neighbour had its core: other processes ran on "
    text += f"the {count(cores, 'core')} that it may use." if cores else "its cores."
    others = {other: percent for other, percent in use.items() if other not in team}
    if others and others[busiest := max(others, key=others.__getitem__)] >= _MIN_NEIGHBOUR:
        text += (
            f" The busiest one recorded is {job.who(busiest)}, at {others[busiest]:.0f}% of a core."
        )
    return Cause(
        text,
        where,
        "See what else runs on the host, as with `top`. Stop it, or give this job cores of its "
        "own.",
        "cpu_starved",
        facts | {"cause": "neighbour"},
    )
