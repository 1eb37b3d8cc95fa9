"""Answers from trace files, for `profctl` and `profd.load`. Nothing here needs a daemon.

`inputs` turns names and filters into a catalog. `stats`, `diff` and `report` ask the query engine of
profd.summaries, and profd.diagnosis. `export`, `tables` and `flame_graph` need every event, so they
use profd.trace.reader.
"""
