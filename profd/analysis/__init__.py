"""Analyses of trace files, for `profctl` and `profd.load`. Nothing here needs a daemon.

    inputs, cluster     turn TRACE arguments and filters into a catalog; connect to Dask
    jobs, outcomes      the jobs in a catalog and how each ended, for `list`
    stats               the rows of `stats`, with by_arg, code_tree and kernel_tables
    diff                the comparison of two runs
    report/             the HTML report
    tables              the SQL tables, with step_table, kernel_tables and needed_columns
    export              one joined Chrome trace, with clocks and spilled_flows
    flame_graph         samples in the folded and speedscope formats
    viewer, saving      serve a trace to Perfetto's UI; write an output file atomically
    notebook            `profd.load`

`stats`, `diff` and the report mostly use the query engine of profd.summaries, and profd.diagnosis.
The modules that need every event read the traces through profd.trace.reader.
"""
