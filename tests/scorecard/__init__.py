"""Scores `profctl advise` on jobs with planted faults, and on healthy ones: `make scorecard`.

`table.py` lists the jobs with their right answers, which are model-labelled, and `jobs/` has their
programs. `job.py` and `answer.py` define the table's entries. `schedule.py` decides when each job
runs, `running.py` records it, and `cgroups.py` limits it. `__main__.py` prints the score.

To add a job, put its program in `jobs/NAME.py`, with a docstring that says what is planted, and add
`Job("NAME", Answer(...))` to the table. Write the answer down before you see what `advise` says.
"""
