"""Trace files in format 1, which is Chrome's JSON format with profd's conventions.

`format` defines a file's structure, `schema` its events, and `code_table` its table of stacks.

To write, `encoder` turns batches into lines, with `columns`, `flame_chart`, `flows` and
`tracebacks`. `writer` appends the lines, and `folder` names the files and chooses which to delete.

To read, `catalog` picks files and `loader` puts one in DuckDB, which `database` sets up. Then
`batches` turns it back into batches, or `reader` joins many into one timeline. `foreign/` converts
other tools' traces, and `abandoned` recognizes a partial file whose daemon was killed.
"""

from profd import client

__path__ += client.built_folders(__name__)
