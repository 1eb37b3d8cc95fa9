"""The watcher, which looks for findings while the daemon records. docs/watcher.md is its manual.

A diagnosis takes a second or more of CPU, so it runs only when there is a reason. silences.py and
trends.py find such reasons cheaply. watcher.py then asks for a look, looks.py has a child process
make it, and reporter.py tells everyone what is new, hook.py's `on_finding` command among them.
"""
