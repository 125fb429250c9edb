"""Converted models: the stand-in's on Neutron, and real Vela's on Ethos-U."""

import subprocess
import sys

import numpy as np
import pytest

from fixtures.sim import DIGITS, YOLO, on_npu, sample, simulated
from pytest_npu.board.catalog import load_profile
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import repair
from pytest_npu.model.tflite.quantize import quantize
from pytest_npu.sim import converter
from pytest_npu.stacks.convert import convert as convert_for
from pytest_npu.stacks.ethos_u import EthosU

TO_INT8 = ("--convert-inputs-uint8-to-int8", "--convert-outputs-uint8-to-int8")


@pytest.fixture(scope="module")
def board():
    """BSP 6.6 takes plain and converted models alike, so one is the other's reference."""
    with simulated("sim-imx95") as control, on_npu(control) as load:
        yield control, load


@pytest.fixture
def convert(tmp_path):
    def run(model, *flags):
        source, output = tmp_path / "in.tflite", tmp_path / "out.tflite"
        source.write_bytes(Model.load(model).data)
        words = [f"--input={source}", f"--output={output}", "--target", "imx95", *flags]
        assert converter.main(words) == 0
        return Model.load(output)

    return run


def names(model):
    return [op.name for op in model.subgraphs[0].operators]


def dense(inputs, outputs, dtype):
    rng, graph = np.random.default_rng(0), GraphBuilder()
    result = graph.dense(graph.input((1, inputs)), rng.normal(size=(outputs, inputs)))
    return quantize(graph.build(result), [[rng.normal(size=(1, inputs))]], dtype)


def test_mobilenet_gets_the_real_layout_and_statistics(convert, public_model, capsys):
    model = convert(public_model("mobilenet_v1_0.25_128_quant"))
    assert names(model) == ["NeutronGraph", "SLICE", "RESHAPE", "SOFTMAX"]
    graph = model.subgraphs[0]
    node = graph.operators[0]
    _, microcode, weights, kernels, result, scratch = (
        graph.tensors[n] for n in node.inputs + node.outputs
    )
    assert [t.name for t in (microcode, weights, kernels, scratch)] == [
        f"Neutron{part}" for part in ("Microcode", "Weights", "Kernels", "Scratch")
    ]
    assert result.name.endswith("/pad") and result.shape[-1] == 1008
    assert bytes(microcode.data[:4]) == b"nMCd"
    stamp = int.from_bytes(microcode.data[4:8], "little")
    assert model.description.endswith(f"+0X{stamp:08x}\nTarget: imx95")
    assert node.custom_options.startswith(b"subgraph\0\x0csubgraph_029")
    said = capsys.readouterr().out
    assert "  Number of operators after import    = 31\n" in said
    assert "  Operator conversion ratio           = 29 / 32 = 0.90625\n" in said


@pytest.mark.parametrize("faults", [[], ["bad-op:CONV_2D"]], ids=["healthy", "bad-op"])
@pytest.mark.parametrize("source", [DIGITS, YOLO], ids=["digits", "yolo"])
def test_converting_changes_no_result(board, convert, source, faults):
    control, load = board
    plain, converted = load(source), load(convert(source))
    inputs = sample(plain)
    healthy = plain.run(*inputs)[0]
    control.set_faults(faults)
    try:
        expected, got = plain.run(*inputs)[0], converted.run(*inputs)[0]
    finally:
        control.set_faults([])
    assert np.array_equal(got, expected)
    assert np.array_equal(got, healthy) == (not faults)


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ((32, 16), ["NeutronGraph"]),
        ((20, 18), ["QUANTIZE", "PAD", "NeutronGraph", "SLICE", "QUANTIZE"]),
    ],
)
def test_uint8_turns_to_int8_with_and_without_padding(board, convert, channels, expected):
    source = dense(*channels, "uint8")
    model = convert(source, *TO_INT8)
    assert names(model) == expected
    plain, converted = board[1](source), board[1](model)
    (values,) = sample(plain)
    (got,) = converted.run((values.astype(int) - 128).astype(np.int8))
    assert got.dtype == np.int8
    assert np.array_equal(got.astype(int) + 128, plain.run(values)[0])


def test_a_stateful_model_keeps_its_order(board, convert, public_model):
    source = public_model("okay_nabu_v2")
    plain, converted = board[1](source), board[1](convert(source))
    for seed in range(20):
        inputs = sample(plain, seed)
        assert np.array_equal(converted.run(*inputs)[0], plain.run(*inputs)[0])


def test_the_boards_rejects_reach_the_converter(convert):
    with simulated("sim-imx95-bsp6.12", "rejects:FULLY_CONNECTED") as control:
        profile = load_profile("sim-imx95-bsp6.12")
        converted = convert_for(Model.load(DIGITS), control.stack, profile, None).model
        assert "FULLY_CONNECTED" in names(converted)
    assert "FULLY_CONNECTED" not in names(convert(DIGITS))


def test_a_converted_node_cannot_be_resized(board, convert):
    npu = board[1](convert(DIGITS))
    npu.resize_tensor_input(npu.get_input_details()[0]["index"], [2, 8, 8, 1])
    with pytest.raises(RuntimeError, match=r"compiled for an input of shape \[1, 8, 8, 1\]"):
        npu.allocate_tensors()


def test_real_microcode_is_refused_with_the_reason(board, public_model):
    npu = board[1](public_model("ds_cnn_s_neutron_mcxn"))
    assert "microcode version mismatch! 0x1c933f1b" in npu.output
    with pytest.raises(RuntimeError, match="cannot run real microcode"):
        npu.run(*sample(npu))


def test_bad_input_gets_one_line(convert, tmp_path):
    (tmp_path / "twice.tflite").write_bytes(convert(DIGITS).data)
    command = [sys.executable, "-m", converter.__name__, "--input", tmp_path / "twice.tflite"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"ERROR: model {command[-1]} is converted already\n"


def test_real_vela_output_runs_once_its_source_is_known():
    pytest.importorskip("ethosu.vela")
    source = Model.load(DIGITS)
    model = convert_for(source, EthosU(), load_profile("sim-imx93"), None).model
    assert names(model) == ["ethos-u"]
    with simulated("sim-imx93") as control, on_npu(control) as load:
        plain = load(source)
        inputs = sample(plain)
        with pytest.raises(RuntimeError, match="pass that as source="):
            load(model).run(*inputs)
        control.stack.install(None, model, source)
        assert np.array_equal(load(model).run(*inputs)[0], plain.run(*inputs)[0])


def test_vela_output_carries_and_resets_its_state(public_model):
    pytest.importorskip("ethosu.vela")
    source = Model.load(public_model("mnist_lstm_int8"))
    model = convert_for(source, EthosU(), load_profile("sim-imx93"), None).model
    with simulated("sim-imx93") as control, on_npu(control) as load:
        control.stack.install(None, model, source)
        plain, converted = load(source), load(model)
        samples = [sample(plain, seed) for seed in range(4)]
        expected = [plain.run(*inputs)[0].tolist() for inputs in samples]
        for _ in range(2):
            assert [converted.run(*inputs)[0].tolist() for inputs in samples] == expected
            converted.reset_all_variables()


def test_vela_output_for_another_npu_fails_as_the_firmware_does(public_model):
    with simulated("sim-imx93") as control, on_npu(control) as load:
        npu = load(repair(Model.load(public_model("person_detect_vela"))))
        with pytest.raises(RuntimeError, match="Failed to invoke ethos_u op"):
            npu.run(*sample(npu))
        assert "E: NPU config mismatch" in control.console()
