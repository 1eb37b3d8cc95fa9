"""Finds which tables and columns an SQL query can read, so that only those need be loaded."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from duckdb import DuckDBPyConnection

from profd.trace.database import literal

# Parts of DuckDB's syntax tree that read columns without naming them.
_READS_ALL = {
    "class": {"STAR", "POSITIONAL_REFERENCE"},
    "type": {"PIVOT", "SHOW_REF", "TABLE_FUNCTION"},
    "ref_type": {"NATURAL"},
}
_RENAMES_BY_POSITION = ("column_name_alias", "aliases")


def words_in(query: str) -> set[str]:
    """Returns the query's words, which include every table and column that it names."""
    return set(re.findall(r"\w+", query.lower()))


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in (
        tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    ):
        yield from _nodes(child)


def reads_only_named_columns(database: DuckDBPyConnection, query: str) -> bool:
    """Returns False if the query may read a column that it does not name, or is no SELECT."""
    (text,) = database.execute(f"SELECT json_serialize_sql({literal(query)})").fetchall()[0]
    try:
        tree = msgspec.json.decode(text)
        nodes = list(_nodes(tree))
    except RecursionError:
        return False
    tables = {
        str(node.get(key)).lower()
        for node in nodes
        if node.get("type") == "BASE_TABLE"
        for key in ("table_name", "alias")
        if node.get(key)
    }
    return not tree["error"] and not any(
        any(str(node.get(key)) in values for key, values in _READS_ALL.items())
        or any(map(node.get, _RENAMES_BY_POSITION))
        or node.get("column_names", [""])[-1].lower() in tables  # a whole row, as a struct
        or str(node.get("schema")).lower() in tables  # the same, as in `r.to_json()`
        for node in nodes
    )
