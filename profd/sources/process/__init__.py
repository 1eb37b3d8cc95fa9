"""The counters of a client's process, for the source in host.py.

meter.py            reads and sets them, and skips most of that for an idle process
run_queue.py        the time for which its threads lacked a core
limits.py           its cgroups' limits and throttling, which many processes share
private_memory.py   the one reading that can block, on a thread of its own
"""
