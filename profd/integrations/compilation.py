"""The ranges and marks of compilation, which are the same for every framework."""

from types import CodeType
from typing import NamedTuple

from profd import evidence
from profd.client import _native

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames


class Function(NamedTuple):
    """A function that is compiled, and where it is defined if that is known."""

    name: str
    framework: str
    file: str | None = None
    line: int | None = None

    @classmethod
    def of_code(cls, code: CodeType, framework: str, name: str | None = None) -> "Function":
        name = name or getattr(code, "co_qualname", None) or code.co_name  # 3.10 has no qualname
        return cls(name, framework, code.co_filename, code.co_firstlineno)

    def begin_range(self, stage: str | None = None) -> _native.range:
        """Begins a range on this thread, for `end_range` to end."""
        args = {"stage": stage} if stage else None
        return _native.range(f"compile {self.name}", category=evidence.COMPILE, args=args)._start()

    def mark_compilation(self, reason: str | None = None) -> None:
        """Call it once for each compilation, however many ranges that has."""
        _native.mark(f"compile {self.name}", category=evidence.COMPILE, args=self._args(reason))

    def mark_recompile_limit(self, limit: int, reason: str | None) -> None:
        name, category = evidence.RECOMPILE_LIMIT
        _native.mark(name, category=category, args=self._args(reason) | {"limit": limit})

    def _args(self, reason: str | None) -> dict[str, object]:
        args = {
            "function": self.name,
            "file": self.file,
            "line": self.line,
            "reason": reason,
            "framework": self.framework,
        }
        return {key: value for key, value in args.items() if value}


def end_range(span: _native.range) -> None:
    """Never ends it as failed, since a compiler raises exceptions just to leave code uncompiled."""
    span.__exit__(None, None, None)
