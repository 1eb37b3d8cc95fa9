"""Prepares findings for the report: each one's time, its bad and good steps, and its source."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from profd.analysis.report.code import MAX_LINE_LENGTH
from profd.diagnosis.account import ALL_PHASES
from profd.diagnosis.job import Compared, Finding, Job
from profd.diagnosis.wording import SECOND
from profd.stacks import Source
from profd.summaries.reading.query import Group
from profd.summaries.tables import NOT_TRAINING, PHASES

STACKED = [each for each in ALL_PHASES if each in PHASES]  # the order in which a step is drawn
_CONTEXT_LINES = 2  # before and after a finding's line
# Code between backticks, or a command that ends the text.
_CODE = re.compile(r"`([^`]*)`|(?<=: )(profctl .*)$")
_TITLES = {"cpu_starved": "Starved of CPU", "gpu_idle": "GPU idle"}


class Text(NamedTuple):
    text: str
    kind: str  # prose, code or command


class Bar(NamedTuple):
    """A step on one side of a comparison."""

    label: str
    ms: float
    parts: list[tuple[str, float]]  # each phase, with its ms


class Excerpt(NamedTuple):
    file: str
    line: int
    lines: list[tuple[int, str]]


@dataclass
class ShownFinding:
    number: int  # among its job's, as the timeline marks it
    finding: Finding
    span: tuple[float, float] | None  # in Unix seconds; None if it is about the whole job
    bars: list[Bar]
    excerpt: Excerpt | None

    @property
    def check(self) -> str:
        return self.finding.check

    @property
    def title(self) -> str:
        return _TITLES.get(self.check) or self.check.replace("_", " ").capitalize()


def split_commands(text: str) -> list[Text]:
    """Splits a finding's words, so that code looks like code, and a command can be copied."""
    parts: list[Text] = []
    at = 0
    for match in _CODE.finditer(text):
        code = match[1] or match[2] or ""
        kind = "command" if code.startswith(("profctl ", "nvidia-smi ")) else "code"
        parts += Text(text[at : match.start()], "prose"), Text(code, kind)
        at = match.end()
    return [*parts, Text(text[at:], "prose")]


def _span(job: Job, finding: Finding) -> tuple[float, float] | None:
    facts = finding.evidence
    if (start := facts.get("time")) is None:
        return None
    if length := facts.get("duration_s") or facts.get("stuck_s"):
        return start, start + length
    goes_on = "slowdown" in finding.checks
    return start, facts.get("until") or (job.window[1] / SECOND if goes_on else start)


def _bar(side: Compared) -> Bar:
    time = side.figures["training"]
    parts = {name: side.figures[name] for name in STACKED if name not in NOT_TRAINING}
    parts["other"] = max(time - sum(parts.values()), 0)
    return Bar(side.label, time / 1e6, [(name, ns / 1e6) for name, ns in parts.items() if ns > 0])


def _excerpt(where: str, sources: dict[str, Source]) -> Excerpt | None:
    """Returns the source around the first line that `where` names."""
    matches = ((re.search(rf"\({re.escape(file)}:(\d+)\)", where), file) for file in sources)
    found = [(match.start(), file, int(match[1])) for match, file in matches if match]
    if not found:
        return None
    _, file, line = min(found)
    texts = sources[file].text.removesuffix("\n").split("\n")
    near = range(max(line - _CONTEXT_LINES, 1), min(line + _CONTEXT_LINES, len(texts)) + 1)
    return Excerpt(file, line, [(n, texts[n - 1][:MAX_LINE_LENGTH].expandtabs(4)) for n in near])


def shown_findings(jobs: list[Job], findings: list[Finding]) -> dict[Group, list[ShownFinding]]:
    """Returns the findings by their job's group, which is None for hosts and GPUs."""
    shown: defaultdict[Group, list[ShownFinding]] = defaultdict(list)
    by_group = {job.group: job for job in jobs}
    for finding in findings:
        job, own = by_group[finding.group], shown[finding.group]
        own.append(
            ShownFinding(
                len(own) + 1,
                finding,
                _span(job, finding),
                list(map(_bar, finding.compared)),
                _excerpt(finding.where, job.sources),
            )
        )
    return shown
