"""Says why a job was slow, hung or died. docs/advice.md is the manual, and advice.py the way in.

The work has four stages, which the checks in checks/ and `profctl diff` share:

1. account.py splits a job's wall time into phases.
2. detect.py finds spikes and lasting changes in a series of steps.
3. compare.py ranks the differences between bad steps and good ones; lines.py finds their line.
4. follow.py turns the largest difference into a cause. Waiting is never one, so it goes on to
   whatever was waited for, with contention.py and waits.py.

An asyncio server's requests overlap on one thread, so for them traffic.py takes the place of the
third stage, and awaits.py of the fourth.

job.py is one job as they all see it, and deaths.py says how each of its processes ended.
"""
