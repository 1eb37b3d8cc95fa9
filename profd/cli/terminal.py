"""Messages, tables and progress."""

import contextlib
import shutil
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence

from profd.text import count, printable


def note(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"profctl: {printable(message)}", file=sys.stderr)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _width(text: str) -> int:
    return sum(
        1 + (unicodedata.east_asian_width(c) in "WF") - bool(unicodedata.combining(c)) for c in text
    )


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """On a terminal, the last column is cut to fit."""
    lines = [["-" if cell is None else printable(cell) for cell in row] for row in [heading, *rows]]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    room = max(shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths[:-1]), 24)
    for *cells, last in lines:
        if sys.stdout.isatty() and len(last) > room:
            last = last[: room - 1] + "…"
        padded = (
            cell + " " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=False)
        )
        print("  ".join([*padded, last]).rstrip())


class Progress:
    """Shown only on a terminal, and only once the work has proved slow."""

    def __init__(self, total: int, noun: str) -> None:
        self._total, self._noun, self._done = total, noun, 0
        self._show_from = time.monotonic() + 1

    def advance(self) -> None:
        self._done += 1
        if sys.stderr.isatty() and time.monotonic() > self._show_from:
            text = f"read {self._done} of {count(self._total, self._noun)}"
            print(
                f"\r\x1b[K{text if self._done <= self._total else ''}",
                end="",
                file=sys.stderr,
                flush=True,
            )
