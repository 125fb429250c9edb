"""The ways in which a healthy simulated NPU rounds."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.parity_arithmetic import errors
from fixtures.sim import DIGITS, YOLO, local_interpreter, sample, simulated
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.sim.hardware import NEUTRON_OPERATORS
from pytest_npu.sim.neutron_graph import convert

BUILTIN = {"experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}


@pytest.fixture(scope="module")
def control():
    with simulated("sim-imx93") as control:
        yield control


def result(interpreter, seed=0):
    interpreter.allocate_tensors()
    for detail, values in zip(
        interpreter.get_input_details(), sample(interpreter, seed), strict=True
    ):
        interpreter.set_tensor(detail["index"], values)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).astype(float)


def on_both(control, model, *faults, seed=0):
    control.set_faults(faults)
    cpu = Interpreter(model_content=model.data, **BUILTIN)
    return result(local_interpreter(control, model.data), seed), result(cpu, seed)


def adder(dtype):
    graph = GraphBuilder()
    inputs = [graph.input((50, 1000), dtype, scale=0.1) for _ in range(2)]
    return graph.build(graph.op("ADD", inputs))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize(
    ("faults", "share", "steps"),
    [
        ([], 0.003, {-1, 0, 1}),
        (["noise:0"], 0, {0}),
        (["noise:10"], 0.1, {-1, 0, 1}),
        (["noise:30"], 0.3, {-1, 0, 1}),
        (["noise-up:5"], 0.05, {0, 1}),
        (["noise-up:100"], 1, {1}),
    ],
)
def test_a_share_of_the_unsaturated_values_is_one_step_off(control, dtype, faults, share, steps):
    got, exact = on_both(control, adder(dtype), *faults)
    saturated = (exact == np.iinfo(dtype).min) | (exact == np.iinfo(dtype).max)
    error = (got - exact)[~saturated]
    assert saturated.sum() > 1000
    assert np.array_equal(got[saturated], exact[saturated])
    assert set(error) == steps
    assert np.mean(error != 0) == pytest.approx(share, rel=0.2)
    assert np.array_equal(on_both(control, adder(dtype), *faults)[0], got)


def test_the_default_noise_has_no_fixed_places(control):
    first, second = (np.not_equal(*on_both(control, adder("int8"), seed=n)) for n in (1, 2))
    assert (first & second).sum() < first.sum() / 10


@pytest.mark.parametrize("path", [DIGITS, YOLO])
def test_the_default_error_is_within_a_factor_of_two_of_xnnpacks(control, path):
    xnnpack, default, noisy = errors(control, Model.load(path), ["noise:10"])
    assert xnnpack / 2 <= default <= 2 * xnnpack
    assert noisy > default


QUANTIZED = {
    "ADD": lambda g, x: g.op(
        "ADD",
        [x, g.input((8,), "int8", scale=0.037)],
        fused_activation_function="RELU6",
    ),
    "AVERAGE_POOL_2D": lambda g, x: g.pool("AVERAGE_POOL_2D", x, 3, stride=2, padding="SAME"),
    "MEAN": lambda g, x: g.op("MEAN", [x, g.constant([-3])], shape=(1, 10, 8)),
    "SOFTMAX": lambda g, x: g.op(
        "SOFTMAX", [x], g.tensor(g.shape(x), "int8", scale=1 / 256, zero_point=-128), beta=0.5
    ),
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_operators_that_round_down_are_often_one_step_low(control, kind):
    graph = GraphBuilder()
    data = graph.input((1, 9, 10, 8), "int8", scale=0.05, zero_point=-9)
    model = graph.build(QUANTIZED[kind](graph, data))
    got, exact = on_both(control, model, "softmax-table" if kind == "SOFTMAX" else "round-down")
    assert set((got - exact).flat) == {-1, 0}
    assert np.mean(got - exact) < -0.1


def weights(*shape):
    return np.random.default_rng(0).normal(size=shape)


FLOAT = {
    "conv": lambda g, x: g.conv(x, weights(5, 3, 2, 32), weights(5), stride=2, activation="RELU"),
    "grouped": lambda g, x: g.conv(x, weights(6, 3, 3, 16), dilation=2, padding="VALID"),
    "depthwise": lambda g, x: g.conv(x, weights(1, 5, 5, 64), weights(64), depthwise=True),
    "dense": lambda g, x: g.dense(x, weights(7, 320), weights(7)),
}


@pytest.mark.parametrize("kind", FLOAT)
def test_fp16_kernels_err_a_little_and_an_fp16_accumulator_more(control, kind):
    graph = GraphBuilder()
    model = graph.build(FLOAT[kind](graph, graph.input((1, 9, 10, 32))))
    shares = []
    for fault in ("noise:10", "fp16:kernels", "fp16:accumulator"):
        got, exact = on_both(control, model, fault)
        shares.append(np.linalg.norm(got - exact) / np.linalg.norm(exact))
    on_cpu, kernels, accumulator = shares
    assert on_cpu < 1e-5 < kernels < 1e-3
    assert 1.5 * kernels < accumulator < 1e-2
    assert np.array_equal(got, got.astype(np.float16))
    got, _ = on_both(
        control, model, "fp16:kernels", "bad-op:" + model.subgraphs[0].tensors[-1].name
    )
    assert not got[..., 0].any()


def test_xnnpack_runs_converted_nodes_and_refuses_a_plain_model():
    graph = GraphBuilder()
    inputs = [graph.input((50, 1000), "int8", scale=scale) for scale in (0.1, 0.0371)]
    model = graph.build(graph.op("ADD", inputs))
    converted = convert(model, NEUTRON_OPERATORS, "").model
    with simulated("sim-imx95", "xnnpack") as control:
        got = result(local_interpreter(control, converted.data))
        assert np.array_equal(got, result(Interpreter(model_content=model.data)))
        with pytest.raises((RuntimeError, ValueError), match="--npu-convert"):
            local_interpreter(control, model.data)
