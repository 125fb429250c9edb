"""Checking the arguments of a run, and the models that they declare, before the board is used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TypeAlias

from pytest_npu.checks.delegation import resolve_source
from pytest_npu.checks.delegation.source import source_names
from pytest_npu.errors import UsageError
from pytest_npu.model import Model
from pytest_npu.runtime import LoadOptions
from pytest_npu.session.device import Device
from pytest_npu.session.loading import Plan, read_model
from pytest_npu.session.paths import located
from pytest_npu.stacks import compiler_of

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]
Command: TypeAlias = str | Sequence[object]

_LONGEST_WAIT = 10**9


def words_of(command: Command) -> list[str]:
    """A line is for the shell. The words of a list reach the program as they are."""
    given = [command] if isinstance(command, str | os.PathLike) else command
    if not isinstance(given, list | tuple) or not all(
        isinstance(word, str | os.PathLike | Real) for word in given
    ):
        raise UsageError(f"a command is a line of shell or a list of words, not {command!r}")
    words = [os.fsdecode(word) if isinstance(word, os.PathLike) else str(word) for word in given]
    if not words or not words[0].strip():
        raise UsageError("the command is empty")
    return ["/bin/sh", "-c", command] if isinstance(command, str) else words


def variables_of(env: Mapping[str, object] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise UsageError(f"env must be a dict, not {env!r}")
    for name in env or {}:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise UsageError(f"env: {name!r} is not the name of a variable")
    return {name: str(value) for name, value in (env or {}).items()}


def check_seconds(**durations: float | None) -> None:
    for name, value in durations.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 < value < _LONGEST_WAIT):
            raise UsageError(f"{name} must be more than 0 seconds, not {value!r}")


def paths_of(name: str, given: Paths, root: Path) -> list[Path]:
    several = isinstance(given, Iterable) and not isinstance(given, str | os.PathLike)
    paths = []
    for item in given if several else [given]:  # type: ignore[union-attr]
        if not isinstance(item, str | os.PathLike) or item == "":
            raise UsageError(f"{name} must be a list of paths, and has {item!r:.80}")
        paths.append(path := Path(located(item, root)))
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise UsageError(f"{name}: there is no file or folder {path}")
    return paths


def files_by_name(paths: Iterable[Path]) -> dict[str, Path]:
    """Each file by its path in the working folder. A folder brings all the files in it."""
    name2path: dict[str, Path] = {}
    for path in paths:
        name = os.path.basename(os.path.abspath(path))
        if not (first := name2path.setdefault(name, path)).samefile(path):
            raise UsageError(f"files: {first} and {path} would both be {name} on the board")
    return {
        str(name / file.relative_to(path)): file
        for name, path in name2path.items()
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if file.is_file()
    }


def declared_models(device: Device, models: Iterable[Path], files: Iterable[Path]) -> list[Plan]:
    """A plan for each of ``models``, and for each ``.tflite`` among ``files``."""
    paths = [*models, *(path for path in files if path.suffix.lower() == ".tflite")]
    given = [read_model(device, path) for path in {os.path.abspath(p): p for p in paths}.values()]
    return [plan_for(device, model, given) for model in given]


def plan_for(device: Device, model: Model, others: Iterable[Model] = ()) -> Plan:
    """A converted model's source lies beside it, or is among ``others`` under its usual name."""
    source = resolve_source(model)
    names = source_names(os.path.basename(model.name))
    for other in others:
        if source is None and os.path.basename(other.name) in names and not compiler_of(other):
            source = resolve_source(model, other)
    rows = (("model", model.name), ("board", device.info.label))
    return Plan(model, model, LoadOptions(), rows, source)


def is_a_source(plan: Plan, plans: Iterable[Plan]) -> bool:
    """Whether this model is the source of a converted one, and so need not run."""
    sources = (other.source for other in plans if compiler_of(other.model))
    return any(source and source.sha256 == plan.model.sha256 for source in sources)
