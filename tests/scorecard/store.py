"""`python -m tests.scorecard.store` keeps the summaries of some jobs' last runs in tests/data.

`make test` judges those, with no traces, so that it has real recordings and runs no job.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from profd.summaries import writer
from profd.summaries.jobs import Summarize
from tests.scorecard.table import JOBS
from tests.support.neutral import without_this_machine
from tests.support.paths import CHECKOUT

STORED = CHECKOUT / "tests/data/scorecard"
NAMES = (
    *("jax_metrics_server_down", "recompile_limit", "jax_recompiles", "half_a_core"),
    *("lightning_slow_setup", "skipped_updates", "slow_tokenizer", "stuck_loader"),
    *("keeps_predictions", "stale_lock", "pool_worker_killed", "mismatched_collectives"),
    *("one_rank_raises", "healthy_trainer", "healthy_lightning", "healthy_fsdp"),
)
STORED_JOBS = [job for job in JOBS if job.label in NAMES]


def summary_of(job):
    return STORED / f"{job.label}.summary.parquet"


def _store(job, scratch):
    trace = scratch / f"{job.label}.json"
    profctl = Path(sys.executable).with_name("profctl")
    subprocess.run([profctl, "export", job.folder / "traces", "--source", "-o", trace], check=True)
    trace.write_text(without_this_machine(trace.read_text(), job.folder))
    summary_of(job).write_bytes(writer.do(Summarize(trace), None, scratch).written.read_bytes())


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for each in STORED_JOBS:
            _store(each, Path(folder))
