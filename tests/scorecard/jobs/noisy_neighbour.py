"""From step 1,500 the job is ready to run, but three other processes share its core."""

import os
import subprocess

from tiny import train_step

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
hogs = []
try:
    for step in range(1900):
        if step == 1500:
            hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
        train_step()
finally:
    for hog in hogs:
        hog.kill()
        hog.wait()
