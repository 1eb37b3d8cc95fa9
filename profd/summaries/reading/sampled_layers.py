"""Estimates the layers of all steps, where `layer_period` recorded them in only some.

A model's call and a backward pass are recorded in every step, but in the domain WITHOUT_LAYERS if
their layers were not. Here those calls join the others of their name, and their time is shared
among the layers as it was in the recorded calls. A name that has no such call keeps its domain.
"""

from dataclasses import dataclass, field, replace

from profd.evidence import WITHOUT_LAYERS
from profd.summaries.names import Name, Scope
from profd.summaries.reading.scopes import Scopes
from profd.summaries.timing import Timing

# A step's whole cost of layers, over what its forward and backward ranges show of it. The search of
# autograd's graph comes before backward begins.
_STEP_COST_RATIO = 2
_STALL_RATIO = 2  # to the longest usual call with layers, from which one without is a stall
_WARM_UP_CALLS = 2  # of a layer in each process, which may be far slower than any later one
_MAX_WARM_UP_SHARE = 0.2  # of a layer's recorded calls


@dataclass
class Sampling:
    """How the layers of some processes were sampled. It is false if none were left out."""

    recorded: int = 0  # calls of models, and backward passes, with their layers
    left_out: int = 0  # and without
    step_cost: float = 0  # ns by which its layers may lengthen a step
    names: set[Name] = field(default_factory=set)  # of those calls
    never_recorded: set[Name] = field(default_factory=set)  # those with layers in no call

    def __bool__(self) -> bool:
        return bool(self.left_out)

    @property
    def share(self) -> float:
        """Of the calls, that have their layers."""
        return self.recorded / (self.recorded + self.left_out) if self else 1

    @property
    def percent(self) -> str:
        return f"{self.share:.0%}" if self.share >= 0.1 else f"{self.share:.1%}"

    def add(self, other: "Sampling") -> None:
        self.recorded += other.recorded
        self.left_out += other.left_out
        self.step_cost = max(self.step_cost, other.step_cost)
        self.names |= other.names
        self.never_recorded |= other.never_recorded


def plain_scope(scope: Scope) -> Scope:
    """The same scope in a step that has its layers."""
    return tuple(
        each._replace(domain="") if each.domain == WITHOUT_LAYERS else each for each in scope
    )


def step_count(scopes: Scopes) -> int:
    return sum(timing.count for scope, timing in scopes.items() if scope[-1].category == "step")


def _is_layer(name: Name, timing: Timing) -> bool:
    is_module = timing.parameters is not None or name.op.endswith(".backward")
    return is_module or name.category == "compiled"


def _longest_usual(timing: Timing, processes: int) -> float:
    """Leaves out warm-ups. The first steps always have layers, but stand for no later ones."""
    warm_ups = min(_WARM_UP_CALLS * processes, int(_MAX_WARM_UP_SHARE * timing.count))
    return timing.nth(timing.count - warm_ups)


def _total_up_to(timing: Timing, limit: float) -> float:
    """Its total, with no call counted as longer than `limit`."""
    if timing.longest <= limit:
        return timing.total
    return sum(min(duration, limit) * calls for duration, calls in timing.durations())


def _with_estimate(layer: Timing, more_calls: float, more_time: float) -> Timing:
    factor = 1 + more_time / max(layer.total, 1)
    return replace(
        layer,
        count=layer.count + round(more_calls),
        estimated=round(more_calls),
        total=layer.total * factor,
        in_children=layer.in_children * factor,
        gpu=layer.gpu.times(factor),
    )


def _estimate_within(scopes: Scopes, left_out_scope: Scope, processes: int) -> None:
    """Shares a scope's calls and time among the layers that it has in other steps."""
    whole_scope, depth = plain_scope(left_out_scope), len(left_out_scope)
    whole, left_out = scopes[whole_scope], scopes[left_out_scope]
    always_recorded = {scope[-1] for scope in scopes if scope[:depth] == left_out_scope}
    limit = min(_longest_usual(whole, processes), max(left_out.longest, whole.quantile(0.5)))
    # What a stall or a hang adds stays the model's own time, since any layer may have had it.
    shared = _total_up_to(left_out, _STALL_RATIO * limit)
    call_ratio = left_out.count / whole.count
    time_ratio = shared / max(_total_up_to(whole, limit), 1)
    for scope, timing in scopes.items():
        is_within = len(scope) > depth and scope[:depth] == whole_scope
        if is_within and _is_layer(scope[-1], timing) and scope[-1] not in always_recorded:
            usual = _total_up_to(timing, min(limit, _longest_usual(timing, processes)))
            scopes[scope] = _with_estimate(timing, call_ratio * timing.count, time_ratio * usual)
    in_children = shared * whole.in_children / max(whole.total, 1)
    left_out.in_children = max(left_out.in_children, in_children)


def _outermost_left_out(scope: Scope) -> Scope:
    """The part of a scope down to its first call without layers, or nothing if it has none."""
    depths = (depth for depth, name in enumerate(scope, 1) if name.domain == WITHOUT_LAYERS)
    return scope[: next(depths, 0)]


def estimate_layers(scopes: Scopes, processes: int) -> tuple[Scopes, Sampling]:
    """Returns the scopes as they would be with layers in every step. It changes those given.

    They are the scopes of at most this many processes.
    """
    sampling, steps, estimated = Sampling(), step_count(scopes), set()
    # A backward pass within a model's call is estimated along with that call.
    for scope in [each for each in scopes if _outermost_left_out(each) == each]:
        left_out, whole = scopes[scope], scopes.get(plain_scope(scope), Timing())
        name = scope[-1]._replace(domain="", op="")
        sampling.names.add(name)
        sampling.left_out += left_out.count
        sampling.recorded += whole.count
        if not whole.count:
            sampling.never_recorded.add(name)
            continue
        estimated.add(scope)
        if left_out.count:
            added = max(whole.quantile(0.5) - left_out.quantile(0.5), 0)
            calls_per_step = (whole.count + left_out.count) / steps if steps else 1
            sampling.step_cost += _STEP_COST_RATIO * added * calls_per_step
            _estimate_within(scopes, scope, processes)
    if not estimated:
        return scopes, sampling
    merged: Scopes = {}
    for scope, timing in scopes.items():
        is_estimated = _outermost_left_out(scope) in estimated
        merged.setdefault(plain_scope(scope) if is_estimated else scope, Timing()).add(timing)
    return merged, sampling


def without_layers(scopes: Scopes, names: set[Name]) -> Scopes:
    """Returns the scopes as they would be if the calls with these names never had their layers."""
    if not names:
        return scopes
    kept: Scopes = {}
    for scope, timing in scopes.items():
        outer, is_within = [], False
        for depth, name in enumerate(plain_scope(scope), 1):
            is_kept = not (is_within and _is_layer(name, scopes.get(scope[:depth], Timing())))
            outer += [name] * is_kept
            is_within |= name._replace(op="") in names
        if is_kept:
            own = replace(timing, in_children=0) if is_within else timing
            kept.setdefault(tuple(outer), Timing()).add(own)
    for scope, timing in kept.items():
        if scope[:-1] in kept and any(name._replace(op="") in names for name in scope[:-1]):
            kept[scope[:-1]].in_children += timing.total
    return kept
