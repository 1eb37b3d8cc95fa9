"""The functions of an executable or library, by address. Nothing in the file is trusted."""

import re
from collections.abc import Callable

import numpy as np

Read = Callable[[int, int], bytes]  # a size, then an offset

_HEADER = np.dtype(
    {
        "names": ["magic", "segments_at", "sections_at", "segments", "sections"],
        "formats": ["S6", "u8", "u8", "u2", "u2"],
        "offsets": [0, 32, 40, 56, 60],
        "itemsize": 64,
    }
)
_SEGMENT = np.dtype(
    [("type", "u4"), ("flags", "u4")]
    + [(name, "u8") for name in ("offset", "address", "physical", "size", "memory", "align")]
)
_SECTION = np.dtype(
    [("name", "u4"), ("type", "u4")]
    + [(name, "u8") for name in ("flags", "address", "offset", "size")]
    + [("link", "u4"), ("rest", "V20")]
)
_SYMBOL = np.dtype([("name", "u4"), ("info", "u1"), ("rest", "V3"), ("at", "u8"), ("size", "u8")])
_LOAD, _ALL_SYMBOLS, _EXPORTED_SYMBOLS, _FUNCTION = 1, 2, 11, 2
_SYMBOLS_AT_ONCE, _MOST_SYMBOLS = 1 << 16, 1 << 21
_LONGEST_NAME = 256


def _table(read: Read, kind: np.dtype, offset: int, count: int) -> np.ndarray:
    data = read(int(count) * kind.itemsize, int(offset))
    return np.frombuffer(data, kind, len(data) // kind.itemsize)


class Functions:
    """12 bytes for each: PyTorch has 380,000. Raises ValueError, OverflowError or IndexError."""

    def __init__(self, read: Read) -> None:
        (header,) = _table(read, _HEADER, 0, 1)
        if header["magic"] != b"\x7fELF\x02\x01":
            raise ValueError("not a 64-bit, little-endian ELF file")
        segments = _table(read, _SEGMENT, header["segments_at"], min(header["segments"], 64))
        self._segments = segments[segments["type"] == _LOAD][["offset", "address", "size"]].tolist()
        sections = _table(read, _SECTION, header["sections_at"], header["sections"])
        tables = (sections[sections["type"] == kind] for kind in (_ALL_SYMBOLS, _EXPORTED_SYMBOLS))
        symbols = np.concatenate(list(tables))[0]
        self._names_at = int(sections[symbols["link"]]["offset"])

        parts, count = [], min(int(symbols["size"]) // _SYMBOL.itemsize, _MOST_SYMBOLS)
        for first in range(0, count, _SYMBOLS_AT_ONCE):
            offset = int(symbols["offset"]) + first * _SYMBOL.itemsize
            part = _table(read, _SYMBOL, offset, min(count - first, _SYMBOLS_AT_ONCE))
            part = part[(part["info"] & 0xF == _FUNCTION) & (part["size"] > 0)]
            part = part[part["at"] < 2**32]
            parts.append(np.stack([part[name].astype("u4") for name in ("at", "size", "name")]))
        found = np.concatenate(parts, axis=1)
        self._starts, self._sizes, self._names = found[:, found[0].argsort(kind="stable")].copy("C")
        self.size = found.nbytes

    def name_at(self, file_offset: int) -> int | None:
        """The offset of the name of the function whose code is there."""
        for offset, address, size in self._segments:
            if 0 <= file_offset - offset < size and (at := address + file_offset - offset) < 2**32:
                index = int(self._starts.searchsorted(np.uint32(at), "right")) - 1
                if index >= 0 and at - int(self._starts[index]) < self._sizes[index]:
                    return self._names_at + int(self._names[index])
        return None


def read_name(read: Read, offset: int) -> str:
    return readable(read(_LONGEST_NAME, offset).partition(b"\0")[0].decode(errors="replace"))


def readable(symbol: str) -> str:
    """Without the compiler's suffixes. Of a C++ name, its scopes up to the first template.

    A full demangler is not safe on names that a client can choose.
    """
    symbol = re.split(r"(?<=.)[.@]", symbol, maxsplit=1)[0]
    if not (start := re.match(r"_ZZ?(N[KVRO]*)?(St)?", symbol)):
        return symbol
    scopes, rest = ["std"] if start[2] else [], symbol[start.end() :]
    while part := re.match(r"L?([0-9]+)", rest):
        end = part.end() + int(part[1])
        scopes.append(rest[part.end() : end])
        rest = rest[end:]
        if not start[1]:
            break
    name = "::".join(scope for scope in scopes if not scope.startswith("_GLOBAL__N"))
    return (f"{name}<…>" if rest.startswith("I") else name) if name else symbol
