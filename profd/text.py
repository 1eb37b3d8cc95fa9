"""Helpers for text that people read: in profctl's output, in findings and in the log."""

import time
from collections.abc import Mapping
from typing import Any


def printable(text: object) -> str:
    """Escapes unprintable characters.

    Names come from programs, and must not be able to control a terminal or forge a log line.
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def count(number: int, noun: str, plural: str = "") -> str:
    """Returns text such as "1 file" or "2,000 files"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def local_time(seconds: float) -> str:
    """Formats Unix seconds, to the second."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def finding_line(finding: Mapping[str, Any]) -> str:
    """Words one of the watcher's findings, as `status` gives it, in one line."""
    facts, check = finding["evidence"], finding["check"]
    whose = f" of pid {facts['pid']}" if facts["pid"] else ""
    whose = f" in job {facts['job']}" if facts["job"] else whose
    if finding["state"] == "ended":
        return f"{check}{whose} has ended. It was at: {finding['where']}"
    worse = " got worse" * (finding["state"] == "worse")
    return f"{check}{whose}{worse}: {finding['message']} Where: {finding['where']}"
