"""Answers from trace files, for `profctl` and `profd.load`. Nothing here needs a daemon.

`inputs` turns names and filters into a catalog. `stats`, `diff` and `report` ask profd.summaries'
query engine, and profd.diagnosis. `export`, `tables` and `flame_graph` need every event, so they
use profd.trace.reader.
"""
