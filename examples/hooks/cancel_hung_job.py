#!/usr/bin/env python3
"""Cancels a Slurm job that hangs, so that it burns no more GPU hours.

    profctl run --torch --set on_finding=./cancel_hung_job.py -- python train.py

The daemon's user must be the job's, as it is here, or else an operator in Slurm.
"""

import json
import pwd
import re
import subprocess
import sys

finding = json.load(sys.stdin)
job = finding["evidence"]["job"] or ""
if finding["check"] == "hang" and re.fullmatch(r"[0-9]+", job):
    # A program names its own job, so the cancelling is limited to the jobs of its user.
    user = pwd.getpwuid(finding["uid"]).pw_name
    subprocess.run(["scancel", f"--user={user}", job], check=True)
