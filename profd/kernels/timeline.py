"""One GPU in a profile: when it was busy, and why it was idle. Times are ns."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np

from profd.kernels.profile import NONE, Profile
from profd.summaries.building.intervals import Intervals, intersection, overlap, union
from profd.summaries.names import Role, Scope
from profd.summaries.tables import Integers, Mask, Table, length, run_starts, take

_MAX_KERNEL_WAIT = 30_000  # a GPU may take this long to begin a kernel that is in its queue
_MAX_LAUNCH_GAP = 10**6  # a longer gap is some other work of the CPU's than launching


def total(times: Intervals) -> int:
    return int((times[1] - times[0]).sum())


class StreamGaps(NamedTuple):
    """The time between neighbours on one stream, by what the later one waited for."""

    stream: int
    host: int  # its launch
    kernel: int  # nothing; it is the GPU's own delay
    other: int  # such as another stream


class Gap(NamedTuple):
    """A time in which the whole GPU was idle."""

    start: int
    stop: int
    launched: int  # when the record that ended the gap was launched, or NONE
    doing: Scope  # where the launching thread was during the gap
    then: Scope  # where that thread was at the launch


class Waits(NamedTuple):
    """The calls at one place in which the CPU waited for the GPU."""

    scope: Scope
    call: str  # the name of the first
    calls: int
    cost: int  # the GPU's idle time after them, which running ahead would have saved
    times: Intervals


class Idle(NamedTuple):
    """The time for which a GPU waited for the CPU, by what kept the CPU."""

    for_data: int
    after_waits: int  # the CPU had waited for the GPU, and so had launched nothing ahead
    launching: int  # the rest, but for evaluation and the like
    in_short_gaps: int  # of that


class Timeline:
    def __init__(self, profile: Profile, device: int) -> None:
        self.profile = profile
        self.device = device
        self.records = records = take(profile.records, profile.records["device"] == device)
        self.start, self.stop = int(records["start"][0]), int(records["stop"].max())
        self.busy = union(records["start"], records["stop"])
        self.compute = self._time_of(records["is_kernel"] & ~records["is_communication"])
        self.communication = self._time_of(records["is_communication"])

    def _time_of(self, chosen: Mask) -> Intervals:
        return union(self.records["start"][chosen], self.records["stop"][chosen])

    @property
    def span(self) -> int:
        return self.stop - self.start

    @property
    def idle(self) -> int:
        return self.span - total(self.busy)

    @property
    def exposed(self) -> int:
        """The time of communication that no compute overlapped."""
        return total(self.communication) - int(overlap(*self.communication, self.compute).sum())

    def stream_gaps(self) -> StreamGaps:
        """Adds up the gaps on the stream with the most records."""
        stream = Counter(self.records["stream"].tolist()).most_common(1)[0][0]
        own = take(self.records, self.records["stream"] == stream)
        ends = np.maximum.accumulate(own["stop"])[:-1]
        gaps = (own["start"][1:] - ends).clip(0)
        is_hosts = own["launched"][1:] > ends
        is_kernels = ~is_hosts & (gaps < _MAX_KERNEL_WAIT)
        kinds = is_hosts, is_kernels, ~is_hosts & ~is_kernels
        return StreamGaps(stream, *(int(gaps[each].sum()) for each in kinds))

    @cached_property
    def _gaps(self) -> Table:
        """The gaps. Each has its own `start` and `stop`, and the next record's other columns."""
        ends = np.append(self.start, np.maximum.accumulate(self.records["stop"])[:-1])
        gaps = self.records | {"start": ends, "stop": self.records["start"]}
        return take(gaps, gaps["stop"] > gaps["start"])

    def longest_gaps(self, count: int, only_unexplained: bool = False) -> list[Gap]:
        """Returns the longest gaps, or with `only_unexplained`, those most in `Idle.launching`."""
        gaps, profile = self._gaps, self.profile
        times = gaps["stop"] - gaps["start"]
        if only_unexplained:
            times = self._unexplained(gaps["start"], gaps["stop"])
        chosen = take(gaps, np.argsort(-times, kind="stable")[:count])
        columns = (chosen[key].tolist() for key in ("start", "stop", "launched", "tid", "launcher"))
        return [
            Gap(start, stop, at, profile.doing(tid, start, stop), profile.scope_of(launcher))
            for start, stop, at, tid, launcher in zip(*columns, strict=True)
        ]

    @cached_property
    def host_gaps(self) -> Intervals:
        is_hosts = self._gaps["launched"] > self._gaps["start"]
        return self._gaps["start"][is_hosts], self._gaps["stop"][is_hosts]

    @cached_property
    def _explained(self) -> Intervals:
        """The host's gaps in which it waited for data, or did other work than training."""
        elsewhere = self.profile.time_in(Role.DATA | Role.NOT_TRAINING | Role.GC)
        return intersection(self.host_gaps, elsewhere)

    def _unexplained(self, starts: Integers, stops: Integers) -> Integers:
        return overlap(starts, stops, self.host_gaps) - overlap(starts, stops, self._explained)

    def _waiting_calls(self) -> Table:
        """Returns the calls that wait for the GPU, on the threads that launch kernels.

        They are synchronizations, and copies to pageable memory.
        """
        profile, records = self.profile, self.records
        is_wait = profile.named(profile.calls, lambda name: name.name.endswith("Synchronize"))
        copies = records["call"][profile.named(records, lambda name: "-> Pageable" in name.name)]
        is_wait[copies[copies != NONE]] = True
        launches = np.isin(profile.calls["tid"], np.unique(records["tid"][records["is_kernel"]]))
        return take(profile.calls, is_wait & launches)

    @cached_property
    def waits(self) -> list[Waits]:
        """The most costly come first.

        Without a wait, the CPU could have got ahead by as long as it waited. So a wait costs the
        idle time from then to the next wait, but no more than that.
        """
        calls = self._waiting_calls()
        if not length(calls):
            return []
        # `.item()` is a copy and then a synchronization, so calls with no launch between are one.
        launches = np.sort(self.records["launched"][self.records["is_kernel"]])
        firsts = run_starts(launches.searchsorted(calls["start"]))
        starts, stops = calls["start"][firsts], np.maximum.reduceat(calls["stop"], firsts)
        blocked = np.add.reduceat(overlap(calls["start"], calls["stop"], self.busy), firsts)
        costs = np.minimum(blocked, self._unexplained(starts, np.append(starts[1:], self.stop)))
        by_scope: dict[Scope, list[int]] = {}
        for number, launcher in enumerate(calls["launcher"][firsts].tolist()):
            by_scope.setdefault(without_steps(self.profile.scope_of(launcher)), []).append(number)
        found = [
            Waits(
                scope,
                self.profile.ranges.name_of(calls["name"][firsts[own[0]]]).name,
                len(own),
                int(costs[own].clip(0).sum()),
                union(starts[own], stops[own]),
            )
            for scope, own in by_scope.items()
        ]
        return sorted(found, key=lambda each: -each.cost)

    def split_idle(self) -> Idle:
        starts, stops = self.host_gaps
        for_data = overlap(starts, stops, self.profile.time_in(Role.DATA))
        rest, after_waits = self._unexplained(starts, stops), sum(w.cost for w in self.waits)
        launching = max(int(rest.sum()) - after_waits, 0)
        short = int(rest[stops - starts < _MAX_LAUNCH_GAP].sum())
        return Idle(int(for_data.sum()), after_waits, launching, min(short, launching))


def without_steps(scope: Scope) -> Scope:
    """Drops the steps from a scope, since they do not say where in the program it is."""
    return tuple(name for name in scope if name.category != "step")


def timelines_of(profile: Profile) -> list[Timeline]:
    return [Timeline(profile, device) for device in np.unique(profile.records["device"]).tolist()]
