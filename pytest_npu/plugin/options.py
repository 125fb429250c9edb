"""The plugin's options. Each is also an ini key, which the command line overrides."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest

from pytest_npu.checks.table import CHECKS, get_check
from pytest_npu.errors import UsageError
from pytest_npu.plugin import compat
from pytest_npu.text import suggest

CYCLES = ("never", "session", "module", "test")


class _Option(NamedTuple):
    kind: Literal["list", "text", "number", "switch"]
    metavar: str
    help: str


_EACH = " With several boards, repeat it as BOARD=VALUE."
_OPTIONS = {
    "board": _Option("list", "NAME", "Also --board. A profile's name or path; may be repeated."),
    "host": _Option("list", "[USER@]HOST[:PORT]", f"A desk board over SSH, or 'local'.{_EACH}"),
    "container": _Option("list", "IMAGE", f"Run models in this container on the board.{_EACH}"),
    "delegate": _Option("list", "LIBRARY", f"The delegate, in place of the profile's.{_EACH}"),
    "flash": _Option("list", "IMAGE", f"Flash this image unless the board runs it.{_EACH}"),
    "bootloader": _Option("list", "FILE", f"The bootloader to flash with the image.{_EACH}"),
    "power_cycle": _Option("text", "{" + ",".join(CYCLES) + "}", "When to restart the board."),
    "wait": _Option("number", "SECONDS", "How long to wait for a busy board. Default: 1800."),
    "timeout": _Option(
        "number", "SECONDS", "The deadline of each call, in place of the profile's."
    ),
    "convert": _Option("switch", "", "Run the vendor's converter on plain models first."),
    "converter": _Option("list", "PATH", f"The converter, or a folder that holds it.{_EACH}"),
    "strict": _Option("switch", "", "Fail a test whose pass has a caveat."),
    "strict_versions": _Option("switch", "", "Fail if converter and board differ in version."),
    "blame": _Option("switch", "", "Find the wrong operator after each parity failure."),
    "artifacts": _Option("text", "FOLDER", "For replay files. Default: npu-artifacts."),
    "models": _Option("list", "GLOB", "Make tests of each matching model file."),
    "report": _Option("list", "PATH", "Write a .json, .html or .md report; may be repeated."),
    "baseline": _Option("text", "PATH", "Fail tests that are worse than in this file."),
    "update_baseline": _Option("switch", "", "Write the baseline from the tests that pass."),
    "baseline_latency_percent": _Option("number", "PERCENT", "The rise that a baseline allows."),
    "baseline_latency_floor_ms": _Option("number", "MS", "A smaller rise is always allowed."),
    "baseline_score_points": _Option("number", "POINTS", "The fall that it allows. Default: 1."),
    "fault": _Option("list", "NAME", "Give a simulated board this fault; may be repeated."),
    "require_board": _Option("switch", "", "Fail if the tests that need a board do not run."),
}


def flag(name: str) -> str:
    return f"--npu-{name.replace('_', '-')}"


#: A number is text in an ini file and a float in TOML. Pytest accepts both from 9.2.
_NUMBER = str | float if pytest.version_tuple >= (9, 2) else "string"
_INI_TYPES: dict[str, Any] = {
    "list": "linelist",
    "text": "string",
    "number": _NUMBER,
    "switch": "bool",
}
FLAGS_WITH_VALUES = [flag(name) for name, option in _OPTIONS.items() if option.kind != "switch"]
#: The flags and ini keys that we declared, which are those that nobody else had.
_DECLARED = pytest.StashKey[set[str]]()


def declare(config: pytest.Config, parser: pytest.Parser) -> None:
    """A flag or an ini key that the project or another plugin has declared stays theirs."""
    taken, taken_keys = compat.declared_options(parser), compat.declared_ini_keys(parser)
    group, declared = parser.getgroup("npu", "tests on a board's NPU"), set()
    for name, (kind, metavar, text) in _OPTIONS.items():
        key = f"npu_{name}"
        if not taken & {flag(name), key}:
            declared.add(flag(name))
            if kind == "switch":
                group.addoption(flag(name), action="store_true", default=None, help=text)
            else:
                action = "append" if kind == "list" else "store"
                group.addoption(flag(name), action=action, metavar=metavar, help=text)
        if key not in taken_keys:
            declared.add(key)
            parser.addini(key, text, _INI_TYPES[kind], default=_default(name))
    config.stash[_DECLARED] = declared


def _default(name: str) -> Any:
    return {"list": [], "switch": False}.get(_OPTIONS[name].kind, "")


def is_ours(config: pytest.Config, flag_or_key: str) -> bool:
    return flag_or_key in config.stash.get(_DECLARED, ())


def ignore(config: pytest.Config, name: str) -> None:
    """Disregard an option in ``addopts`` and in the ini file. A ``-o`` that was typed holds."""
    overridden = any(f"npu_{name}=" in str(arg) for arg in config.invocation_params.args)
    config.stash[_DECLARED] -= {flag(name)} if overridden else {flag(name), f"npu_{name}"}


def typed_by_user(config: pytest.Config, name: str) -> bool:
    """Whether the flag is in the command itself, and not only in ``addopts``."""
    return any(str(arg).partition("=")[0] == flag(name) for arg in config.invocation_params.args)


def on_command_line(config: pytest.Config, name: str) -> bool:
    return is_ours(config, flag(name)) and config.getoption(f"npu_{name}") is not None


def in_ini(config: pytest.Config, name: str) -> Any:
    if not is_ours(config, f"npu_{name}"):
        return _default(name)
    try:
        return config.getini(f"npu_{name}")
    except (ValueError, TypeError) as error:
        raise UsageError(f"ini setting npu_{name}: {error}") from None


def value(config: pytest.Config, name: str) -> Any:
    """A list, a switch, a number or text. The last two are ``None`` when not given."""
    typed = on_command_line(config, name)
    given = config.getoption(f"npu_{name}") if typed else in_ini(config, name)
    if given == "":
        # An unset variable in a CI script must not switch a gate off.
        if typed:
            raise UsageError(f"{flag(name)} is empty")
        return None
    if _OPTIONS[name].kind != "number":
        return given
    try:
        if 0 <= float(given) < math.inf:
            return float(given)
    except (ValueError, TypeError):
        pass
    raise UsageError(f"{flag(name)} must be a number, 0 or more, not {given!r}")


def anchored(config: pytest.Config, name: str, text: str) -> Path:
    """Make a path absolute: from the ini file if it is written there, else from where we ran."""
    if not text:
        raise UsageError(f"{flag(name)} is empty")
    ini = None if on_command_line(config, name) else config.inipath
    return (ini.parent if ini else config.invocation_params.dir) / os.path.expanduser(text)


def path(config: pytest.Config, name: str) -> Path | None:
    text = value(config, name)
    return anchored(config, name, text) if text else None


def paths(config: pytest.Config, name: str) -> list[Path]:
    return [anchored(config, name, text) for text in value(config, name)]


@contextmanager
def usage_errors(prefix: str = "") -> Iterator[None]:
    """Turn our ``UsageError`` into pytest's, which ends the run with a message and status 4."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(f"{prefix}{error}") from None


def check_ini_keys(config: pytest.Config) -> None:
    """Pytest only warns of an unknown key, so a typo would silently drop a setting."""
    known = [f"npu_{name}" for name in _OPTIONS]
    for key in compat.unknown_ini_keys(config):
        # Loading the checks imports pydantic, which only a run with --npu-models has done.
        checks = map(get_check, CHECKS if value(config, "models") else ())
        if any(key.removeprefix("npu_") in check.options.model_fields for check in checks):
            where = "[tool.pytest-npu] of pyproject.toml"
            raise UsageError(
                f"{config.inipath or '-o'}: {key} does nothing here; set it in {where}"
            )
        if key.lower().replace("-", "_").startswith("npu_") and (hint := suggest(key, known)):
            raise UsageError(f"{config.inipath or '-o'}: unknown setting {key!r}.{hint}")
