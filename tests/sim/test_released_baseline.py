"""A baseline that the last release stored on a simulated board passes on today's.

``released/baseline.json`` is what commit d46948b wrote for ``TESTS``, with ``BOARDS`` and
``--npu-baseline baseline.json --npu-update-baseline``.
"""

import shutil
from pathlib import Path

from fixtures.project import Project
from fixtures.sim import DIGITS

BOARDS = ("--board", "sim-imx95", "--board", "sim-imx8mp")
TESTS = """
import pytest

def test_default(npu_interpreter):
    npu_interpreter("digits.tflite").assert_parity()

def test_deep(npu_interpreter):
    npu_interpreter("digits.tflite").assert_parity(deep=True)

def test_converted(npu_interpreter):
    npu_interpreter("digits.tflite", convert=True).assert_parity()

def test_own_limit(npu_interpreter):
    npu_interpreter("digits.tflite").assert_parity(max_steps=100)
"""


def test_it_passes_on_a_healthy_board_and_still_catches_a_regression(pytester):
    project = Project(pytester)
    project.write("test_it.py", TESTS)
    shutil.copy(DIGITS, project.path / "digits.tflite")
    shutil.copy(Path(__file__).parent / "released" / "baseline.json", project.path)
    result = project.run(*BOARDS, "--npu-baseline", "baseline.json")
    result.assert_outcomes(passed=8)
    assert result.ret == 0
    worse = ("--npu-fault", "rejects:ADD", "-k", "own_limit")
    project.run(*BOARDS, "--npu-baseline", "baseline.json", *worse).assert_outcomes(failed=2)
