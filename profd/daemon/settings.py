"""The daemon's settings in force: those that it loaded, and the changes from `profctl config`.

profd/config.py defines the settings. ingest/program_settings.py has each program's own.
"""

from dataclasses import replace
from typing import Any

from profd import config
from profd.config import SETTINGS
from profd.errors import UsageError


class Settings:
    """Any thread may read `current`, which is replaced, never changed."""

    def __init__(self, sources: config.Sources) -> None:
        self.current = sources.load()
        self.system = sources.system
        self._sources = sources
        self._changed: dict[str, Any] = {}  # these outlast a reload

    def change(self, values: dict[str, Any]) -> None:
        """Changes all of these settings, or raises UsageError and changes none."""
        parsed = config.parse(values)
        file = self._sources.file() or config.default_file(self._sources.system)
        for name, value in parsed.items():
            if value == getattr(self.current, name):  # a program may send back all that it read
                continue
            if not SETTINGS[name].is_remote:
                raise UsageError(
                    f"{name} runs a command, so it cannot be set over the socket; set it in {file} "
                    "and reload"
                )
            if SETTINGS[name].needs_restart:
                raise UsageError(
                    f"{name} cannot change while the daemon runs; set it in {file} and restart"
                )
        self._changed |= {name: each for name, each in parsed.items() if SETTINGS[name].is_remote}
        self.current = replace(self.current, **parsed)

    def reload(self) -> list[str]:
        """Reads the file again. Returns the changes that need a restart. Raises UsageError."""
        loaded = replace(self._sources.load(), **self._changed)
        fixed = {n: getattr(self.current, n) for n, each in SETTINGS.items() if each.needs_restart}
        self.current = replace(loaded, **fixed)
        return [name for name, value in fixed.items() if getattr(loaded, name) != value]
