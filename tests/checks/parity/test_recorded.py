"""The inferences that a test makes itself."""

import numpy as np

from fixtures.parity import audited
from fixtures.sim import DIGITS


def test_one_inference_is_made_up_with_generated_inputs(load, digits):
    npu = load()
    result = audited(npu, lambda: npu.run(digits[0][:1]))
    assert (result.status, result.samples) == ("passed", 17)
    frozen = load(DIGITS, "frozen-output")
    assert audited(frozen, lambda: frozen.run(digits[0][:1])).status == "failed"


def test_with_no_inference_generated_inputs_are_checked(load):
    assert audited(load(DIGITS, "zero-output"), lambda: None).status == "failed"


def test_the_outputs_that_the_test_got_are_the_ones_judged(load, digits):
    npu = load()

    def work():
        list(npu.run_many(digits[0][:40, None]))

    assert audited(npu, work).samples == 40
    assert audited(npu, work, max_steps=0).status == "failed"
    npu = load(DIGITS, "one-in:31")
    assert "sample 30:" in audited(npu, work, inner=False).message


def test_state_follows_the_tests_resets(load, public_model):
    npu = load(public_model("mnist_lstm_int8"), board="sim-imx8mp")
    steps = np.random.default_rng(0).integers(-128, 0, (6, 1, 28, 28), np.int8)

    def work():
        list(npu.run_many(steps))
        npu.reset_all_variables()
        list(npu.run_many(steps))

    assert audited(npu, work).passed


def test_calls_of_signatures(load, public_model):
    npu = load(public_model("lyra_quantizer"))
    encode, decode = map(npu.get_signature_runner, ("encode", "decode"))

    def work():
        for frames in np.random.default_rng(0).normal(size=(3, 1, 1, 64)).astype(np.float32):
            codes = encode(input_frames=frames, num_quantizers=np.array(46, np.int32))
            decode(encoding_indices=codes["output_0"])

    result = audited(npu, work, repeats=4)
    assert result.passed
    assert {tensor.signature for tensor in result.tensors} == {"encode", "decode"}


def test_state_from_before_the_test_is_unknown_and_no_mismatch(load, public_model):
    npu = load(public_model("mnist_lstm_int8"), board="sim-imx8mp")
    step = np.full((1, 28, 28), 100, np.int8)
    npu.run(step)
    assert audited(npu, lambda: npu.run(step)).status == "inconclusive"


def test_a_limit_does_not_let_one_inference_hide_a_frozen_output(load, digits):
    npu = load()
    assert audited(npu, lambda: npu.run(digits[0][:1]), top_k=1).passed
    frozen = load(DIGITS, "frozen-output")
    assert audited(frozen, lambda: frozen.run(digits[0][:1]), top_k=1).status == "failed"


def test_an_inference_in_a_fixtures_teardown_is_no_error(project):
    project.tests(
        """
        @pytest.fixture
        def npu(npu_interpreter):
            yield (npu := npu_interpreter(MODEL))
            npu.run(*zeros(npu))

        @requires_parity
        def test_it(npu):
            npu.run(*zeros(npu))
        """
    )
    project.run("--board=sim-imx95").assert_outcomes(passed=1)


def test_a_resize_is_no_sign_of_life(load, digits):
    def work():
        npu.run(digits[0][:1])
        npu.resize_tensor_input(npu.get_input_details()[0]["index"], [2, 8, 8, 1])
        npu.allocate_tensors()
        npu.run(digits[0][:2])

    npu = load()
    assert audited(npu, work, top_k=1).passed
    npu = load(DIGITS, "frozen-output")
    assert audited(npu, work, top_k=1).status == "failed"


def test_a_markers_limit_is_for_its_own_inputs(project):
    project.tests(
        """
        import numpy as np
        ONE = np.load(MODEL.replace("int8.tflite", "samples.npz"))["x"][:1]

        @requires_parity(ONE, max_steps=4)
        def test_given(npu_interpreter):
            npu_interpreter(MODEL)

        @requires_parity(max_steps=4)
        def test_generated(npu_interpreter):
            npu_interpreter(MODEL)
        """
    )
    outcomes = project.run("--board=sim-imx95").outcomes
    assert outcomes == {"test_given": "passed", "test_generated": "failed"}
