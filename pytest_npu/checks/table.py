"""The table of checks. Every pytest run reads it, so each check's module loads on first use.

A check named ``x`` lives in ``checks/gates/x.py``. It gives the marker ``requires_x``, and the test
``x`` and its keys in ``pyproject.toml`` for ``--npu-models``.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_npu.checks.gates import Check

#: Each check with what ``pytest --markers`` says of it, in the order in which they are judged.
CHECKS = {
    "delegation": "(min_ratio=None, by='ops', max_partitions=None, on_npu=()): "
    "The NPU must take this much of each model, and run it.",
    "parity": "(inputs=None, **options): Every inference must match the CPU.",
    "latency": "(max_ms=None, min_speedup=None): The median inference must be this fast.",
}


def marker_of(name: str) -> str:
    return f"requires_{name}"


def get_check(name: str) -> Check[Any]:
    check: Check[Any] = importlib.import_module(f"pytest_npu.checks.gates.{name}").CHECK
    return check
