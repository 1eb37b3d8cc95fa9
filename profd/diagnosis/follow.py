"""The last stage: turns a comparison into a cause. Where the time was a wait, it follows that."""

from dataclasses import replace

from profd import evidence
from profd.diagnosis.cause import Cause
from profd.diagnosis.compare import MAJOR_SHARE, Comparison, Difference, Kind
from profd.diagnosis.contention import what_had_the_core
from profd.diagnosis.lines import evidence_of
from profd.diagnosis.period import Period
from profd.diagnosis.throttling import FOR_THROTTLING, throttled
from profd.diagnosis.waits import follow_data, is_at_a_queue, waits_for_another
from profd.diagnosis.wording import NO_LINE, NO_TRACE, seconds, took
from profd.summaries.names import is_data

_MIN_UNEXPLAINED = 0.3  # of the excess, to be mentioned
_MIN_FAULTS = 100  # major page faults a second, to be mentioned

FOR_MANY_OBJECTS = (
    "Call gc.freeze() once the model and the data are loaded, and keep fewer small Python objects "
    "(use arrays)."
)
FOR_GC = (
    f"{FOR_MANY_OBJECTS} With many ranks, gc.disable() and collect at the same step on all of them."
)
FOR_COMMUNICATION = (
    "If one rank is late, fix that first. Else send less or less often (gradient accumulation, "
    "lower precision), overlap it with work, or check the interconnect."
)
_FOR_INPUTS = "If that is not meant to be, cap their length or size. If it is, this is no fault."
_FOR_A_GPU = (
    "If its work is the same, this GPU is slow: check its clocks, its temperature and what else "
    "runs on it. If not, look for what gives it more work."
)
FOR_THE_GIL = "Move that thread's work to another process, or have it do less."
_FOR_EVERYTHING = (
    "Look for what slows all its work: the CPU's clock, other machines on the same hardware, or "
    "denormal numbers (torch.set_flush_denormal)."
)


def cause_of(comparison: Comparison) -> Cause:
    """Returns the cause of a comparison's extra time.

    The evidence has the ranked `differences`, and the time that the cause leaves unexplained.
    """
    cause, explains = _follow(comparison)
    unexplained = max(comparison.excess - explains, 0)
    text = cause.text + _of_paging(comparison)
    if explains and unexplained >= _MIN_UNEXPLAINED * comparison.excess:
        text += f" That leaves {took(unexplained)} unexplained."
    in_range = comparison.find(Kind.RANGE)
    facts = {
        "range": in_range.name if in_range else None,
        "stack": None,
        "differences": [
            {"kind": each.kind.value, "name": each.name, "step_s": seconds(each.explains)}
            for each in comparison.differences
        ],
        "unexplained_s": seconds(unexplained),
    }
    return replace(cause, text=text, evidence=facts | cause.evidence)


def _follow(comparison: Comparison) -> tuple[Cause, float]:
    """Picks the cause, and returns it with the time that it explains."""
    bad, job, find = comparison.bad, comparison.bad.job, comparison.find
    if found := find(Kind.CONTENTION, share=MAJOR_SHARE):
        cause = what_had_the_core(job, bad.pid, bad.window)
        return replace(cause, text=f"{found.text}. {cause.text}"), found.explains
    if found := find(Kind.PHASE, "gc", MAJOR_SHARE):
        text = found.text.replace("Its phase `gc`", "Garbage collection")
        return Cause(f"{text}.", "Python's garbage collector", FOR_GC), found.explains
    if (found := find(Kind.PHASE, "data", MAJOR_SHARE)) and (bad.has_trace or not bad.is_one_step):
        waits = [name for name in bad.ranges if is_data(name)]
        name = max(waits, key=lambda each: bad.ranges[each].total).name if waits else None
        cause = follow_data(job, bad.pid, bad.window, name)
        text = f"{(find(Kind.RANGE, name) or found).text}. {cause.text}".strip()
        return replace(cause, text=text), found.explains
    if found := find(Kind.PHASE, "communication", MAJOR_SHARE):
        where = "`profctl stats --by rank` compares the ranks"
        return Cause(f"{found.text}.", where, FOR_COMMUNICATION, "communication"), found.explains
    if found := find(Kind.CLOCK, share=MAJOR_SHARE):
        return _slow_clock(bad, found), found.explains
    if found := find(Kind.INPUTS, share=MAJOR_SHARE):
        shapes = job.summary.processes[bad.pid].marks.get(evidence.INPUT_SHAPES[0])
        where = f"the model's inputs, last {shapes.args.get('shapes')}" if shapes else "its inputs"
        return Cause(f"{found.text}.", where, _FOR_INPUTS), found.explains
    if found := find(Kind.GPU):
        uuids = job.catalog.processes[bad.pid].gpus
        return Cause(f"{found.text}.", ", ".join(["its GPU", *uuids]), _FOR_A_GPU), found.explains
    if (found := find(Kind.THREAD, share=MAJOR_SHARE)) and found.place:
        facts = {"stack": evidence_of(found.place.stack)}
        return Cause(f"{found.text}.", str(found.place), FOR_THE_GIL, None, facts), found.explains
    return _own_work(comparison)


def _own_work(comparison: Comparison) -> tuple[Cause, float]:
    bad, find = comparison.bad, comparison.find
    in_range, line, phase = find(Kind.RANGE), find(Kind.LINE), find(Kind.PHASE)
    if line and line.place and waits_for_another(line.place.stack) and bad.has_trace:
        cause = follow_data(bad.job, bad.pid, bad.window, None)
        if cause.evidence["stack"]:
            text = f"It waited about {took(line.explains)} more, in {line.place}. {cause.text}"
            return replace(
                cause, text=text, check=cause.check if is_at_a_queue(line.place.stack) else None
            ), line.explains
    if found := in_range or line:
        place = line and line.place
        where = str(place) if place else bad.job.site_of(found.name)
        facts = {"stack": evidence_of(place.stack if place else None)}
        return Cause(f"{found.text}.", where, None, None, facts), found.explains
    if not bad.has_trace or not comparison.good.has_trace:
        where = NO_TRACE
        if not phase:
            return Cause("Its trace has been deleted, and no phase explains the time.", where), 0
        text = f"Its trace has been deleted, but i{phase.text[1:]}."
        return Cause(text, where), phase.explains
    general_change = (comparison.machine_change or 1) - 1
    if general_change >= MAJOR_SHARE * comparison.excess / max(comparison.good.time, 1):
        text = "No one range or line explains it: its work was slower throughout."
        return Cause(text, "no one line", _FOR_EVERYTHING), 0
    text = f"{phase.text}. " if phase else ""
    return Cause(f"{text}No range or line explains it.", NO_LINE), 0


def _slow_clock(bad: Period, found: Difference) -> Cause:
    job = bad.job
    for gpu in sorted(job.summary.processes[bad.pid].gpus):
        if throttling := throttled(job, gpu):
            return Cause(
                f"{found.text}: it was throttled by {' and '.join(throttling.reasons)}.",
                f"{job.who(gpu)}: its counters `throttle_reasons`, `sm_clock` and `temperature`",
                FOR_THROTTLING,
                "throttling",
                throttling.evidence(job, gpu),
            )
    remedy = "See why with `nvidia-smi -q -d CLOCK,PERFORMANCE`: someone may have set its clocks."
    return Cause(f"{found.text}.", "its GPU's counter `sm_clock`", remedy)


def _of_paging(comparison: Comparison) -> str:
    bad, good = (
        each.mean_of(evidence.MAJOR_FAULTS) or 0 for each in (comparison.bad, comparison.good)
    )
    if bad < max(_MIN_FAULTS, 10 * good):
        return ""
    return f" It had {bad:,.0f} major page faults a second, so it may be short of memory."
