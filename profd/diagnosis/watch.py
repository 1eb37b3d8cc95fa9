"""The daemon's child process that runs the diagnosis for its watcher.

    python -m profd.diagnosis.watch REPLY

It reads a JSON list of paths from stdin, and writes their `findings` and its `cpu_s` to REPLY.
"""

import contextlib
import json
import logging
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from profd.diagnosis.advice import advise
from profd.diagnosis.job import Finding
from profd.summaries.catalog import SummaryCatalog
from profd.summaries.engine import open_engine
from profd.trace.catalog import Input, Selection

_NICENESS = 10  # at 19 it would get too little time, beside jobs that use every core


def _of_this_host(finding: Finding) -> Finding:
    if finding.evidence["rank"] is None:
        return finding
    return replace(finding, message=f"{finding.message} Only this host's ranks were judged.")


def main() -> None:
    os.nice(_NICENESS)
    with contextlib.suppress(OSError):  # outside a cgroup, Linux may share the CPU by session
        Path("/proc/self/autogroup").write_text(str(_NICENESS))
    logging.disable()
    inputs = [Input.of_path(Path(each), required=False) for each in json.load(sys.stdin)]
    findings = []
    if (catalog := SummaryCatalog(inputs, Selection())).files:
        with open_engine(catalog) as engine:
            findings = [_of_this_host(each).as_row() for each in advise(engine, with_kernels=False)]
    reply = {"findings": findings, "cpu_s": time.process_time()}
    Path(sys.argv[1]).write_bytes(json.dumps(reply, default=float).encode())


if __name__ == "__main__":
    main()
