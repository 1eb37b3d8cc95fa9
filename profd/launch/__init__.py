"""Starts things for profctl: a command to record, its private daemon, and the systemd service.

child             runs the command of `profctl run`
signals           relays signals to that command, with the help of signal_witness
environment       the variables that make the command record
startup/          the code that each Python process of the command runs first
private_daemon    a daemon for that command alone
service           installs the systemd units
hook              runs the `on_finding` command, for the daemon's watcher
"""
