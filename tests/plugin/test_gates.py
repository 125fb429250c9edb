"""Every gate is seen to pass on a healthy board and to fail on a faulty one."""

import pytest

from fixtures.project import EXAMPLE, by_name

SIM = ("--board", "sim-imx95")
FAULT2FINDING = {
    "needs-conversion": "model-not-converted",
    "ioctl-mismatch": "driver-mismatch",
    "microcode-mismatch": "microcode-mismatch",
    "npu-timeout": "npu-timeout",
    "delegate-missing": "delegate-missing",
    "device-permission": "device-unavailable",
    "rejects:CONV_2D": "low-delegation",
    "frozen-output": "parity-mismatch",
    "zero-output": "parity-mismatch",
    "bad-op:CONV_2D": "parity-mismatch",
    "segfault": "runtime-crash",
    "remoteproc-crash": "remoteproc-crash",
    "kernel-panic": "kernel-panic",
}


@pytest.mark.parametrize("through", ["local", "ssh"])
def test_each_fault_is_red_with_its_cause_and_the_next_test_is_green(project, request, through):
    host = ["--npu-host", request.getfixturevalue("sshd").host] if through == "ssh" else []
    cases = ", ".join(f"pytest.param(0, marks=npu_fault({f!r}), id={f!r})" for f in FAULT2FINDING)
    project.tests(
        f"@pytest.mark.parametrize('_', [{cases}, pytest.param(0, id='healthy')])"
        + EXAMPLE.replace("remoteproc):", "remoteproc, _):")
    )
    result = project.run(*SIM, *host)
    assert result.outcomes.pop("test_model[healthy]") == "passed"
    assert (result.ret, set(result.outcomes.values())) == (1, {"failed"})
    for fault, finding in FAULT2FINDING.items():
        assert finding in result.texts[f"test_model[{fault}]"], fault
    assert "SIGSEGV" in result.texts["test_model[segfault]"]
    assert (
        "Invalid ioctl" in result.texts["test_model[ioctl-mismatch]"].partition("kernel lines")[2]
    )
    assert "Kernel panic" in result.texts["test_model[kernel-panic]"].partition("Serial console")[2]


def test_the_example_on_mobilenet(project, public_model):
    mobilenet = f"MODEL = {str(public_model('mobilenet_v1_0.25_128_quant'))!r}"
    stricter = EXAMPLE.replace("0.9", "0.95").replace("test_model", "test_stricter")
    project.tests(mobilenet + EXAMPLE + stricter)
    result = project.run(*SIM)
    assert result.outcomes == {"test_model": "passed", "test_stricter": "failed"}
    delegation = result.rows[0]["npu"]["models"][0]["delegation"]
    assert [delegation[key] for key in ("npu_ops", "total_ops", "partitions")] == [29, 31, 1]
    assert all(word in result.texts["test_stricter"] for word in ("RESHAPE", "SOFTMAX", "macs"))
    result.stdout.fnmatch_lines(["npu: sim-imx95 (SIMULATED)*", "npu: * is up: *BSP *kernel *"])


def test_requirements(project):
    project.tests(
        """
        @npu_fault("needs-conversion")
        def test_failed_on_the_cpu_with_no_marker(npu_interpreter): npu_interpreter(MODEL)

        @npu_fault("needs-conversion")
        @requires_delegation(min_ratio=0)
        def test_passed_on_the_cpu_when_allowed(npu_interpreter): npu_interpreter(MODEL)

        @npu_fault("ioctl-mismatch")
        @requires_delegation
        def test_failed_though_never_invoked(npu_interpreter): npu_interpreter(MODEL).close()

        @requires_delegation
        def test_passed_though_closed(npu_interpreter): npu_interpreter(MODEL).close()

        @requires_delegation()
        def test_failed_with_no_model(cpu_interpreter): cpu_interpreter(MODEL)

        @requires_latency(max_ms=5)
        def test_failed_with_no_fixture(): pass

        @requires_delegation(on_npu="SOFTMAX")
        def test_failed_for_one_operator(npu_interpreter): npu_interpreter(MODEL)

        @npu_fault("rejects:MAX_POOL_2D", "rejects:ADD")
        @requires_delegation(max_partitions=1)
        def test_failed_in_pieces(npu_interpreter): npu_interpreter(MODEL)

        @npu_fault("latency:20")
        @requires_latency(max_ms=10)
        def test_failed_when_slow(npu_interpreter): npu_interpreter(MODEL)

        @npu_fault("latency:20")
        @requires_latency(min_speedup=2)
        def test_failed_when_no_faster(npu_interpreter): npu_interpreter(MODEL)

        @requires_latency(max_ms=5000)
        def test_passed_in_time(npu_interpreter): npu_interpreter(MODEL)

        @npu_fault("zero-output")
        @requires_parity
        def test_failed_on_wrong_numbers(npu_interpreter):
            npu = npu_interpreter(MODEL)
            npu.run(*zeros(npu))

        @npu_fault("zero-output")
        def test_passed_proving_a_gate(npu_interpreter):
            with pytest.raises(AssertionError):
                npu_interpreter(MODEL).assert_parity()

        @requires_delegation(min_ratio=1)
        class TestCloser:
            def test_failed_by_its_class(self, npu_interpreter): npu_interpreter(MODEL)
            @requires_delegation(min_ratio=0.5)
            def test_passed_by_its_own(self, npu_interpreter): npu_interpreter(MODEL)
            @requires_delegation(max_partitions=9)
            def test_failed_by_what_is_left(self, npu_interpreter): npu_interpreter(MODEL)
            @pytest.mark.parametrize("_", [pytest.param(0, marks=requires_delegation(0.5))])
            @requires_delegation(min_ratio=0.99)
            def test_passed_by_its_parameter(self, npu_interpreter, _): npu_interpreter(MODEL)

        @only_on("imx93", "vx")
        def test_skipped_elsewhere(npu_board): assert 0
        @only_on("neutron")
        def test_passed_by_stack(npu_board): pass
        @xfail_on("imx95", reason="known")
        @requires_delegation(min_ratio=1)
        def test_xfailed_as_known(npu_interpreter): npu_interpreter(MODEL)
        @xfail_on("imx95", reason="known")
        def test_failed_by_a_wrong_path(npu_interpreter): npu_interpreter("absent.tflite")
        @xfail_on("sim-imx95", reason="known")
        def test_failed_by_passing(npu_interpreter): npu_interpreter(MODEL)
        """
    )
    texts = by_name(project.run(*SIM))
    assert texts["test_failed_on_the_cpu_with_no_marker"].startswith("E   NPU delegation is 0%")
    assert "ran no model" in texts["test_failed_with_no_model"]
    assert "too-slow" in texts["test_failed_when_slow"]
    assert "parity-mismatch" in texts["test_failed_on_wrong_numbers"]


def test_the_gpu_is_not_the_npu(project):
    project.tests(
        """
        def test_passed_on_the_npu(npu_interpreter, remoteproc):
            npu_interpreter(MODEL).assert_parity()
            remoteproc.assert_healthy()
            assert not remoteproc.present
        @npu_fault("gpu")
        def test_failed_with_no_npu_node(npu_interpreter): npu_interpreter(MODEL)
        def test_failed_by_the_variable(npu_interpreter):
            npu_interpreter(MODEL, env={"USE_GPU_INFERENCE": 1})
        """
    )
    texts = by_name(project.run("--board", "sim-imx8mp"))
    assert sum("gpu-not-npu" in text for text in texts.values()) == 2


def test_a_failure_that_the_application_swallows_is_no_pass(project):
    project.tests(
        """
        def swallow(npu):
            try:
                npu.run(*zeros(npu))
            except Exception:
                pass
        def test_failed_all_the_same(npu_interpreter): swallow(npu_interpreter(MODEL))
        def test_passed_when_forgiven(npu_interpreter, npu_board):
            npu_board.forgive()
            swallow(npu_interpreter(MODEL))
        @npu_fault("segfault")
        def test_passed_when_asked_for(npu_interpreter): swallow(npu_interpreter(MODEL))
        @npu_fault("segfault")
        @requires_delegation
        def test_failed_when_required(npu_interpreter): swallow(npu_interpreter(MODEL))
        """
    )
    texts = by_name(project.run(*SIM, "--npu-fault", "segfault"))
    assert "npu_board.forgive()" in texts["test_failed_all_the_same"]


def test_forgiving_waives_no_requirement(project):
    project.tests(
        """
        from pytest_npu import NpuError

        @pytest.fixture
        def crash(npu_interpreter, npu_board, _npu_kind):
            def crash(then):
                npu_board.forgive()
                npu = npu_interpreter(MODEL)
                _npu_kind.control.set_faults(["segfault"])
                with pytest.raises(NpuError):
                    npu.run(*zeros(npu))
                _npu_kind.control.set_faults(then)
            yield crash
            _npu_kind.control.set_faults([])

        @requires_delegation(min_ratio=0.9)
        @requires_parity
        @requires_latency(max_ms=5000)
        def test_passed_once_the_board_has_recovered(crash): crash([])
        @requires_delegation(min_ratio=1)
        def test_failed_on_its_share(crash): crash([])
        @requires_delegation
        def test_failed_with_no_inference(crash): crash(["segfault"])
        @requires_parity
        def test_failed_on_wrong_numbers(crash): crash(["zero-output"])
        @requires_latency(max_ms=10)
        def test_failed_when_slow(crash): crash(["latency:20"])
        @npu_fault("kernel-panic")
        @requires_delegation
        def test_failed_on_a_dead_board(npu_interpreter, npu_board):
            npu_board.forgive()
            npu = npu_interpreter(MODEL)
            with pytest.raises(NpuError):
                npu.run(*zeros(npu))
        @requires_delegation
        def test_failed_with_no_model(npu_board): npu_board.forgive()
        @npu_fault("delegate-missing")
        @requires_delegation
        def test_failed_with_no_load(npu_interpreter, npu_board):
            npu_board.forgive()
            with pytest.raises(NpuError):
                npu_interpreter(MODEL)
        """
    )
    texts = by_name(project.run(*SIM))
    for name, words in {
        "on_its_share": ["low-delegation"],
        "with_no_inference": ["runtime-crash", "does not waive"],
        "on_wrong_numbers": ["parity-mismatch"],
        "when_slow": ["too-slow"],
        "on_a_dead_board": ["kernel-panic", "does not waive"],
        "with_no_model": ["ran no model"],
        "with_no_load": ["delegate-missing", "does not waive"],
    }.items():
        assert [word for word in words if word not in texts[f"test_failed_{name}"]] == [], name


def test_a_marker_that_comes_too_late_is_no_pass(project):
    project.tests(
        """
        @pytest.fixture
        def strict(request): request.applymarker(requires_delegation(min_ratio=1))
        def test_failed_by_a_fixture(strict, npu_interpreter): npu_interpreter(MODEL)
        def test_failed_with_no_board(request): request.applymarker(requires_parity)
        def test_passed_with_anothers(request, npu_board): request.applymarker("filterwarnings")
        """
    )
    texts = by_name(project.run(*SIM))
    assert "requires_delegation was added after the test" in texts["test_failed_by_a_fixture"]


def test_a_model_that_outlives_its_test(project):
    project.tests(
        """
        @pytest.fixture(scope="module")
        def npu(npu_session): return npu_session.interpreter(MODEL)

        def test_passed_first(npu): npu.run(*zeros(npu))
        @requires_delegation(min_ratio=1)
        def test_failed_though_only_given(npu): pass
        @npu_fault("zero-output")
        @requires_parity
        def test_failed_on_wrong_numbers(npu): npu.run(*zeros(npu))
        @npu_fault("segfault")
        def test_failed_by_a_crash(npu): npu.run(*zeros(npu))
        @requires_parity
        def test_passed_after_the_crash(npu): npu.run(*zeros(npu))
        @npu_fault("kernel-panic")
        def test_failed_by_a_panic(npu): npu.run(*zeros(npu))
        def test_passed_after_the_panic(npu): npu.assert_parity()
        def test_passed_across_a_power_cycle(npu, npu_board):
            boot = npu_board.run("cat /proc/sys/kernel/random/boot_id", check=True).stdout
            npu_board.power_cycle()
            assert npu_board.run("cat /proc/sys/kernel/random/boot_id").stdout != boot
            npu.assert_parity()
        """
    )
    assert len(by_name(project.run(*SIM))) == 8


def test_converting_is_asked_for_and_blame_follows_a_mismatch(project):
    project.tests(EXAMPLE)
    board = ("--board", "sim-imx95-bsp6.12")
    assert "model-not-converted" in project.run(*board).texts["test_model"]
    converted = project.run(*board, "--npu-convert")
    assert converted.outcomes == {"test_model": "passed"}
    assert converted.rows[0]["npu"]["models"][0]["ran"]["name"].endswith("_neutron.tflite")
    blamed = project.run(
        *board, "--npu-convert", "--npu-blame", "--npu-fault=bad-op:FULLY_CONNECTED"
    )
    assert blamed.rows[0]["npu"]["models"][0]["blame"]["name"] == "FULLY_CONNECTED"


def test_a_wrong_target_stops_before_loading(project, public_model):
    project.tests(f"MODEL = {str(public_model('ds_cnn_s_neutron_mcxn'))!r}{EXAMPLE}")
    text = project.run("--board", "sim-imx95-bsp6.12").texts["test_model"]
    assert "The model was not loaded" in text
    assert "wrong-target" in text
