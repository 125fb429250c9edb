"""Starting pytest on the operator suite."""

from __future__ import annotations

from collections.abc import Sequence

import pytest

#: Pytest's statuses for bad usage and for an empty selection.
_BAD_USAGE = (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED)


def launch(options: Sequence[str]) -> int:
    """Run the suite with these options of pytest's, and return the command's exit status."""
    words = ["--pyargs", "pytest_npu.conformance.suite", "-p", "pytest_npu.conformance.plugin"]
    # This package is imported already, so pytest would warn that it cannot rewrite its asserts.
    words += ["--assert=plain", "--override-ini=python_functions=test"]
    status = pytest.main([*words, *options])
    return 2 if status in _BAD_USAGE else int(status)
