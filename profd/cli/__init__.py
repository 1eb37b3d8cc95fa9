"""profctl: one module for each command, with `configure(parser)` and `run(arguments)`.

A command's docstring is its --help. main.py lists the commands, and imports only the one that is
run, so that each starts quickly. output.py, terminal.py and traces.py hold what they share.
during_run.py, after_run.py and run_summary.py are parts of `run`, and are not commands.
"""

# Without this variable, importing NumPy starts a thread for each core, and each spins for a while.
ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
