"""Finds which range is inside which, from their tracks and times alone."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from profd.summaries.building import _nesting
from profd.summaries.tables import Integers

MAX_SCOPES = 60_000  # of one process; any more go directly under name 0, which is OTHER_NAMES
NO_TRACK = 0  # for a range that nests with no other
_AS_THEY_ARE = np.zeros(0, np.int64)  # an order, to the C function
_SCOPE = np.dtype([("parent", "i4"), ("name", "i4"), ("depth", "i4")])


class Nesting(NamedTuple):
    parent: NDArray[np.int32]  # each range's, as a row, or -1
    scope: NDArray[np.int32]  # each range's, as an index into `scopes`
    scopes: NDArray[np.void]  # each one's `parent` scope or -1, `name` and `depth`


def _innermost_first(starts: Integers, stops: Integers, ids: Integers) -> Integers:
    """Sorts by end. Ranges come nearly in this order, and ties are few, so those are done apart."""
    if (stops[1:] > stops[:-1]).all() and (stops > starts).all():
        return _AS_THEY_ARE
    stops = np.maximum(stops, starts + 1)  # an empty range at another's end is not within it
    order = np.argsort(stops, kind="stable")
    in_order = stops[order]
    if len(ties := np.flatnonzero(in_order[1:] == in_order[:-1])):
        places = np.union1d(ties, ties + 1)
        tied = order[places]
        order[places] = tied[np.lexsort((-ids[tied], -starts[tied], stops[tied]))]
    return order


def nest(
    tracks: Integers, starts: Integers, stops: Integers, ids: Integers, names: NDArray[Any]
) -> Nesting:
    """Returns each range's parent and scope. If two have the same times, the lower id is outer."""
    count = len(starts)
    assert len(tracks) == len(names) == count  # the C function checks nothing
    order = _innermost_first(starts, stops, ids)
    parent, scope = np.empty(count, np.int32), np.empty(count, np.int32)
    scopes = np.empty(min(count, MAX_SCOPES + int(names.max(initial=0)) + 1) + 1, _SCOPE)
    columns = [np.ascontiguousarray(each, np.int64) for each in (order, tracks, starts)]
    names = np.ascontiguousarray(names, np.int32)
    found = _nesting.nest(
        columns[0], columns[1], columns[2], names, parent, scope, scopes, MAX_SCOPES
    )
    return Nesting(parent, scope, scopes[:found])
