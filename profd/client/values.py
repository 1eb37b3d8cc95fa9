"""Stand-ins for values that JSON has no form for.

A program's own __repr__ is never run: it may be slow, change state, or wait for a GPU.
"""

_PRINTABLE_MODULES = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}
_PRINTABLE_TYPES = {"builtins.complex", "builtins.range", "torch.device", "torch.dtype"}
_MOST_ITEMS = 256
_FUNCTION = type(lambda: None)


def describe(value: object) -> object:
    """Something made of text, numbers and lists."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if value is None or kind in (bool, float):
        return value
    if isinstance(value, int) and value.bit_length() <= 1024:
        return int.__repr__(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value[:4096]).decode(errors="backslashreplace")
    if isinstance(value, set | frozenset) and len(value) <= _MOST_ITEMS:
        return [item if type(item) in (str, int) else describe(item) for item in value]
    if isinstance(value, tuple) and all(type(item) in (str, int) for item in value[:_MOST_ITEMS]):
        return repr(value[:_MOST_ITEMS])
    if package in _PRINTABLE_MODULES or f"{package}.{kind.__name__}" in _PRINTABLE_TYPES:
        return str(value)
    if any(base.__module__ == "enum" for base in kind.__mro__):
        return f"{kind.__name__}.{getattr(value, '_name_', '?')}"
    if isinstance(value, type | _FUNCTION):
        return getattr(value, "__qualname__", "?")
    if package in ("numpy", "torch") and hasattr(kind, "shape"):
        return _describe_array(value, package)
    return f"<{kind.__qualname__}>"


def _describe_array(array: object, package: str) -> object:
    shape = tuple(array.shape)  # type: ignore[attr-defined]
    if package == "numpy" and not shape and hasattr(array, "item"):
        item = array.item()
        if type(item) in (bool, int, float, str):
            return item
    return f"<{type(array).__name__} {shape}>"


def is_the_programs_own(error: BaseException) -> bool:
    """Whether a signal handler raised it, in the middle of a conversion that was going well."""
    entry = error.__traceback__
    while entry:
        frame = entry.tb_frame
        for local in frame.f_locals.values():  # a handler is given the frame that it interrupted
            if type(frame) in map(type, local if type(local) is tuple else [local]):
                return True
        entry = entry.tb_next
    return not isinstance(error, Exception)
