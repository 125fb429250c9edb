"""The delegate, in the board's own runtime."""

import numpy as np
import pytest

from fixtures.sim import DIGITS, on_npu, sample, simulated
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import cut_operators

CPU = {"delegate": None, "kernels": "builtin"}


@pytest.fixture(scope="module")
def control():
    with simulated("sim-imx93") as control:
        yield control


@pytest.fixture(scope="module")
def load(control):
    with on_npu(control) as load:
        yield load


def one_operator(kind, dtype, shape=(-1, 1000)):
    graph = GraphBuilder()
    a, b = (graph.input(shape, dtype, scale=0.1) for _ in range(2))
    return graph.build(graph.op(kind, [a, b], name="result"))


def test_operators_that_only_choose_values_are_exact(load):
    npu = load(one_operator("MAXIMUM", "int8"))
    inputs = sample(npu)
    assert "1 nodes delegated out of 1" in npu.output
    assert np.array_equal(npu.run(*inputs)[0], np.maximum(*inputs))


def test_a_model_in_two_parts_rounds_as_the_whole_does(load):
    model = Model.load(DIGITS)
    last = len(model.subgraphs[0].operators) - 1
    whole = load(model)
    head, tail = (load(cut_operators(model, part)) for part in (range(last), [last]))
    inputs = sample(whole)
    assert np.array_equal(tail.run(*head.run(*inputs))[0], whole.run(*inputs)[0])


def test_resizing_keeps_the_partition(load):
    npu = load(one_operator("ADD", "int8"))
    for batch in (1, 7, 2):
        for detail in npu.get_input_details():
            npu.resize_tensor_input(detail["index"], [batch, 1000])
        npu.allocate_tensors()
        ones = np.ones((batch, 1000), np.int8)
        (result,) = npu.run(ones, ones)
        assert result.shape == (batch, 1000)
        assert 2 * batch < np.count_nonzero(result != 2) <= 3 * batch


def test_shapes_that_are_known_only_at_run_time(load):
    graph = GraphBuilder()
    data = graph.input((1, 6, 6, 4), "int8", scale=0.1)
    size = graph.input((4,), "int32")
    part = graph.op("SLICE", [data, graph.constant([0, 0, 0, 0]), size], shape=(1, -1, -1, 4))
    corner, rest = graph.constant([0, 1, 1, 0]), graph.constant([-1] * 4)
    crop = graph.op("SLICE", [part, corner, rest], shape=(1, -1, -1, 4))
    weights = graph.constant(np.ones((4, 3, 3, 4), np.int8), scale=0.02)
    bias = graph.constant(np.zeros(4, np.int32), scale=0.002)
    strides = {"stride_w": 1, "stride_h": 1, "dilation_w_factor": 1, "dilation_h_factor": 1}
    model = graph.build(graph.op("CONV_2D", [crop, weights, bias], **strides))
    npu, cpu = load(model), load(model, **CPU)
    assert "2 nodes delegated out of 3" in npu.output
    for side in (3, 6, 4):
        inputs = sample(npu, side)[0], np.array([1, side, side, 4], np.int32)
        got, exact = (each.run(*inputs)[0].astype(int) for each in (npu, cpu))
        assert got.shape == (1, side - 1, side - 1, 4)
        assert np.abs(got - exact).max() <= 1


@pytest.mark.parametrize("name", ["mnist_lstm_int8", "okay_nabu_v2"])
def test_state_is_carried_and_reset(load, public_model, name):
    npu = load(public_model(name))
    assert " 0 nodes delegated" not in npu.output.split("EthosuDelegate")[1]
    samples = [sample(npu, seed) for seed in range(30)]
    first = [npu.run(*inputs)[0].tolist() for inputs in samples]
    npu.reset_state()
    assert [npu.run(*inputs)[0].tolist() for inputs in samples] == first


def test_every_subgraph_is_offered(load, public_model):
    model = Model.load(public_model("multi_subgraphs_while"))
    assert load(model).output.count("nodes delegated") == len(model.subgraphs)


@pytest.mark.parametrize(
    ("board", "said", "partitions"),
    [
        ("sim-imx95", "NeutronDelegate delegate: 29 nodes delegated out of 31 nodes with 1 ", 1),
        ("sim-imx95-bsp6.12", "NeutronDelegate delegate: 0 nodes delegated out of 31 nodes", 0),
        ("sim-imx93", "EthosuDelegate: 31 nodes delegated out of 31 nodes with 1 ", 1),
        ("sim-imx8mp", "Vx delegate: allowed_cache_mode set to 0.", 1),
    ],
)
def test_each_board_divides_mobilenet_and_still_sees_a_parrot(
    public_model, shared, board, said, partitions
):
    from PIL import Image

    image = Image.open(shared("models/inputs/parrot.jpg")).resize((128, 128))
    with simulated(board) as control, on_npu(control) as load:
        npu = load(public_model("mobilenet_v1_0.25_128_quant"))
        assert npu.run(np.asarray(image)[None])[0].argmax() == 89
        assert said in npu.output
        assert ("nodes delegated" in npu.output) == (board != "sim-imx8mp")
        assert len(npu.nodes) == 31 + partitions


def test_vx_compiles_in_the_first_inference_and_counts_interrupts():
    with simulated("sim-imx8mp") as control, on_npu(control) as load:
        npu = load(DIGITS)
        for _ in range(3):
            npu.run(*sample(npu))
        assert npu.first_ms >= 60
        load(DIGITS, env={"USE_GPU_INFERENCE": "1"}).run(*sample(npu))
        rows = control.bring_up().run("cat /proc/interrupts").stdout.splitlines()[1:]
    label2count = {row.split()[-1]: int(row.split()[1]) for row in rows}
    assert (label2count["galcore:3d-1"], label2count["galcore:0"]) == (3, 1)
