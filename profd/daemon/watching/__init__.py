"""The watcher, which looks for findings while the daemon records. docs/watcher.md is its manual.

A diagnosis takes a second or more of CPU, so it runs only when there is a reason. silences.py and
trends.py find such reasons cheaply, and watcher.py schedules a diagnosis. diagnoser.py has a child
process run it. reporter.py writes the new findings to the log and the trace, and passes them to
hook.py, which runs the `on_finding` command. children.py starts both kinds of child process.
"""
