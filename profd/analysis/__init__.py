"""Answers from trace files. Nothing here needs a daemon."""
