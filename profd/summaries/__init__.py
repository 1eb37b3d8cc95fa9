"""Summaries: small tables that answer most questions without the traces, and outlive them.

A summary depends on no query. docs/summaries.md describes the stored tables for users.

    tables, names, timing   the tables' columns; what a range's name means; durations that add up
    servers                 how to recognize a server's requests and its event loop's callbacks
    building/               from one trace's batches to its tables. The daemon imports this
    file, parquet           a summary as a file: its index and checksum; writing it with DuckDB
    of_trace                summarizes a trace from its file, if the daemon's summary is missing
    catalog, cache          which summaries there are for which traces
    engine                  the query engine, which is the entry point for analysis
    plan, parts, coverage   which summaries a query uses; getting those; what time they cover
    merge, scope_limit      many summaries as one set of tables, in SQL
    upgrade                 reads the tables of earlier formats as the current ones
    compaction              writes merged tables as one summary
    schedule, jobs, writer  what a daemon's folder still needs; the child process that does it
    reading/                from merged tables to the objects that analysis uses
"""
