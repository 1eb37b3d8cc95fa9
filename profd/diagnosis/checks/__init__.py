"""The checks. Each is a function that takes a Job and yields Findings; advice.py lists them."""
