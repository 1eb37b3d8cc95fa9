"""Estimates the layers of all steps, where `layer_period` recorded them in only some.

A model's call and a backward pass are recorded in every step, but in the domain WITHOUT_LAYERS if
their layers were not. Here those calls join the others of their name, and their time is shared
among the layers as it was in the recorded calls.
"""

from dataclasses import dataclass, field, replace

from profd.evidence import WITHOUT_LAYERS
from profd.summaries.names import Name, Scope
from profd.summaries.reading.scopes import Scopes
from profd.summaries.timing import Timing

# A step's whole cost of layers, over what its forward and backward ranges show of it. The search of
# autograd's graph comes before backward begins.
_COST_FACTOR = 2


@dataclass
class Sampling:
    """How the layers of some processes were sampled. It is false if none were left out."""

    recorded: int = 0  # calls of models, and backward passes, with their layers
    left_out: int = 0  # and without
    step_cost: float = 0  # ns by which its layers may lengthen a step
    names: set[Name] = field(default_factory=set)  # of those calls
    lacks_layers: bool = False  # one of those names has them in none of its calls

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
        self.lacks_layers |= other.lacks_layers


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


def _usual_total(timing: Timing, limit: float) -> float:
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


def _estimate_within(scopes: Scopes, whole_scope: Scope, left_out_scope: Scope) -> None:
    """Adds to the layers in the first scope their part of the second's calls and time."""
    whole, left_out, depth = scopes[whole_scope], scopes[left_out_scope], len(whole_scope)
    always_recorded = {scope[-1] for scope in scopes if scope[:depth] == left_out_scope}
    # The first steps always have layers, and are far slower than those that they would stand for.
    limit = max(left_out.quantile(0.99), whole.quantile(0.5))
    call_ratio = left_out.count / whole.count
    time_ratio = left_out.total / max(_usual_total(whole, limit), 1)
    for scope, timing in scopes.items():
        is_within = len(scope) > depth and scope[:depth] == whole_scope
        if is_within and _is_layer(scope[-1], timing) and scope[-1] not in always_recorded:
            more_time = time_ratio * _usual_total(timing, limit)
            scopes[scope] = _with_estimate(timing, call_ratio * timing.count, more_time)
    in_children = left_out.total * whole.in_children / max(whole.total, 1)
    left_out.in_children = max(left_out.in_children, in_children)


def estimate_layers(scopes: Scopes) -> tuple[Scopes, Sampling]:
    """Returns the scopes as they would be with layers in every step. It changes those given."""
    sampling, steps = Sampling(), step_count(scopes)
    for scope in [each for each in scopes if each[-1].domain == WITHOUT_LAYERS]:
        left_out, whole = scopes[scope], scopes.get(plain := plain_scope(scope), Timing())
        sampling.names.add(plain[-1]._replace(op=""))
        sampling.left_out += left_out.count
        sampling.recorded += whole.count
        if not whole.count:
            sampling.lacks_layers = True
        elif left_out.count:
            added = max(whole.quantile(0.5) - left_out.quantile(0.5), 0)
            calls_per_step = (whole.count + left_out.count) / steps if steps else 1
            sampling.step_cost += _COST_FACTOR * added * calls_per_step
            _estimate_within(scopes, plain, scope)
    if not sampling.names:
        return scopes, sampling
    merged: Scopes = {}
    for scope, timing in scopes.items():
        merged.setdefault(plain_scope(scope), Timing()).add(timing)
    return merged, sampling


def without_layers(scopes: Scopes) -> Scopes:
    """Returns the scopes as they would be with layers in no step."""
    kept: Scopes = {}
    for scope, timing in scopes.items():
        outer, is_in_model = [], False
        for depth, name in enumerate(scope, 1):
            is_layer = _is_layer(name, scopes.get(scope[:depth], Timing()))
            if is_kept := not (is_layer and is_in_model):
                outer.append(name)
            is_in_model |= is_layer or name.category == "backward"
        if is_kept:
            kept.setdefault(tuple(outer), Timing()).add(replace(timing, in_children=0))
    for scope, timing in kept.items():
        if scope[:-1] in kept:
            kept[scope[:-1]].in_children += timing.total
    return kept
