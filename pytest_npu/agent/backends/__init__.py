"""One module for each runtime. This file imports no numpy, so it can report that as missing."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

_RUNTIMES = (
    "tflite_runtime.interpreter",
    "ai_edge_litert.interpreter",
    "tensorflow.lite.python.interpreter",
)


def import_runtime() -> tuple[Any, str]:
    """The first runtime that works, with its name and version; or None, and why not."""
    problems = []
    wanted = os.environ.get("PYTEST_NPU_RUNTIME", "")
    for name in [name for name in _RUNTIMES if name.startswith(wanted)] or [wanted]:
        package = name.partition(".")[0]
        try:
            module = importlib.import_module(name)
            importlib.import_module("numpy")
        except Exception as error:
            problems.append(f"{package}: {type(error).__name__}: {error}")
        else:
            return module, f"{package} {getattr(sys.modules[package], '__version__', '')}".strip()
    return None, "\n".join(problems)
