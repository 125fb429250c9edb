"""Each kind of model: converted, float, stateful, with several signatures, with decisions."""

import platform
import struct
import warnings

import numpy as np
import pytest

from fixtures.parity import bad_op, damaged, layers
from fixtures.sim import DIGITS, YOLO
from pytest_npu.checks.parity import compare
from pytest_npu.checks.parity.measure import boxes
from pytest_npu.checks.parity.values import adapt
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.quantize import quantize
from pytest_npu.sim import converter

CONVERTING = "sim-imx95-bsp6.12"
RNG = np.random.default_rng(0)


def small_cnn(tail=None, dtype="int8"):
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x = graph.conv(graph.input([1, 8, 8, 3]), rng.normal(size=(16, 3, 3, 3)), activation="RELU")
    x = graph.conv(x, rng.normal(size=(5, 1, 1, 16)), name="scores")
    model = graph.build(tail(graph, x) if tail else x)
    samples = [[x] for x in rng.uniform(-1, 1, (16, 1, 8, 8, 3))]
    return quantize(model, samples, dtype) if dtype else model


def convert(model, folder, *flags):
    (folder / "in.tflite").write_bytes(model.data)
    paths = ["--input", str(folder / "in.tflite"), "--output", str(folder / "made.tflite")]
    converter.main([*paths, "--target", "imx95", *flags])
    return folder / "made.tflite"


def test_a_converted_detector_with_padded_boundaries(load):
    model = Model.load(YOLO)
    result = load(YOLO, board=CONVERTING, convert=True).assert_parity()
    assert not result.findings
    fault = bad_op(model, layers(model)[3])
    assert load(YOLO, fault, board=CONVERTING, convert=True).compare().status == "failed"


def test_a_converter_that_turns_uint8_to_int8(load, tmp_path):
    source = small_cnn(dtype="uint8")
    flags = ("--convert-inputs-uint8-to-int8", "--convert-outputs-uint8-to-int8")
    npu = load(convert(source, tmp_path, *flags), board=CONVERTING, source=source)
    assert npu.get_input_details()[0]["dtype"] == np.int8
    assert npu.assert_parity().max_steps < 6
    pixels = RNG.integers(0, 256, (6, 8, 8, 3), np.uint8)
    shifted = (pixels ^ 0x80).view(np.int8)
    assert npu.assert_parity(pixels).inputs_id == npu.assert_parity(shifted).inputs_id


def test_a_padded_output_is_trimmed():
    graph = GraphBuilder()
    plain = graph.input([1, 3], "uint8", scale=0.5, zero_point=130)
    padded = graph.input([1, 4], "int8", scale=0.5, zero_point=2)
    plain, padded = (graph.build([plain]).subgraphs[0].tensors[n] for n in (plain, padded))
    assert adapt(np.array([[-128, 0, 5, 9]], np.int8), padded, plain).tolist() == [[0, 128, 133]]
    assert adapt(np.array([[0, 128, 133]], np.uint8), plain, padded).tolist() == [[-128, 0, 5, 2]]


def test_a_file_converted_from_damaged_weights(load, tmp_path):
    model = Model.load(DIGITS)
    made = convert(damaged(model, layers(model)[2]), tmp_path)
    assert load(made, board=CONVERTING, source=DIGITS).compare().status == "failed"


def test_a_converted_file_with_no_source_needs_stored_outputs(load, boards, digits, tmp_path):
    made, x = convert(Model.load(DIGITS), tmp_path), digits[0][:20]
    with boards("sim-imx95").cpu_interpreter(DIGITS) as cpu:
        expected = list(cpu.run_many(x[:, None]))
    npu = load(made, board=CONVERTING)
    assert npu.compare().status == "inconclusive"
    assert "source=" in npu.compare(x).message
    assert "not calibrated" in npu.assert_parity(x, expected=expected).message
    faulty = load(made, "bad-op:CONV_2D", board=CONVERTING)
    assert faulty.compare(x, expected=expected).status == "inconclusive"
    assert faulty.compare(x, expected=expected, max_steps=8).status == "failed"


def test_real_vela_output(load):
    pytest.importorskip("ethosu.vela")
    assert not load(board="sim-imx93", convert=True).assert_parity().findings
    assert not load(DIGITS, "bad-op:CONV_2D", board="sim-imx93", convert=True).compare().passed


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda y: y.astype(np.float16).astype(np.float32), "match"),
        (lambda y: y * 1.05, "is off by"),
        (lambda y: np.where(y == y.max(), np.nan, y), "holds NaN"),
        (lambda y: np.where(y == y.max(), np.inf, y), "is infinite"),
        (lambda y: y[..., :4], "has shape [1, 8, 8, 4], not [1, 8, 8, 5]"),
    ],
)
def test_a_float_model(fake, change, text):
    subject = fake(small_cnn(dtype=None), lambda outputs, _: [change(outputs[0])])
    assert text in compare(subject).message.splitlines()[0]


def test_infinity_where_the_reference_has_it_too(load):
    graph = GraphBuilder()
    x = graph.op("RELU", [graph.input([1, 32])])
    with warnings.catch_warnings(action="error"):
        assert load(graph.build(graph.op("LOG", [x]))).compare(RNG.normal(size=(8, 32))).passed


def test_generated_floats_avoid_a_range_that_gives_nan_but_given_ones_fail(load):
    graph = GraphBuilder()
    npu = load(graph.build(graph.op("SQRT", [graph.input([1, 8])])))
    assert npu.compare().passed
    assert "holds NaN, as does the reference" in npu.compare(RNG.normal(size=(4, 8))).message


def test_a_segmenter_is_judged_by_its_mask_and_the_scores_before_it(fake, load):
    def arg_max(graph, x):
        mask = graph.tensor([1, 8, 8], "int32", name="mask")
        return graph.op("ARG_MAX", [x, graph.constant(3)], mask, output_type=2)

    model = small_cnn(arg_max)
    result = load(model).assert_parity(task="mask")
    assert ("scores", "head") in [(tensor.name, tensor.role) for tensor in result.tensors]
    assert result.task["npu"] > 0.8
    shifted = fake(model, lambda outputs, _: [(outputs[0] + 1) % 5])
    assert "differs in" in compare(shifted).message.splitlines()[0]


def test_detections_are_put_in_the_references_order_and_blanked_past_the_count():
    corners = np.array([[[0, 0, 1, 1], [2, 2, 3, 3], [7, 7, 7, 7]]], np.float32)
    truth = {0: corners, 1: np.ones((1, 3)), 2: np.array([[0.9, 0.8, 5]]), 3: np.array([2.0])}
    got = truth | {0: corners[:, [1, 0, 2]], 2: np.array([[0.85, 0.84, -3]])}
    tidied = boxes.in_order(got, (0, 1, 2, 3), truth)
    assert tidied[0][0, :, 0].tolist() == [0, 2, 0]
    assert tidied[2].tolist() == [[0.84, 0.85, 0]]


def test_an_operator_that_the_reference_kernels_lack(load):
    graph, same_padding_stride_2 = GraphBuilder(), struct.pack("<5i", 1, 2, 2, 0, 0)
    constants = [graph.constant(RNG.normal(size=shape)) for shape in ((2, 2, 2, 3), (2,))]
    inputs, kind = [graph.input([1, 4, 4, 3]), *constants], "Convolution2DTransposeBias"
    model = graph.build(graph.op(kind, inputs, shape=[1, 8, 8, 2], custom=same_padding_stride_2))
    assert "optimised kernels" in load(model).assert_parity().reference


def test_an_input_with_no_elements(load):
    graph = GraphBuilder()
    parts = [graph.input([rows, 4]) for rows in (0, 2)]
    assert load(graph.build(graph.concatenate(parts, 0))).compare().passed


def test_indices_stay_inside_their_table(load):
    graph = GraphBuilder()
    table, rows = graph.constant(RNG.normal(size=(3, 4))), graph.input([6], "int32")
    assert load(graph.build(graph.op("GATHER", [table, rows], shape=[6, 4]))).compare().passed


def test_a_model_that_the_host_cannot_run_on_these_inputs_is_inconclusive(load):
    graph = GraphBuilder()
    table, rows = graph.constant(RNG.normal(size=(3, 4))), graph.input([2], "int32")
    npu = load(graph.build(graph.op("GATHER", [table, rows], shape=[2, 4])))
    result = npu.compare(np.array([[0, 1], [2, 99]]))
    assert result.status == "inconclusive"
    assert "the host cannot run the reference" in result.message


@pytest.mark.parametrize("name", ["mnist_lstm_int8", "okay_nabu_v2"])
def test_a_stateful_model_is_compared_from_a_reset_and_keeps_its_own_state(
    load, public_model, name
):
    used, fresh = (load(public_model(name), board="sim-imx8mp") for _ in range(2))
    steps = RNG.integers(-128, 128, (4, *used.get_input_details()[0]["shape"]), np.int8)
    for npu in (used, fresh):
        list(npu.run_many(steps[:3]))
    used.assert_parity(deep=True, samples=40, repeats=1)
    assert np.array_equal(used.run(steps[3]), fresh.run(steps[3]))
    assert not load(public_model(name), "frozen-output", board="sim-imx8mp").compare().passed


def test_every_signature_is_checked(load, public_model):
    npu = load(public_model("lyra_quantizer"))
    assert {t.signature for t in npu.assert_parity(samples=4, repeats=8).tensors} == {
        "encode",
        "decode",
    }
    inputs = {"input_frames": RNG.normal(size=(6, 1, 1, 64)), "num_quantizers": np.full(6, 46)}
    assert {
        t.signature for t in npu.assert_parity(inputs, signature="encode", repeats=0).tensors
    } == {"encode"}


def test_a_loop_on_a_scalar(load, public_model):
    assert load(public_model("multi_subgraphs_while")).compare(deep=True).passed


def test_inputs_of_changing_shapes(load, public_model):
    npu = load(public_model("dilated_conv_dynamic"))
    assert npu.assert_parity([RNG.random((n, 9, 3)) for n in (8, 12, 8)]).samples == 3
    assert npu.get_input_details()[0]["shape"].tolist() == [1, 1, 1, 3]


def test_a_detector_with_post_processing(load, public_model):
    npu = load(public_model("coco_ssd_mobilenet_v1_quant"))
    assert npu.assert_parity(samples=2, deep=True, task="boxes", repeats=6).task["reference"] == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on this division")
def test_a_reference_that_crashes_does_not_take_pytest(load):
    graph = GraphBuilder()
    npu = load(graph.build(graph.op("FLOOR_MOD", [graph.input([2], "int32") for _ in "ab"])))
    result = npu.compare([np.full(2, -(2**31), np.int32), np.full(2, -1, np.int32)])
    assert result.status == "inconclusive"
    assert "SIGFPE" in result.message
