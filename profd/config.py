"""Defines each setting once, for the file, the environment, flags, requests and the docs.

To add a setting, add a field to Config.
"""

import codecs
import difflib
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from profd import units
from profd.errors import UsageError

SYSTEM_SOCKET = Path("/run/profd/profd.sock")
SYSTEM_FILE = Path("/etc/profd/config.toml")
SAMPLERS = ("auto", "ebpf", "poll", "off")
ALIASES = {"profile_symbolic": "profile_layers", "profile_imperative": "profile_ops"}
# PROFD_ variables that a client reads for itself. They are not settings of the daemon.
ENVIRONMENT_ONLY = ("disable", "ring_size", "job")

_MAX_LAYER_PERIOD = 10_000  # steps; it must fit in 16 bits of the shared memory
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


@dataclass(frozen=True)
class Kind:
    """The type of a setting's value."""

    parse: Callable[[object], Any]  # takes text or a TOML value; raises ValueError("expected ...")
    show: Callable[[Any], Any] = lambda value: value  # gives what `parse` would take back


def _parse_boolean(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError("expected true or false")
    return text in _TRUE_WORDS


def _text_matching(pattern: str, expected: str) -> Kind:
    def parse(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value.strip()):
            raise ValueError(f"expected {expected}")
        return value.strip()

    return Kind(parse)


def _parse_path(value: object) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("expected a path")
    try:
        return Path(str(value).strip()).expanduser().absolute()
    except RuntimeError:
        raise ValueError("no home folder is known for it") from None


def _at_least(kind: Kind, minimum: float, *, or_zero: bool = False) -> Kind:
    def parse(value: object) -> Any:
        parsed = kind.parse(value)
        if parsed < minimum and not (or_zero and parsed == 0):
            raise ValueError(f"expected {'0 or ' if or_zero else ''}at least {kind.show(minimum)}")
        return parsed

    return Kind(parse, kind.show)


def _parse_rate(value: object) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,4})(\.0)?\s*(hz)?\s*", str(value).lower())
    if not match or not 1 <= int(match[1]) <= 1000:
        raise ValueError("expected a whole number of samples a second, from 1 to 1000")
    return int(match[1])


def _parse_sampler(value: object) -> str:
    text = "off" if value is False else str(value).strip().lower()
    if text not in SAMPLERS:
        raise ValueError(f"expected one of {', '.join(SAMPLERS)}")
    return text


def _parse_layer_period(value: object) -> int | str:
    text = str(value).strip().lower()
    if text == "auto":
        return text
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= _MAX_LAYER_PERIOD:
        raise ValueError(
            f"expected auto, or a whole number of steps from 1 to {_MAX_LAYER_PERIOD}; for no "
            "layers, set profile_layers=false"
        )
    return int(text)


def _parse_address(value: object) -> str:
    match = re.fullmatch(r"|\S+:([0-9]{1,5})", value.strip()) if isinstance(value, str) else None
    if not match or int(match[1] or 0) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:9464")
    return match[0]


def _parse_command(value: object) -> str:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        value = shlex.join(value)
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("expected a command")
    try:
        words = shlex.split(value)
    except ValueError:
        raise ValueError("expected a command whose quotes are all closed") from None
    if {"|", ">", ">>", "<", "&&", "||"} & set(words):
        raise ValueError("no shell runs it, so put this in a script, or in sh -c '...'")
    return value.strip()


BOOLEAN = Kind(_parse_boolean)
PATH = Kind(_parse_path, str)
DURATION = Kind(units.parse_duration, units.format_duration)
SIZE = Kind(units.parse_size, units.format_size)


@dataclass(frozen=True)
class Setting:
    """What is known about a field of Config, besides its default."""

    kind: Kind
    meaning: str  # shown in --help and in the docs
    per_program: bool = False  # each client may have a value of its own
    needs_restart: bool = False  # it cannot be changed in a running daemon
    is_remote: bool = True  # it may be changed over the socket


def _setting(default: Any, kind: Kind, meaning: str, **traits: bool) -> Any:
    return field(default=default, metadata={"setting": Setting(kind, meaning, **traits)})


def _program_flag(default: bool, meaning: str) -> Any:
    return _setting(default, BOOLEAN, meaning, per_program=True)


@dataclass(frozen=True)
class Config:
    """A value for every setting, in seconds and bytes. The defaults are the system daemon's."""

    socket: Path = _setting(SYSTEM_SOCKET, PATH, "The Unix socket", needs_restart=True)
    admin_group: str = _setting(
        "profd",
        _text_matching(r"[^\s:\0]*", "a group's name"),
        "Who may control a system daemon and read its traces",
    )
    output_dir: Path = _setting(Path("/var/lib/profd"), PATH, "Where traces go", needs_restart=True)
    file_name: str = _setting(
        "profile",
        _text_matching(r"\w[\w.+-]{0,39}", "up to 40 letters, digits and . _ + -, with no folder"),
        "The start of each trace's name",
    )
    autostart: bool = _setting(True, BOOLEAN, "Record from the moment the daemon starts")
    continuous_dump: bool = _setting(
        True, BOOLEAN, "False: keep the newest events in memory, and write only on dump or stop"
    )
    buffer_size: int = _setting(
        64 * 10**6, _at_least(SIZE, 4000), "How much is kept when continuous_dump is false"
    )
    dump_period: float = _setting(
        60.0, _at_least(DURATION, 0.01), "How often a file is finished and the next begun"
    )
    compress: bool = _setting(True, BOOLEAN, "Write .json.gz, else .json")
    max_file_size: int = _setting(
        128 * 10**6,
        _at_least(SIZE, 4000),
        "Rotate early at this uncompressed size, so that viewers can open every file",
    )
    max_total_size: int = _setting(
        10**10,
        _at_least(SIZE, 1000),
        "Delete the oldest traces, and then summaries, past this size",
    )
    max_age: float = _setting(
        7 * 86400.0, _at_least(DURATION, 0.1), "Delete traces and summaries past this age"
    )
    gpu_period: float = _setting(
        0.1,
        _at_least(DURATION, 0.01, or_zero=True),
        "How often NVML is polled; 0 turns it off and releases the GPUs",
    )
    sampler: str = _setting(
        "auto", Kind(_parse_sampler), "The stack sampler: auto, ebpf, poll or off"
    )
    sample_rate: int = _setting(19, Kind(_parse_rate), "Stack samples a second")
    metrics_address: str = _setting(
        "", Kind(_parse_address), "HOST:PORT for Prometheus; empty for none", needs_restart=True
    )
    watch: bool = _setting(True, BOOLEAN, "Look for findings while recording")
    on_finding: str = _setting(
        "",
        Kind(_parse_command),
        "A command that gets each new finding as JSON on stdin",
        is_remote=False,
    )

    profile_layers: bool = _program_flag(True, "Ranges of a model's layers and compiled regions")
    layer_period: int | str = _setting(
        1,
        Kind(_parse_layer_period),
        "Record layers in one step of this many; auto keeps their cost under half a percent",
        per_program=True,
    )
    profile_ops: bool = _program_flag(False, "Ranges of single tensor operators")
    profile_memory: bool = _program_flag(True, "Memory counters of processes and allocators")
    profile_api: bool = _program_flag(
        True, "Framework calls: data loading, backward, optimizer, synchronize"
    )
    profile_communication: bool = _program_flag(True, "Sends, receives and collectives")
    send_source: bool = _program_flag(True, "Keep the source of the user's own files in the trace")

    def shown(self) -> dict[str, Any]:
        """Returns the settings as a user would write them."""
        return {name: setting.kind.show(getattr(self, name)) for name, setting in SETTINGS.items()}


SETTINGS: dict[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Config)}


def _xdg_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(fallback)) / "profd"


def user_socket() -> Path:
    """Returns the default socket of a user's own daemon. clients/c/connection.c has it too."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return Path(f"{runtime}/profd" if runtime else f"/tmp/profd-{os.geteuid()}") / "profd.sock"


def cache_folder() -> Path:
    """Returns where the user's commands keep the summaries that they make."""
    return _xdg_folder("XDG_CACHE_HOME", "~/.cache").absolute() / "summaries"


def defaults(system: bool) -> Config:
    """Returns the default settings of the system daemon, or of a user's own."""
    if system:
        return Config()
    state = _xdg_folder("XDG_STATE_HOME", "~/.local/state").absolute()
    return Config(socket=user_socket(), output_dir=state, max_total_size=10**9)


def default_file(system: bool) -> Path:
    return SYSTEM_FILE if system else _xdg_folder("XDG_CONFIG_HOME", "~/.config") / "config.toml"


def canonical_name(key: str) -> str:
    """Returns a setting's name in Config, given an alias or a spelling such as "Dump-Period"."""
    name = re.sub(r"[-\s]+", "_", key.strip().lower())
    return ALIASES.get(name, name)


def parse(values: Mapping[str, object], origin: str = "") -> dict[str, Any]:
    """Returns parsed values by canonical name. Raises UsageError, prefixed with `origin`."""
    parsed: dict[str, Any] = {}
    prefix = f"{origin}: " if origin else ""
    for key, value in values.items():
        name = canonical_name(key)
        if name not in SETTINGS:
            raise UsageError(prefix + _explain_unknown(key, value))
        try:
            result = SETTINGS[name].kind.parse(value)
        except ValueError as error:
            raise UsageError(f"{prefix}{key} = {value!r:.80}: {error}") from None
        if parsed.setdefault(name, result) != result:
            raise UsageError(f"{prefix}{name} is set twice, to different values; keep one")
    return parsed


def _explain_unknown(key: str, value: object) -> str:
    name = canonical_name(key)
    if isinstance(value, dict):
        return f"settings have no sections; remove the line [{key}]"
    if name in ENVIRONMENT_ONLY:
        return f"{key} is set only in a program's environment, as PROFD_{name.upper()}"
    nearest = difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0)[0]
    return f"unknown setting {key!r:.80}; did you mean {nearest!r}?"


def parse_assignments(assignments: list[str]) -> dict[str, str]:
    """Splits the NAME=VALUE words of a command line. Raises UsageError."""
    for word in assignments:
        if "=" not in word:
            raise UsageError(f"expected NAME=VALUE, such as dump_period=5s, not {word!r}")
    return dict(word.split("=", 1) for word in assignments)


def read_file(path: Path) -> dict[str, Any]:
    """Returns the parsed settings in a TOML file. Raises UsageError."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = re.split(r"\r\n|\r|\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
        values = tomllib.loads("\n".join(lines))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        match = re.search(r"at line (\d+)", str(error))
        bad_line = lines[int(match[1]) - 1] if match else lines[-1]
        raise UsageError(
            f"{path}: {error}: {bad_line.strip()!r:.80}; write each setting once, with text in "
            'straight quotes, as in dump_period = "10s"'
        ) from None
    return parse(values, str(path))


def read_environment(environment: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the parsed settings in PROFD_ variables, and a warning for each invalid variable."""
    values: dict[str, Any] = {}
    warnings = []
    for variable, value in environment.items():
        if not variable.startswith("PROFD_") or not value:
            continue
        name = variable.removeprefix("PROFD_").lower()
        try:
            if name == "ring_size" and not 64_000 <= units.parse_size(value) <= 2**30:
                raise ValueError("expected 64kB to 1GiB")
            if name not in ENVIRONMENT_ONLY:
                values |= parse({name: value}, variable)
        except ValueError as error:
            warnings.append(f"{variable} = {value!r:.80}: {error}")
        except UsageError as error:
            warnings.append(str(error))
    return values, warnings


@dataclass(frozen=True)
class Sources:
    """Loads a daemon's settings. Flags override the environment, which overrides the file."""

    system: bool  # whether the defaults are the system daemon's or a user's
    named_file: Path | None = None  # read in place of the default file
    flags: Mapping[str, Any] = field(default_factory=dict)

    def file(self) -> Path | None:
        """Returns the file that load() reads, if any."""
        usual = default_file(self.system)
        return self.named_file or (usual if os.access(usual, os.F_OK) else None)

    def load(self, environment: Mapping[str, str] = os.environ) -> Config:
        """Raises UsageError if a setting is invalid."""
        file = self.file()
        from_environment, warnings = read_environment(environment)
        if warnings:
            raise UsageError(warnings[0])
        values = (read_file(file) if file else {}) | from_environment | dict(self.flags)
        return replace(defaults(self.system), **values)
