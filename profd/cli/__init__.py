"""profctl: one module for each command, with `configure(parser)` and `run(arguments)`."""
