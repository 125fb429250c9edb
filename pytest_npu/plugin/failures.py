"""How a failure is shown: the user's line, our explanation, and the board's logs."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pluggy
import pytest

from pytest_npu.errors import NpuError
from pytest_npu.findings import Finding, describe
from pytest_npu.plugin import compat
from pytest_npu.text import printable

_OURS = Path(__file__).parents[1]
_PYTEST = (Path(pytest.__file__).parent.with_name("_pytest"), Path(pluggy.__file__).parent)
_TITLES = {"output": "Board output", "kernel": "New kernel lines", "console": "Serial console"}
_LINES = 60
FINDINGS_TITLE = "NPU findings"


def _is_explained(item: pytest.Item, call: pytest.CallInfo[None]) -> bool:
    ours = call.excinfo is not None and isinstance(call.excinfo.value, NpuError)
    return ours and not item.config.option.fulltrace


def _has_users_line(error: BaseException) -> bool:
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = next((file for file in reversed(files) if not file.is_relative_to(_OURS)), None)
    return not (last is None or any(map(last.is_relative_to, _PYTEST)))


def hide_our_frames(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if call.excinfo and _is_explained(item, call):
        # Showing pytest's frames takes 0.1 s a test, which adds up when the whole lab is down.
        shown = _has_users_line(call.excinfo.value)
        call.excinfo.traceback = call.excinfo.traceback.filter(
            lambda frame: shown and not Path(frame.path).is_relative_to(_OURS)
        )


def restyle(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
    """Show our error's message whole, with no traceback if none of the user's code is in it."""
    if not (call.excinfo and report.failed and _is_explained(item, call)):
        return
    error = call.excinfo.value
    text = printable("\n".join([str(error), *getattr(error, "__notes__", ())]))
    if not _has_users_line(error):
        report.longrepr = compat.failure_without_traceback(item, type(error).__name__, text)
    elif crash := compat.crash(report):
        crash.message = text


def sections(entry: Mapping[str, Any], shown: str) -> list[tuple[str, str]]:
    """The findings that the failure's own text lacks, and the logs."""
    findings = [Finding(**f) for f in entry["findings"] if f" {f['id']}" not in shown]
    found = [(FINDINGS_TITLE, describe("", (), findings))]
    for name, title in _TITLES.items():
        lines = entry["logs"][name].strip("\n").splitlines()
        if name == "console" and set(lines) <= set(entry["logs"]["kernel"].splitlines()):
            continue
        cut = [f"[{len(lines) - _LINES} earlier lines left out]"] if len(lines) > _LINES else []
        found.append((title, printable("\n".join([*cut, *lines[-_LINES:]]))))
    return [(title, text) for title, text in found if text]
