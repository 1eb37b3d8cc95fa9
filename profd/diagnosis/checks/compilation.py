"""A function that is compiled again and again, by torch.compile or by JAX."""

from collections.abc import Iterator

from profd.diagnosis.job import Finding, Job
from profd.diagnosis.lines import at_line, is_own
from profd.diagnosis.wording import SECOND, and_others, quoted, seconds, took
from profd.evidence import COMPILE, RECOMPILE_LIMIT
from profd.stacks import Frame
from profd.summaries.names import Name
from profd.summaries.reading.processes import Mark, ProcessSummary

_MIN_COMPILATIONS = 8  # of one function; a healthy job needs a few, for evaluation and a last batch
_MIN_COST = SECOND // 2
_MIN_SHARE = 0.1  # of the steps after the warm-up, or of the whole process if it has no steps

_REMEDIES = {
    "torch": (
        "Keep what changes out of the compiled code. For shapes, pad to a few sizes, or compile "
        "with dynamic=True; pass a number that changes as a tensor. TORCH_LOGS=recompiles lists "
        "each reason."
    ),
    "jax": (
        "Pad the inputs to a few shapes, keep static arguments the same, and call jax.jit once, "
        "outside the loop. JAX_EXPLAIN_CACHE_MISSES=1 lists each reason."
    ),
}


def _definition(mark: Mark) -> Frame | None:
    function, file, line = (mark.args.get(key) for key in ("function", "file", "line"))
    is_known = isinstance(file, str) and isinstance(line, int)
    return Frame(str(function), str(file), line) if is_known else None


def _repeated(job: Job, pid: int, process: ProcessSummary) -> tuple[str, Mark] | None:
    """Returns the name of the ranges that cost the most, and their last mark."""
    marks = {name: mark for name, mark in process.marks.items() if Name(name, COMPILE) in job.names}
    if limit := process.marks.get(RECOMPILE_LIMIT[0]):
        function = limit.args.get("function")
        same = (item for item in marks.items() if item[1].args.get("function") == function)
        return next(same, (RECOMPILE_LIMIT[0], limit))
    first, last = job.lifetime(pid)
    time, whole = process.phases[COMPILE], last - first
    often = {name: mark for name, mark in marks.items() if mark.times >= _MIN_COMPILATIONS}
    if loop := process.steps:
        time, whole = int(loop.blocks[COMPILE].sum()), int(loop.blocks["duration"].sum())
    else:  # a library compiles its own functions for each shape, as when it initializes a model
        often = {n: mark for n, mark in often.items() if (at := _definition(mark)) and is_own(at)}
    if not often or time < max(_MIN_COST, _MIN_SHARE * whole):
        return None
    return max(often.items(), key=lambda item: job.names[Name(item[0], COMPILE)].total)


def recompilation(job: Job) -> Iterator[Finding]:
    found = [
        (pid, *each) for pid, process in job.processes if (each := _repeated(job, pid, process))
    ]
    if not found:
        return
    pid, name, mark = max(found, key=lambda each: job.summary.processes[each[0]].phases[COMPILE])
    process, (first, last) = job.summary.processes[pid], job.lifetime(pid)
    limit, time = process.marks.get(RECOMPILE_LIMIT[0]), process.phases[COMPILE]
    function, framework = mark.args.get("function"), mark.args.get("framework", "torch")
    reason = mark.args.get("reason") or (limit and limit.args.get("reason"))
    message = (
        f"{'JAX' if framework == 'jax' else 'torch.compile'} compiled {quoted(function)} "
        f"{mark.times:,} times in {job.who(pid)}. Compiling took {took(time)} in all, or "
        f"{time / max(last - first, 1):.0%} of its time."
    )
    message += f" The last reason was: {str(reason).rstrip('.')}." if reason else ""
    if limit:
        message += (
            f" Then it hit the recompile limit of {limit.args.get('limit')}, so calls that match "
            "none of those versions now run uncompiled."
        )
    definition = _definition(mark)
    where = job.site_of(name)
    if definition and is_own(definition):
        where = at_line(definition._replace(source=job.sources.get(definition.file)))
    elif place := job.place_within(pid, name, (first, min(mark.at + SECOND, last))):
        where = at_line(
            next((each for each in place.frames[::-1] if is_own(each)), place.frames[-1])
        )
    yield job.finding(
        "recompilation",
        pid,
        message + and_others(len(found) - 1),
        where,
        _REMEDIES["jax" if framework == "jax" else "torch"],
        function=function,
        count=mark.times,
        reason=reason or None,
        time=seconds((limit or mark).at),
        hit_limit=bool(limit),
        cost_s=seconds(time),
    )
