"""Turns merged summaries into the objects that analysis uses.

`summary.read` is the entry point, and the Query in `query` says what it is to read. Each other
module reads one part of the result.
"""
