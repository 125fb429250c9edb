import numpy as np
import pytest

from pytest_npu.errors import UsageError
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import expose
from pytest_npu.model.tflite.probe import probe_model, random_weights
from pytest_npu.model.tflite.quantize import quantize


def small_network():
    random, graph = np.random.RandomState(1), GraphBuilder()
    image = graph.input((1, 9, 9, 3), name="image")
    weights, bias = random_weights(random, 4, 3, 3, 3), random.normal(size=4)
    x = graph.conv(image, weights, bias, dilation=2, padding="VALID")
    weights = random_weights(random, 1, 3, 3, 8, fan_in=9)
    x = graph.conv(x, weights, depthwise=True, stride=2, activation="RELU")
    x = graph.concatenate([graph.op("LOGISTIC", [x]), x], 3)
    x = graph.reshape(graph.pool("AVERAGE_POOL_2D", x, 2, stride=1), (1, 64))
    return graph.build(graph.dense(x, random_weights(random, 20, 64), name="out"))


def test_a_built_model_computes_what_numpy_does(run):
    graph = GraphBuilder()
    weights, bias = np.arange(6.0).reshape(2, 3) - 4, [1.0, 2.0]
    model = graph.build(graph.dense(graph.input((2, 3)), weights, bias, activation="RELU"))
    x = np.array([[-1, 0, 2], [3, 1, 1]], np.float32)
    np.testing.assert_allclose(run(model, [x])[0], np.maximum(x @ weights.T + bias, 0))


def test_layers_state_the_shapes_that_the_runtime_finds(run, noise):
    model = small_network()
    graph = model.subgraphs[0]
    wide = expose(model, [op.outputs[0] for op in graph.operators])
    stated = [graph.tensors[index].shape for index in wide.subgraphs[0].outputs]
    assert [output.shape for output in run(wide, noise(model))] == stated


def test_custom_operators_and_dynamic_shapes():
    graph = GraphBuilder()
    model = graph.build(graph.op("Mine", [graph.input((-1, 4), "int16")], custom=b"\x01\x02"))
    (op,), tensor = model.subgraphs[0].operators, model.subgraphs[0].tensors[0]
    assert (op.name, op.is_custom, op.custom_options) == ("Mine", True, b"\x01\x02")
    assert (tensor.shape, tensor.shape_signature, tensor.type_name) == ((1, 4), (-1, 4), "INT16")


def test_a_misspelt_operator_or_option_gets_a_suggestion():
    graph = GraphBuilder()
    x = graph.input([1])
    with pytest.raises(UsageError, match="Did you mean 'CONV_2D'"):
        graph.op("CONV2D", [x])
    with pytest.raises(UsageError, match="Did you mean 'beta'"):
        graph.op("SOFTMAX", [x], betta=1)


@pytest.mark.parametrize(
    ("dtype", "per_channel", "scales"), [("int8", True, 4), ("int8", False, 1), ("uint8", True, 1)]
)
def test_a_quantized_model_stays_close_to_its_source(run, noise, dtype, per_channel, scales):
    source = small_network()
    samples = [noise(source, seed) for seed in range(8)]
    model = quantize(source, samples, dtype, per_channel=per_channel, float_io=True)
    graph = model.subgraphs[0]
    weights = graph.tensors[graph.operators[1].inputs[1]]
    assert (weights.dtype, len(weights.scales)) == (np.dtype(dtype), scales)
    assert [graph.tensors[n].name for n in graph.inputs + graph.outputs] == ["image", "out"]
    exact = run(source, samples[0])[0]
    np.testing.assert_allclose(run(model, samples[0])[0], exact, atol=np.ptp(exact) / 50)


def test_the_probe_is_all_int8_and_follows_its_input(run, noise):
    model = probe_model()
    graph = model.subgraphs[0]
    written = [graph.tensors[op.outputs[0]] for op in graph.operators]
    assert {(tensor.type_name, tensor.shape[3]) for tensor in written} == {("INT8", 16)}
    first, second = (run(model, noise(model, seed))[0].astype(int) for seed in (0, 1))
    assert np.abs(first - second).mean() > 3
    assert probe_model.__wrapped__().data == model.data
