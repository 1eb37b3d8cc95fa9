"""The result of the last stage. A check combines it with the symptom to make a finding."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Cause:
    text: str  # whole sentences
    where: str
    remedy: str | None = None  # None if the check's default remedy applies
    check: str | None = None  # set if this cause has a check of its own
    evidence: dict[str, Any] = field(default_factory=dict)
