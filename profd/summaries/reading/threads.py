"""Finds the threads that lead a job's work. When any other waits, that costs the job nothing.

They are the threads that take steps. In a job with no steps, they are those that ran the most.
"""

from collections import defaultdict

from profd.summaries.merge import Merge
from profd.summaries.tables import StepKind
from profd.trace.catalog import Catalog

_MIN_SHARE = 0.5  # of the running time of the job's busiest thread


def register_leading_threads(merge: Merge, catalog: Catalog) -> None:
    """Creates the table `leading_threads`. Call it after `merge.samples`."""
    kinds = f"'{StepKind.STEP.value}', '{StepKind.NAMED.value}'"
    stepping = set(
        merge.rows(
            f"SELECT DISTINCT process, tid FROM ({merge.stored('steps')}) WHERE kind IN ({kinds})"
        )
    )
    jobs: defaultdict[object, dict[tuple[int, int], int]] = defaultdict(dict)
    running = "SELECT process, tid, sum(if(is_running, weight, 0)) FROM samples GROUP BY ALL"
    for pid, tid, time in merge.rows(running):
        jobs[catalog.processes[pid].job or pid][pid, tid] = time
    leading: list[tuple[int, int]] = []
    for times in jobs.values():
        threshold = _MIN_SHARE * max(times.values())
        leading += times.keys() & stepping or [each for each in times if times[each] >= threshold]
    merge.register("leading_threads", "process tid leads", [(*each, 1) for each in leading])
