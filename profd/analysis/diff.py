"""`profctl diff`: how the steps changed and why, and which ranges changed beyond their noise."""

import math
import statistics
from typing import NamedTuple

from profd.analysis.kernel_tables import gpu_rows
from profd.analysis.stats import Row, name_pattern
from profd.diagnosis.job import QUERY
from profd.diagnosis.runs import Run, changed_versions, reasons
from profd.diagnosis.wording import took
from profd.events import STEP
from profd.gpu_names import GPU_RECORDS
from profd.kernels.loading import has_kernels
from profd.summaries.engine import QueryEngine
from profd.summaries.names import OTHER_NAMES, Name, unnumbered
from profd.summaries.reading.query import Query
from profd.summaries.reading.sampled_layers import Sampling, without_layers
from profd.summaries.reading.scopes import by_name, regroup
from profd.summaries.timing import Timing

MIN_CALLS = 5  # on each side, for a verdict
_MIN_CHANGE = 0.03  # a percentile may be 1% off on each side
_MIN_SHARE = 0.01  # of the largest total, for a name to matter
# Calls in one run share its noise, so thousands of them count as no more than this many.
_INDEPENDENT_CALLS = 50
_SIGMAS = 3  # the width of a median's confidence interval, in standard errors on each side
_MIN_LAYERS = 3  # that are needed to detect a change that all layers share
# A layer has changed by itself if its change is this many times the general one, plus the margin.
_STANDS_OUT = 1.5
_MARGIN = 0.1
_OF_A_MODEL = ("operator", "backward", "optimizer")  # categories
_SAMPLED_LAYER_MARGIN = 20_000  # ns; recording is slower when it is seldom done, in cold caches
_STALL_FACTOR = 2  # a call is a stall if it takes this many times as long as is usual


def _median_bounds(timing: Timing) -> tuple[float, float]:
    """A confidence interval for the median."""
    spread = _SIGMAS / 2 / math.sqrt(min(timing.recorded, _INDEPENDENT_CALLS))
    return timing.quantile(0.5 - spread), timing.quantile(0.5 + spread)


def _median_change(a: Timing, b: Timing) -> float:
    """The median's relative change, or 0 if the two confidence intervals overlap."""
    (low_a, high_a), (low_b, high_b) = _median_bounds(a), _median_bounds(b)
    is_clear = low_b > high_a or high_b < low_a
    return b.quantile(0.5) / max(a.quantile(0.5), 1) - 1 if is_clear else 0


def _has_more_stalls(timing: Timing, other: Timing) -> bool:
    """Compares counts of long calls. A test of means fails here, as they inflate the variance."""
    limit = _STALL_FACTOR * max(timing.quantile(0.5), other.quantile(0.99))
    stalls, others = timing.count_above(limit), other.count_above(limit)
    expected = others * timing.recorded / other.recorded
    return stalls - expected > 2 * math.sqrt(stalls + expected)


def _mean_change(a: Timing, b: Timing) -> float:
    """The mean's relative change, if stalls explain it. This finds a slow tail."""
    if a.estimated or b.estimated:  # too few of their calls were recorded to show one
        return 0
    faster, slower = sorted((a, b), key=lambda each: each.mean)
    return b.mean / max(a.mean, 1) - 1 if _has_more_stalls(slower, faster) else 0


def _verdict(
    a: Timing | None, b: Timing | None, margin: float
) -> tuple[str, float | None, str | None]:
    """The verdict, the change in percent, and whether that is of the median or the mean.

    A change of up to `margin` ns may come from the recording of layers, and counts as none.
    """
    if not a or not b:
        return "new" if b else "gone", None, None
    if min(a.recorded, b.recorded) < MIN_CALLS:
        return "too few", None, None
    changes = (
        ("median", _median_change(a, b), a.quantile(0.5)),
        ("mean", _mean_change(a, b), a.mean),
    )
    for basis, change, before in changes:
        if abs(change) >= max(_MIN_CHANGE, margin / max(before, 1)):
            return "slower" if change > 0 else "faster", round(100 * change, 1), basis
    return "same", None, None


def _row(name: Name, a: Timing | None, b: Timing | None, margin: float) -> Row:
    if any(each and each.estimated for each in (a, b)):
        margin = max(margin, _SAMPLED_LAYER_MARGIN)
    verdict, change, basis = _verdict(a, b, margin)
    row: Row = {"name": name.name, "category": name.category, "domain": name.domain or None}
    row |= {"verdict": verdict, "change_percent": change, "basis": basis}
    for side, timing in (("a", a), ("b", b)):
        times = (timing.quantile(0.5), timing.mean, timing.total) if timing else (None,) * 3
        row[f"{side}_count"] = timing.count if timing else 0
        for key, ns in zip(("p50", "mean", "total"), times, strict=True):
            row[f"{side}_{key}_ms"] = ns if ns is None else round(ns / 1e6, 6)
    return row


def _weight(row: Row) -> float:
    """The time that its change adds or saves."""
    totals = row["a_total_ms"] or 0, row["b_total_ms"] or 0
    if (change := row["change_percent"]) is not None:
        return float(totals[1] * abs(change) / max(100 + change, 0.1))
    return float(max(totals))


def _mark_general(rows: list[Row], a: dict[Name, Timing], b: dict[Name, Timing]) -> None:
    """Gives the verdict `general` to the layers that only changed as most of them did."""
    layers = [name for name in a.keys() & b.keys() if name.category == "operator"]
    ratios = [b[name].quantile(0.5) / max(a[name].quantile(0.5), 1) for name in layers]
    if len(ratios) < _MIN_LAYERS or abs((general := statistics.median(ratios)) - 1) < _MIN_CHANGE:
        return
    for row in rows:
        if row["category"] in _OF_A_MODEL and row["basis"]:
            change = math.copysign(1, general - 1) * row["change_percent"] / 100
            if 0 < change < _STANDS_OUT * abs(general - 1) + _MARGIN:
                row["verdict"] = "general"


def _layers_margin(a: Sampling, b: Sampling) -> float:
    """Returns the ns by which steps may differ only because more of one run's had layers."""
    # Once over half of the steps have layers, the median step has their whole cost.
    medians_differ = (a.share > 0.5) != (b.share > 0.5)
    return max(a.step_cost, b.step_cost) * (1 if medians_differ else abs(a.share - b.share))


def _describe_steps(a: Run, b: Run, margin: float) -> list[str]:
    verdict, change, basis = _verdict(a.timing, b.timing, margin)
    before, after = (
        each.mean if basis == "mean" else each.quantile(0.5) for each in (a.timing, b.timing)
    )
    times = f"{took(before)} in A and {took(after)} in B"
    versions = [f"  {text}." for text in changed_versions(a, b)]
    if change is None:
        why = "which is within the noise" if verdict == "same" else "but there are too few to judge"
        return [f"A step takes {times}, {why}.", *versions]
    slower, faster, side = (b, a, "B") if change > 0 else (a, b, "A")
    lines = [f"A step takes {times}, by the {basis}: {abs(change):.0f}% {verdict}."]
    if slower.timing.mean < faster.timing.mean:
        lines.append(
            f"But the means are {took(a.timing.mean)} and {took(b.timing.mean)}: see `profctl "
            "advise`."
        )
    if found := reasons(slower, faster):
        lines += f"For each step of {side}, beside the other run:", *(f"  {text}" for text in found)
    return lines + versions


def _describe_sampling(a: Sampling, b: Sampling, margin: float) -> str:
    text = f"Layers were recorded in {a.percent} of A's calls of a model, and {b.percent} of B's."
    allowance = f" That may explain up to {took(margin)} of a step, so no smaller change counts."
    return text + allowance * (margin >= 1000)


def _is_kernel(name: Name) -> bool:
    return name.category in GPU_RECORDS


def _describe_gpus(before: QueryEngine, after: QueryEngine) -> list[str]:
    """Where both sides have kernels, says how a GPU spends a step, by the mean of all of them."""
    a, b = ([row for row in gpu_rows(each) if row["steps"]] for each in (before, after))

    def mean(rows: list[Row], key: str) -> str:
        return took(1e6 * statistics.fmean(row[key] / row["steps"] for row in rows))

    parts = {"compute_ms": "compute", "exposed_ms": "exposed communication", "idle_ms": "idle"}
    lines = (
        f"  {text}: {mean(a, key)} in A and {mean(b, key)} in B" for key, text in parts.items()
    )
    return ["In a step with kernels, a GPU's time is:", *lines] if a and b else []


class Diff(NamedTuple):
    opening: list[str]  # lines about the steps, if both sides have some
    rows: list[Row]


def diff(before: QueryEngine, after: QueryEngine, name: str | None = None) -> Diff:
    """Returns a row for each name. Without `name`, those too small to matter are left out."""
    pattern = name_pattern(name)
    query = Query(wanted=pattern) if pattern else QUERY
    summaries = [each.summarize(query) for each in (before, after)]
    sampling_a, sampling_b = (each.all_sampling for each in summaries)
    incomparable = sampling_a.never_recorded | sampling_b.never_recorded
    scopes = [without_layers(each.all_scopes, incomparable) for each in summaries]
    a, b = (by_name(regroup(each.items(), unnumbered)) for each in scopes)
    totals = {n: max(side[n].total for side in (a, b) if n in side) for n in [*a, *b]}
    # One range around the whole program would make all the others look small.
    repeated = [(n, t) for side in (a, b) for n, t in side.items() if t.count >= MIN_CALLS]
    # Kernels are measured against each other, since only a few steps have them.
    largest = {
        is_kernel: max((t.total for n, t in repeated if _is_kernel(n) == is_kernel), default=0)
        for is_kernel in (False, True)
    }
    matters = {
        name for name, time in totals.items() if time >= _MIN_SHARE * largest[_is_kernel(name)]
    }
    margin = _layers_margin(sampling_a, sampling_b)
    # The margin is for the ranges around a model's calls, which hold all its layers.
    holders = {
        outer._replace(op="")
        for side in scopes
        for scope in side
        if scope[-1]._replace(op="") in sampling_a.names | sampling_b.names
        for outer in (Name(*STEP), *scope)
    }
    rows = [
        _row(each, a.get(each), b.get(each), margin * (each in holders))
        for each in totals
        if each != OTHER_NAMES and (pattern.search(each.name) if pattern else each in matters)
    ]
    opening = []
    if not pattern:
        _mark_general(rows, a, b)
        run_a, run_b = map(Run.of, (before, after), summaries)
        opening = _describe_steps(run_a, run_b, margin) if run_a and run_b else []
        if sampling_a or sampling_b:
            opening.append(_describe_sampling(sampling_a, sampling_b, margin))
        if has_kernels(before.catalog) and has_kernels(after.catalog):
            opening += _describe_gpus(before, after)
    order = ["slower", "faster", "new", "gone", "general", "too few", "same"]
    rows.sort(
        key=lambda row: (row["category"] != "step", order.index(row["verdict"]), -_weight(row))
    )
    return Diff(opening, rows)
