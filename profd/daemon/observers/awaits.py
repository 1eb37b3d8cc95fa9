"""Where each task of a client was last seen waiting, for `profctl stacks`."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from profd.daemon.ingest.client import Client
from profd.events import Batch, Kind
from profd.evidence import AWAITING
from profd.stacks import Stack
from profd.summaries.building.args import parse_args, whole_number

_MAX_TASKS = 4096  # of one client; those that were seen last are kept


class Await(NamedTuple):
    at: int
    stack: Stack


class AwaitsObserver:
    """A BatchObserver. The event loop calls `of`."""

    def __init__(self) -> None:
        self._clients: WeakKeyDictionary[Client, dict[int, Await]] = WeakKeyDictionary()

    def of(self, client: Client) -> dict[int, Await]:
        """Returns each task's last known wait, by its number. It may have moved on since."""
        return self._clients.get(client, {}).copy()

    def observe(self, client: Client, batches: list[Batch]) -> None:
        for batch in batches:
            if not (kinds := batch.rows["kind"]).any():
                continue
            marks = batch.rows[kinds == Kind.MARK][["label", "details", "start"]]
            for label, index, at in marks.tolist():
                if batch.labels[label][:2] == AWAITING and (stack := batch.details[index].stack):
                    tasks = self._clients.setdefault(client, {})
                    task = whole_number(parse_args(batch.details[index].args).get("task"))
                    tasks.pop(task, None)
                    tasks[task] = Await(at, stack)
                    if len(tasks) > _MAX_TASKS:
                        del tasks[next(iter(tasks))]
