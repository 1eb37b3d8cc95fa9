"""A job's right answer, and how a finding is compared with it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Between:
    """Matches a number from `low` to `high`."""

    low: float
    high: float

    def __contains__(self, value) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def __repr__(self) -> str:
        return f"{self.low:g} to {self.high:g}"


def near(value: float, margin: float) -> Between:
    return Between(value - margin, value + margin)


@dataclass(frozen=True)
class Measured:
    """Matches a figure that differs from run to run, which the job prints: `measured NAME 1.5`."""

    name: str
    margin: float = 0  # in the figure's unit
    relative_margin: float = 0

    def bounds(self, measurements: dict[str, float]) -> Between:
        value = measurements[self.name]
        return near(value, self.margin + self.relative_margin * value)


@dataclass(frozen=True)
class Answer:
    """What the first finding must be. All text is a regular expression, in which case is ignored.

    The job's own file name is hidden from these expressions, so that it cannot satisfy one.
    """

    check: str  # must match in full; "crash|hang" allows either
    where: str = ""
    message: tuple[str, ...] = ()  # each must be in the message
    suggestion: str = ""
    says: tuple[str, ...] = ()  # each must be in the message or the suggestion
    avoids: str = ""  # must not be in the message
    seconds: Measured | None = None  # a duration that the message must give
    rank: int | None = None
    evidence: dict[str, str | Between | Measured] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [self.check]
        if self.where:
            parts.append(f"in {self.where}")
        if self.rank is not None:
            parts.append(f"of rank {self.rank}")
        return " ".join(parts)

    def mismatches(self, finding: dict, job_name: str, measurements: dict) -> Iterator[str]:
        """Yields each way in which the finding is not this answer."""
        if not re.fullmatch(self.check, finding["check"]):
            yield "another check"
            return
        where, message, suggestion = (
            re.sub(rf"[^\s(]*\b{re.escape(job_name)}\.py", "job.py", finding[key] or "")
            for key in ("where", "message", "suggestion")
        )
        for label, patterns, text in (
            ("where", [self.where], where),
            ("the message", self.message, message),
            ("the suggestion", [self.suggestion], suggestion),
            ("the text", self.says, f"{message}\n{suggestion}"),
        ):
            yield from (f"{label} lacks {each!r}" for each in patterns if not _has(each, text))
        if self.avoids and _has(self.avoids, message):
            yield f"the message has {self.avoids!r}"
        if self.seconds:
            bounds = self.seconds.bounds(measurements)
            if not any(float(each) in bounds for each in re.findall(r"(\d+\.?\d*) s\b", message)):
                yield f"the message gives no time of {bounds} s"
        yield from self._wrong_evidence(finding["evidence"], measurements)

    def _wrong_evidence(self, evidence: dict, measurements: dict) -> Iterator[str]:
        if self.rank is not None and evidence.get("rank") != self.rank:
            yield f"rank is {evidence.get('rank')}"
        for name, wanted in self.evidence.items():
            value = evidence.get(name)
            if isinstance(wanted, Measured):
                wanted = wanted.bounds(measurements)
            if not (_has(wanted, str(value)) if isinstance(wanted, str) else value in wanted):
                yield f"{name} is {value!r}, not {wanted!r}"


def _has(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None
