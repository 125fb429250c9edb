"""A dead NPU does not pass a test that ignores what it was told."""

from fixtures.project import by_name
from pytest_npu.report.record import RunRecord


def test_a_failed_result_must_be_looked_at(project):
    project.tests(
        """
        @pytest.fixture
        def npu(npu_interpreter): return npu_interpreter(MODEL)
        @pytest.fixture(scope="module")
        def kept(npu_session): return npu_session.interpreter(MODEL).compare()

        def test_failed_compare(npu): npu.compare()
        def test_failed_printed(npu): print(npu.compare())
        def test_failed_one_of_two(npu):
            first, second = npu.compare(), npu.compare(seed=1)
            assert not first.passed
        def test_failed_status(npu): assert npu.compare().status
        def test_failed_blame(npu): culprit = npu.blame()
        def test_failed_blame_asserted(npu): assert npu.blame() is None

        def test_passed_status(npu): assert npu.compare().status == "failed"
        def test_passed_truth(npu): assert not npu.compare()
        def test_passed_figure(npu): assert npu.compare().max_steps > 1
        def test_passed_raises(npu):
            with pytest.raises(AssertionError):
                npu.compare().require()
        def test_passed_blame(npu): assert npu.blame().reproducer.exists()
        def test_passed_blame_found(npu): assert npu.blame() is not None
        def test_passed_before_a_later_test_looks(kept): pass
        def test_passed_looking_later(kept): assert kept.status == "failed"
        """
    )
    result = project.run("--board=sim-imx95", "--npu-fault=zero-output")
    texts = by_name(result)
    for name in ("compare", "blame"):
        assert "never looked at this result" in texts[f"test_failed_{name}"]
    assert "parity-mismatch" in texts["test_failed_compare"]
    assert "warning: parity-mismatch: a test passed, though a comparison" in result.text
    assert "the test passed, though its parity check did not" in result.text


def test_a_result_that_passed_need_not_be(project):
    project.tests("def test_it(npu_interpreter): npu_interpreter(MODEL).compare()")
    assert project.run("--board=sim-imx95").ret == 0


def test_a_teardown_is_judged_too(project):
    project.tests(
        """
        CRASH = "remoteproc remoteproc0: crash detected in neutron-rproc: type watchdog"
        @pytest.fixture
        def afterwards(npu_interpreter):
            actions, npu = [], npu_interpreter(MODEL)
            yield actions.append
            actions[0](npu)
        @npu_fault("zero-output")
        def test_unread(afterwards): afterwards(lambda npu: npu.compare())
        def test_crash(afterwards, npu_board):
            afterwards(lambda _: npu_board.run(f"echo '{CRASH}' | tee /dev/kmsg"))
        def test_caveat(afterwards): afterwards(lambda npu: npu.assert_parity(max_steps=255))
        def test_healthy(afterwards): afterwards(lambda npu: npu.assert_parity())
        """
    )
    result = project.run("--board=sim-imx95", "--npu-report=run.json")
    assert list(result.outcomes.values()) == ["error", "error", "passed", "passed"]
    assert "never looked at this result" in result.texts["test_unread"]
    assert "remoteproc-crash" in result.texts["test_crash"]
    tests = {t.id.partition("::")[2]: t for t in RunRecord.load(project.path / "run.json").tests}
    assert "max_steps cannot fail" in tests["test_caveat"].caveats[0]
    assert tests["test_healthy"].caveats == ()
