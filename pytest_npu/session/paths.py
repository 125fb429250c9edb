"""A test's relative paths start at the current folder, or failing that at the project's root."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_npu.checks.parity_options import FUNCTIONS, REFERENCES, imported

#: The parity options whose value may be a file.
PARITY_FILES = ("expected", "labels", "reference")


def located(value: Any, root: Path) -> Any:
    """The path under ``root`` if it is found only there. Any other value is left as it is."""
    is_path = isinstance(value, str | os.PathLike) and value != ""
    if is_path and not os.path.exists(value) and os.path.exists(root / value):
        return str(root / value) if isinstance(value, str) else root / value
    return value


def located_parity(arguments: Mapping[str, Any], root: Path) -> dict[str, Any]:
    """The keyword arguments of a comparison, with each file and function located."""
    found = dict(arguments)
    found |= {name: imported(found[name], root) for name in FUNCTIONS if name in found}
    for name in found.keys() & {"inputs", *PARITY_FILES}:
        value = found[name]
        if not (name == "reference" and isinstance(value, str) and value in REFERENCES):
            found[name] = _each(value, root, words=name == "labels" or "preprocess" in found)
    return found


def _each(data: Any, root: Path, *, words: bool) -> Any:
    """``data`` may list files. With ``words``, listed text that has no suffix is no path."""
    if type(data) not in (list, tuple):
        return located(data, root)
    return type(data)(
        item if words and isinstance(item, str) and not Path(item).suffix else located(item, root)
        for item in data
    )
