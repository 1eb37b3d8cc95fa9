"""The job could use a whole core, but its cgroup has a quota of half of one from the start."""

from tiny import train_step

for _ in range(900):
    train_step()
