"""Finding ``[tool.pytest-npu]``, and the places where it would silently do nothing."""

from __future__ import annotations

import os
import re
import tomllib
from pathlib import Path

from pytest_npu.errors import UsageError
from pytest_npu.files import MIB, read_text

NAME, TABLE = "pyproject.toml", "pytest-npu"
#: The header of a table that was meant to be ours, however it is spelt.
_HEADER = re.compile(
    r"""^[ \t]*\[ *((?:tool[.:])?["']?(?:pytest[-_.:])?npu["']?) *[].]""",
    re.MULTILINE | re.IGNORECASE,
)
_MENTION = re.compile(r"(?<![a-z])npu(?![a-z])", re.IGNORECASE)


def _text(file: Path) -> str:
    return read_text(file, "settings file", 16 * MIB) if os.path.isfile(file) else ""


def read_table(file: Path) -> object:
    """Our table in this file, or ``None`` if the file or the table is missing."""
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
    """Raise ``UsageError`` if our table is in pytest's ini file, where it is not read."""
    if ini and ini.name != NAME and (header := _HEADER.search(_text(ini))):
        raise UsageError(f"{ini}: [{header[1]}] is not read; write [tool.{TABLE}] in {NAME}")


def nearest(folder: Path) -> Path | None:
    """The first file from ``folder`` upwards that has the table."""
    files = (each / NAME for each in (folder, *folder.parents))
    # Other projects' files are not parsed, since an error in one is no concern of this run.
    ours = (f for f in files if os.access(f, os.R_OK) and _MENTION.search(_text(f)))
    return next((file for file in ours if read_table(file) is not None), None)
