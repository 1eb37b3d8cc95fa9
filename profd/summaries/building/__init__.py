"""Builds one trace's summary from its batches, with NumPy and a little C, but without DuckDB.

`builder` takes the batches as they are written, and `collected` keeps their ranges as columns. When
the trace is finished, `ranges` nests each process's ranges, using `nesting`. `args`, `intervals`
and `options` are helpers, and the other modules fill the tables that their docstrings name.
"""

from profd import client

__path__ += client.built_folders(__name__)
