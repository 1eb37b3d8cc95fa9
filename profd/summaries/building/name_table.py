"""Numbers the names of one trace's ranges, and keeps their count bounded."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profd.events import Batch, Label
from profd.stacks import Stack
from profd.summaries.building.args import parse_args, whole_number
from profd.summaries.names import OTHER_NAMES, Name, Role, name_id, roles_of
from profd.summaries.tables import Floats, TableSet

MAX_NAMES = 20_000  # in the summary of one trace
_PARAMETERS = b'"parameters":'


class NameTable:
    """Gives each name a number. Number 0 is OTHER_NAMES."""

    def __init__(self) -> None:
        self.names = [OTHER_NAMES]
        self.roles = np.zeros(1, np.int32)  # each name's Role bits
        self.has_dropped_names = False
        self._numbers: dict[Label, int] = {}
        self._by_name = {OTHER_NAMES: 0}  # labels that differ only in colour share a name
        self._facts: list[tuple[bytes, Stack | None]] = [(b"", None)]  # its args and call site

    def __len__(self) -> int:
        return len(self.names)

    def number(self, batch: Batch) -> NDArray[np.int32]:
        """Returns the number of each range's name, and adds the names that are new."""
        labels = batch.rows["label"].astype(np.intp)
        details = np.full(len(batch.labels), -1)
        details[labels] = batch.rows["details"] if len(batch.details) > 1 else 0
        used = np.flatnonzero(details >= 0).tolist()
        found: list[Any] = list(map(self._numbers.get, map(batch.labels.__getitem__, used)))
        if None in found:
            found = [
                self._add(batch, label, details[label]) if number is None else number
                for label, number in zip(used, found, strict=True)
            ]
            new_roles = [roles_of(name) for name in self.names[len(self.roles) :]]
            self.roles = np.append(self.roles, np.array(new_roles, np.int32))
        numbers = np.zeros(len(batch.labels), np.int32)
        numbers[used] = found
        return numbers.take(labels, mode="wrap")  # the quickest mode

    def _add(self, batch: Batch, index: int, details: int) -> int:
        label = batch.labels[index]
        name = Name(label.name, label.category, label.domain, label.op)
        number = self._numbers[label] = self._by_name.setdefault(name, len(self.names))
        if number == len(self.names):
            args = batch.details[details].args
            self.names.append(name)
            self._facts.append((args if _PARAMETERS in args else b"", batch.call_sites.get(index)))
        return number

    def keep_largest(self, totals: Floats, wanted: re.Pattern[str] | None) -> NDArray[np.int32]:
        """Drops all but MAX_NAMES names. Returns the new number for each old one."""
        is_needed = (self.roles & (Role.STEP | Role.GPU_STEP).value) != 0
        if wanted:
            is_needed |= [bool(wanted.search(name.name)) for name in self.names]
        largest = np.lexsort((totals[1:], is_needed[1:]))[-MAX_NAMES:] + 1
        kept = [0, *np.sort(largest).tolist()]
        renumbered = np.zeros(len(self.names), np.int32)
        renumbered[kept] = np.arange(len(kept))

        self.names = [self.names[number] for number in kept]
        self._facts = [self._facts[number] for number in kept]
        self.roles = self.roles[kept]
        self._by_name = {name: number for number, name in enumerate(self.names)}
        self._numbers = {}
        self.has_dropped_names = True
        return renumbered

    def write(self, tables: TableSet) -> list[Stack]:
        """Fills the table `names`, and returns the stacks that it refers to."""
        rows: list[tuple[Any, ...]] = []
        for name, (args, site) in zip(self.names, self._facts, strict=True):
            parameters = whole_number(parse_args(args).get("parameters"))
            rows.append((name_id(name), *name, parameters, site.id if site else ""))
        tables.add_rows("names", rows)
        return [site for _, site in self._facts if site]
