"""A dead NPU does not pass a test that ignores what it was told."""

from fixtures.project import by_name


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


def test_a_result_that_passed_need_not_be(project):
    project.tests("def test_it(npu_interpreter): npu_interpreter(MODEL).compare()")
    assert project.run("--board=sim-imx95").ret == 0
