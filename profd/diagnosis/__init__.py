"""Says why a job was slow, hung or died. advice.py is the entry point; see docs/advice.md.

The work has four stages, which the checks in checks/ and `profctl diff` (through runs.py) share:

1. account.py splits a job's wall time into phases.
2. detect.py finds spikes and lasting changes in a series of steps.
3. compare.py ranks the differences between bad steps and good ones. period.py holds each side, and
   lines.py picks the line of code to name.
4. follow.py turns the largest difference into a Cause (cause.py). A wait is never a cause, so it is
   followed to what was waited for, with contention.py, throttling.py and waits.py.

An asyncio server's requests overlap on one thread, so for them traffic.py takes the place of the
third stage, and awaits.py of the fourth.

    job         one job as every stage sees it, and the type Finding
    deaths      how a process died
    stillness   since when a thread's stack has not changed
    gaps        what a program was doing while its GPU was idle
    wording     the phrases that findings share
    watch       the child process that runs the diagnosis for the daemon's watcher
"""
