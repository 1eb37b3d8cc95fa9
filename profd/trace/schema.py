"""How format 1 writes the typed fields of an event, and how they are read back.

The Chrome format has no place for some of profd's fields, so they are encoded in ids and args.
This module is the only one that knows those encodings: the encoder writes with its functions, and
the loader reads with its SQL macros. docs/traces.md describes the same for users.
"""

import re
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from profd.events import Ending, Label, TrackKind

_Ids = TypeVar("_Ids", int, NDArray[np.int64])

# Perfetto nests a task's ranges only if they share a `cat`. Their own goes to `args.category`.
TASK_CATEGORY = "range"
# A thread's samples are drawn on another thread, whose id is this plus the real one's.
CHART_TID = 1_000_000_000
SAMPLE_LINE = re.compile(rb'\n\{"ph":"X","cat":"sample",.*')  # with the newline before it

# A range's args begin with its id, then "earlier" if it is a later fragment, then one of these.
ENDING_ARGS = {
    Ending.FINISHED: b"",
    Ending.CONTINUES: b',"continues":true',
    Ending.UNFINISHED: b',"unfinished":true',
    Ending.FAILED: b"",  # the client has put the exception's type in the arg `error`
}

# Text in the arg `error` means that the range failed, unless its line has this member.
NOT_FAILED = b',"failed":false'
ERROR_TEXT = b'"error":"'


def counter_name(label: Label) -> str:
    """A counter's domain goes in its name, as each of its args would be drawn as a series."""
    return f"{label.domain}.{label.name}" if label.domain else label.name


def task_track_id(task: _Ids) -> _Ids:
    """The `id2.local` of a task's track. These are even, and the others odd, so none collide."""
    return task * 2


def task_of_track(track: int) -> int:
    return track // 2


def own_track_id(range_id: _Ids) -> _Ids:
    """The `id2.local` of a range that has a track to itself."""
    return range_id * 2 + 1


# The start of a range's args: its id, and the members that only a fragment has.
_FRAGMENT = r'^\{"id":(\d+)(?:,"earlier":([\d.e+-]+))?(,"continues":true)?'

# For DuckDB. `contains` comes first where it can, since it is far cheaper than parsing JSON.
MACROS = rf"""
CREATE MACRO arg(args, key) AS CASE WHEN contains(args, '"' || key || '":') THEN args->>key END;

CREATE MACRO category(ph, cat, args) AS
    coalesce(CASE WHEN ph = 'b' THEN arg(args, 'category') END, cat, '');

CREATE MACRO id_in(args) AS CASE WHEN starts_with(args, '{{"id":') THEN
    TRY_CAST(substr(args, 7, coalesce(nullif(instr(args, ','), 0), strlen(args)) - 7) AS BIGINT)
END;

CREATE MACRO members_after_id(args, id) AS CASE
    WHEN id IS NOT NULL THEN if(contains(args, ','), args[instr(args, ','):-2], '')
    WHEN args = '{{}}' THEN '' ELSE ',' || args[2:-2] END;

CREATE MACRO fragment_in(args) AS
    CASE WHEN contains(args, ',"earlier":') OR contains(args, ',"continues":') THEN
        regexp_extract(args, '{_FRAGMENT}', ['id', 'earlier', 'continues']) END;
CREATE MACRO without_fragment(args) AS regexp_replace(args, '{_FRAGMENT}', '{{"id":\1');

CREATE MACRO has_error_text(args) AS CASE WHEN contains(args, '{ERROR_TEXT.decode()}')
    THEN json_type(args, '$.error') IS NOT DISTINCT FROM 'VARCHAR' ELSE false END;

CREATE MACRO track_kind_of(track) AS CASE
    WHEN track IS NULL THEN {TrackKind.THREAD:d}
    WHEN TRY_CAST(track AS BIGINT) % 2 = 0 THEN {TrackKind.TASK:d}
    ELSE {TrackKind.OWN:d} END::UTINYINT;
CREATE MACRO task_of(track) AS track::BIGINT // 2;
CREATE MACRO own_track(range_id) AS printf('0x%x', range_id * 2 + 1);
"""
