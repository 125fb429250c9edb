"""Which report a path asks for, and writing it."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from pytest_npu.errors import UsageError
from pytest_npu.files import write_atomically
from pytest_npu.report import markdown
from pytest_npu.report.record import RunRecord


def _html(run: RunRecord) -> bytes:
    # Jinja takes long to import, and most runs write no HTML.
    from pytest_npu.report import html

    return html.render(run).encode()


_RENDERERS: dict[str, Callable[[RunRecord], bytes]] = {
    ".json": RunRecord.to_json,
    ".html": _html,
    ".md": lambda run: markdown.render(run).encode(),
}


def check_report_path(path: Path) -> None:
    """Refuse a path at the start, rather than fail to write it when the tests are over."""
    if path.suffix.lower() not in _RENDERERS:
        raise UsageError(f"report {path} must end in one of {', '.join(_RENDERERS)}")
    check_writable(path, "report")


def check_writable(path: Path, what: str) -> None:
    if os.path.isdir(path):
        raise UsageError(f"{what} {path} is a folder, not a file")
    folder = next(parent for parent in path.resolve().parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write {what} {path}: {folder} is not a writable folder")


def write_report(run: RunRecord, path: Path) -> None:
    write_atomically(path, _RENDERERS[path.suffix.lower()](run))


def append_step_summary(run: RunRecord, path: Path) -> None:
    with open(path, "ab") as file:
        file.write(b"\n" + _RENDERERS[".md"](run))
