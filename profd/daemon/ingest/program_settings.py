"""The settings that can differ from one program to the next."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from profd.config import SETTINGS, Config, parse, read_environment
from profd.errors import UsageError


def parse_overrides(values: dict[str, Any]) -> dict[str, Any]:
    """Parses the values that a request gives for some programs. Raises UsageError."""
    parsed = parse(values)
    for name in parsed:
        if not SETTINGS[name].per_program:
            raise UsageError(f"{name} applies to the whole daemon; leave out --pid and --job")
    return parsed


@lru_cache(maxsize=16)  # a program's forks all have the same environment
def _parse_environment(variables: tuple[tuple[str, str], ...]) -> tuple[dict[str, Any], list[str]]:
    values, warnings = read_environment(dict(variables))
    return {name: value for name, value in values.items() if SETTINGS[name].per_program}, warnings


class ProgramSettings:
    """One program's settings. An override wins over its environment, and that over the daemon's.

    The event loop sets the overrides. Any thread may read the settings.
    """

    def __init__(self) -> None:
        self.overrides: dict[str, Any] = {}  # from `profctl config --pid` or `--job`
        self.warnings: list[str] = []  # about its PROFD_ variables
        self._from_environment: dict[str, Any] = {}

    def read_environment(self, environment: Mapping[str, str]) -> None:
        self._from_environment, self.warnings = _parse_environment(tuple(environment.items()))

    def value(self, name: str, config: Config) -> Any:
        return self.overrides.get(name, self._from_environment.get(name, getattr(config, name)))

    def is_enabled(self, name: str, config: Config) -> bool:
        return bool(self.value(name, config))

    def shown(self, config: Config) -> dict[str, Any]:
        """Returns every per-program setting, for the reply to `config`."""
        names = [name for name, setting in SETTINGS.items() if setting.per_program]
        return {name: self.value(name, config) for name in names}
