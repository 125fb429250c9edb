"""Finding the operator behind a parity failure, and writing a reproducer for its vendor."""

from pytest_npu.checks.blame.result import Blame
from pytest_npu.checks.blame.search import blame_for, compare_and_blame

__all__ = ["Blame", "blame_for", "compare_and_blame"]
