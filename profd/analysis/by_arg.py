"""Adds up ranges by the value of one arg. Summaries have no args, so this reads the traces."""

import logging
from collections import Counter, defaultdict

from profd.summaries.names import Name
from profd.summaries.timing import Timing, bucket_in_sql
from profd.trace.catalog import Catalog
from profd.trace.reader import open_reader

log = logging.getLogger(__name__)

MAX_VALUES = 1000  # of one name; those with the most time are kept
OTHER_VALUES = "(other values)"
_MAX_VALUE_LENGTH = 200  # characters

_CREATE = "CREATE TABLE valued (name TEXT, category TEXT, domain TEXT, value TEXT, duration BIGINT)"
_ADD = f"""
INSERT INTO valued
SELECT name, category(ph, cat, args), coalesce(arg(args, 'domain'), ''),
    left(args->>$pointer, {_MAX_VALUE_LENGTH}) AS value, stop - start
FROM events WHERE ph IN ('X', 'b') AND value IS NOT NULL
"""
_TOTALS = f"""
WITH kept AS (
    SELECT name, category, domain, value, true AS is_kept FROM valued
    GROUP BY name, category, domain, value
    QUALIFY row_number() OVER (
        PARTITION BY name, category, domain ORDER BY sum(duration) DESC, value) <= {MAX_VALUES})
SELECT name, category, domain, if(is_kept, value, '{OTHER_VALUES}'), {bucket_in_sql("duration")},
    count(*), sum(duration), min(duration), max(duration)
FROM valued LEFT JOIN kept USING (name, category, domain, value) GROUP BY ALL
"""


def timings_by_value(catalog: Catalog, arg: str) -> dict[tuple[Name, str], Timing]:
    """Returns the timing of each name and value. A value that is not a string is given as JSON."""
    if deleted := catalog.describe_deleted():
        log.warning("%s; only traces have args, so that time is left out", deleted)
    pointer = "/" + arg.replace("~", "~0").replace("/", "~1")
    timings: defaultdict[tuple[Name, str], Timing] = defaultdict(Timing)
    with open_reader(catalog) as reader:
        database = reader.database.execute(_CREATE)
        for _ in reader.parts("Xb"):
            database.execute(_ADD, {"pointer": pointer})
        for *name, value, bucket, calls, total, shortest, longest in database.execute(
            _TOTALS
        ).fetchall():
            part = Timing(calls, total, 0, shortest, longest, Counter({bucket: calls}))
            timings[Name(*name), value].add(part)
    return timings
