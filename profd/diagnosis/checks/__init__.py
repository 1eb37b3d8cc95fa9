"""The checks. Each is a function that takes a Job and yields Findings; advice.py lists them.

collectives.py and standstill.py are parts of the check in hangs.py.
"""
