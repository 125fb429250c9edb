"""``--npu-require-board`` fails a run that proved nothing."""

import pytest

from pytest_npu.report.record import RunRecord

REQUIRED = ("--npu-require-board", "--board", "sim-imx95")
TESTS = """
def test_plain(): pass
@pytest.mark.skipif(True, reason="no camera")
def test_skipped_before(npu_board): pass
@only_on("imx95")
def test_skipped_within(npu_board): pytest.skip("no model")
@pytest.mark.xfail(run=False)
def test_skipped_as_xfail(npu_board): pass
@only_on("imx93")
def test_elsewhere(npu_board): pass
@xfail_on("imx95")
def test_known(npu_board): assert 0
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_board_whose_tests_were_all_skipped_fails_the_run(project, workers):
    project.tests(TESTS)
    options = ("--board=sim-imx93", "--npu-report=run.json", "-k", "not known", "-n", workers)
    result = project.run(*REQUIRED, *options)
    assert (result.ret, RunRecord.load(project.path / "run.json").exit_status) == (1, 1)
    (said,) = [line for line in result.outlines if "--npu-require-board fails" in line]
    assert "needs sim-imx95 was skipped (3 tests)" in said
    assert "no camera" in said and "no model" in said


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ([*REQUIRED, "-k", "plain or elsewhere"], 0),
        ([*REQUIRED, "-k", "before or known"], 0),
        (["--board", "sim-imx95", "-k", "before"], 0),
        (["--npu-require-board", "-k", "plain or before"], 1),
    ],
    ids=["only_on", "an expected failure", "not required", "no board"],
)
def test_what_counts_as_skipping_everything(project, options, status):
    project.tests(TESTS)
    assert project.run(*options).ret == status


def test_a_module_that_skips_itself_counts_if_it_mentions_the_board(project):
    project.write("test_plain.py", "def test_plain(): pass")
    project.write("test_other.py", "import pytest; pytest.importorskip('absent')")
    assert project.run(*REQUIRED).ret == 0
    project.tests("pytest.importorskip('absent')\ndef test_it(npu_board): pass")
    result = project.run(*REQUIRED)
    assert (result.ret, "could not import 'absent'" in result.text) == (1, True)


def test_strict_fails_a_run_whose_npu_ran_no_model(project):
    project.tests("def test_it(npu_interpreter): npu_interpreter(MODEL)")
    result = project.run("--board=sim-imx95", "--npu-strict")
    assert (result.ret, "an NPU ran no model" in result.text) == (1, True)
