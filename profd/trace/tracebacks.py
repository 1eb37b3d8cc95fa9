"""Writes the stacks that a program records itself: tracebacks, and the call sites of names."""

from dataclasses import replace
from operator import attrgetter

import msgspec
import numpy as np

from profd.events import Batch, json_members
from profd.trace.code_table import CodeTable


def call_site_line(pid: int, name: str, stack_id: str) -> bytes:
    args = msgspec.json.encode({"name": name, "stack_id": stack_id})
    return b'{"ph":"M","name":"profd_call_site","pid":%d,"args":%b},\n' % (pid, args)


class Tracebacks:
    """Adds stacks to one file's events.

    Viewers cannot look up a stack by its id, so the first event to have a stack also gets its text.
    """

    def __init__(self, code: CodeTable) -> None:
        self._code = code
        self._stacks: set[str] = set()
        self._names: set[tuple[int, str]] = set()

    def __len__(self) -> int:
        return len(self._names)

    def forget(self) -> None:
        self._stacks, self._names = set(), set()

    def add_to_args(self, batch: Batch) -> tuple[Batch, bytes]:
        """Returns the batch with its stacks in its args, and the lines for new call sites."""
        pid, lines = batch.process.pid, []
        sites = {}
        for label, site in batch.call_sites.items():
            if (pid, batch.labels[label].name) not in self._names:
                sites[label] = site
        if not (sites or any(map(attrgetter("stack"), batch.details))):
            return batch, b""

        rows, details = batch.rows.copy(), list(batch.details)
        stacks = {index: each.stack for index, each in enumerate(details) if each.stack}

        def add_args(row: int, args: dict[str, object]) -> None:
            own = details[rows["details"][row]]
            rows["details"][row] = len(details)
            details.append(msgspec.structs.replace(own, args=own.args + json_members(args)))

        for index, row in _first_rows(batch.rows["details"]):
            if stack := stacks.get(index):
                self._code.add(stack)
                args = details[index].args + json_members({"stack_id": stack.id})
                details[index] = msgspec.structs.replace(details[index], args=args)
                if stack.id not in self._stacks:
                    self._stacks.add(stack.id)
                    add_args(row, {"traceback": list(map(str, stack.frames))})
        for label, row in _first_rows(batch.rows["label"]):
            name = batch.labels[label].name
            if label in sites and (pid, name) not in self._names:
                site = sites[label]
                self._names.add((pid, name))
                self._code.add(site)
                lines.append(call_site_line(pid, name, site.id))
                if b'"call_site":' not in details[rows["details"][row]].args:
                    add_args(row, {"call_site": str(site.frames[-1])})
        return replace(batch, rows=rows, details=details), b"".join(lines)


def _first_rows(column: np.ndarray) -> list[tuple[int, int]]:
    """Each value in the column, with the first row that has it."""
    if len(column) == 1:
        return [(int(column[0]), 0)]
    values, rows = np.unique(column, return_index=True)
    return list(zip(values.tolist(), rows.tolist(), strict=True))
