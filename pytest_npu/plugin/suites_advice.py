"""Rewording advice for ``--npu-models``, where ``inner=False`` is ``parity.inner = false``."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_npu.checks.parity_options import ParityOptions, Tolerance
from pytest_npu.errors import CheckFailed, NpuError
from pytest_npu.findings import describe
from pytest_npu.plugin.failures import FINDINGS_TITLE
from pytest_npu.plugin.suites_file import NAME, TABLE
from pytest_npu.plugin.suites_settings import ModelSettings

_ARGUMENT2KEY = {
    **{name: f"parity.{name}" for name in ParityOptions.model_fields | Tolerance.model_fields},
    **{name: name for name in ModelSettings.model_fields},
}
_VALUE = r"""True|False|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|'[^']*'|"[^"]*"|\{(?:[^{}]|\{[^{}]*\})*\}"""
_ARGUMENT = re.compile(rf"(\bpass `?)?(?<![\w./=-])({'|'.join(_ARGUMENT2KEY)})=({_VALUE})?")
_CALLS = {
    r"\bassert_parity\(\)|\bcompare\(\)": "the parity check",
    r"@?\brequires_(delegation|parity|latency)\b(?:\(\))?": r"the \1 check",
    r"\bcall blame\(\), or ": "",
}
#: The rows of a message, with their further lines, that quote a board or name a file.
_QUOTED = re.compile(r"(^  (?:seen|said|output|model|replay) .*(?:\n {11}.*)*)", re.MULTILINE)
#: The fields of a test's record that may hold advice.
_ADVICE = ("cause", "remedy", "caveats", "message")


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{_toml(str(key))} = {_toml(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=False)


def _setting(match: re.Match[str]) -> str:
    verb, argument, value = match.groups("")
    key = verb.replace("pass", "set") + _ARGUMENT2KEY[argument]
    try:
        return f"{key} = {_toml(ast.literal_eval(value))}" if value else key
    except (ValueError, SyntaxError, TypeError):  # A sketch of a value, such as {...}.
        return f"{key} = {value}"


def reword(text: str) -> str:
    parts = _QUOTED.split(text)
    for n in range(0, len(parts), 2):
        parts[n] = _ARGUMENT.sub(_setting, parts[n])
        for call, words in _CALLS.items():
            parts[n] = re.sub(call, words, parts[n])
    return "".join(parts)


def advise(error: NpuError, model: Path, thresholds: Sequence[str]) -> None:
    """Reword a failure, and add a row that says where to set the keys that concern it."""
    unquoted = _QUOTED.sub("", str(error))
    advised = [_ARGUMENT2KEY[match[2]] for match in _ARGUMENT.finditer(unquoted)]
    keys = dict.fromkeys([*(thresholds if isinstance(error, CheckFailed) else ()), *advised])
    names = ", ".join(dict.fromkeys(key.partition(".")[0] for key in keys))
    where = f"{names} under [tool.{TABLE}.models.{_toml(model.name)}] in {NAME}"
    row = [describe("", [("settings", where)])] if keys else []
    error.args = ("\n".join([reword(str(error)), *row]),)


def reword_record(report: pytest.TestReport) -> None:
    """Reword the findings and caveats of a report, whether its test passed or not."""
    if entry := getattr(report, "npu", None):
        entry.update(_reworded(entry, is_advice=False))
    report.sections = [
        (title, reword(text) if title == FINDINGS_TITLE else text)
        for title, text in report.sections
    ]


def _reworded(value: Any, is_advice: bool) -> Any:
    if isinstance(value, dict):
        return {key: _reworded(item, key in _ADVICE) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_reworded(item, is_advice) for item in value]
    return reword(value) if is_advice and isinstance(value, str) else value
