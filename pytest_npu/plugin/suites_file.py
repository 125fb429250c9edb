"""Finding ``[tool.pytest-npu]``, and the places where it would silently do nothing."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from pytest_npu.errors import UsageError
from pytest_npu.files import MIB, read_text

NAME, TABLE = "pyproject.toml", "pytest-npu"
#: The header of a table that was meant to be ours, however it is spelt.
_HEADER = re.compile(
    r"""^[ \t]*\[ *((?:tool[.:])?["']?(?:pytest[-_.:])?npu["']?) *[].]""",
    re.MULTILINE | re.IGNORECASE,
)


def nearest(folder: Path) -> Path | None:
    return next(filter(os.path.isfile, (each / NAME for each in (folder, *folder.parents))), None)


def _text(file: Path) -> str:
    return read_text(file, "settings file", 16 * MIB) if os.path.isfile(file) else ""


def read_table(file: Path) -> object:
    """``None`` if there is no such file, or it has no such table."""
    try:
        whole = tomllib.loads(_text(file))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}") from None
    found = None
    for path in ((), ("tool",), ("tool", "pytest")):
        tables: object = whole
        for step in path:
            tables = tables.get(step) if isinstance(tables, dict) else None
        for name, table in tables.items() if isinstance(tables, dict) else ():
            if (*path, name) == ("tool", TABLE):
                found = table
            elif name.lower().replace("_", "-").strip() in (TABLE, "npu"):
                raise UsageError(f"{file}: write [tool.{TABLE}], not [{'.'.join((*path, name))}]")
    return found


def refuse_table_in(ini: Path | None) -> None:
    """Pytest's own file is the first place where people would try it."""
    if ini and ini.name != NAME and (header := _HEADER.search(_text(ini))):
        raise UsageError(f"{ini}: [{header[1]}] is not read; write [tool.{TABLE}] in {NAME}")


def passed_over(models: Iterable[Path], origin: Path | None) -> list[Path]:
    """The files nearest to these models that have a table, other than the one that is read."""
    files = {nearest(folder) for folder in {model.parent for model in models}}
    others = (file for file in files if file and file != origin and os.access(file, os.R_OK))
    return sorted(file for file in others if _HEADER.search(_text(file)))
