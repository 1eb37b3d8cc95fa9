"""What a command needs of the summaries. Only the tables for that are read."""

import re
from dataclasses import dataclass
from typing import Literal

from profd.events import Process

Group = str | int | None


@dataclass(frozen=True)
class Query:
    group_by: Literal["nothing", "job", "rank"] = "nothing"
    wanted: re.Pattern[str] | None = None  # these names are kept when there are too many
    scopes: bool = True
    counters: bool = False
    code: bool = False  # samples and call sites
    processes: bool = False  # each one's steps, waits, marks and end, and its counters' trends
    by_thread: bool = False  # samples are kept apart by thread, which suits only a few processes
    every_step: bool = False  # steps that a summary has grouped are read from their traces
    exact_counters: bool = False  # so are the hosts' counters, where the window cuts a summary

    def group_of(self, process: Process) -> Group:
        if self.group_by == "job":
            return process.job or process.pid
        return process.rank if self.group_by == "rank" else None
