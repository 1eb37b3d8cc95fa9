"""Shortens the names of GPU kernels, which C++ templates make up to thousands of bytes long."""

import re
import zlib

_MAX_LENGTH = 100  # characters
_PARENTHESES = re.compile(r"\([^()]*\)( const)?")
_LAMBDA = re.compile(r"::(\{lambda#\d+\}|operator)")
_NAMESPACE = re.compile(r"(?<![\w>])(\w*::)+")


def short_name(name: str) -> str:
    """Drops the parameters and namespaces. If more must go, a hash keeps kernels apart."""
    short, found = name.removeprefix("void "), 1
    while found:
        short, found = _PARENTHESES.subn("", short)
    short, lambdas = _LAMBDA.subn("", short)
    short = _NAMESPACE.sub("", short).replace(" >", ">").strip() or name
    if len(short) > _MAX_LENGTH:
        short = f"{short[:_MAX_LENGTH]}…"
    elif not lambdas:
        return short
    return f"{short} #{zlib.crc32(name.encode()) & 0xFFFFFF:06x}"
