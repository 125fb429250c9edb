import pytest

from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder


def macs(kind, inputs, output, **options):
    graph = GraphBuilder()
    tensors = [-1 if shape is None else graph.input(shape) for shape in inputs]
    model = graph.build(graph.op(kind, tensors, graph.tensor(output), **options))
    return model.subgraphs[0].macs(0)


#: Four gates over 6 inputs and 5 cells, with no peephole or projection.
GATES = [*[(5, 6)] * 4, *[(5, 5)] * 4, *[None] * 3, *[(5,)] * 4, None, None]
STEP = 4 * (5 * 6 + 5 * 5)


@pytest.mark.parametrize(
    ("kind", "inputs", "output", "options", "expected"),
    [
        ("CONV_2D", [(1, 8, 8, 3), (4, 3, 3, 3)], (1, 4, 4, 4), {}, 64 * 27),
        ("CONV_2D", [(1, 8, 8, 6), (4, 3, 3, 3)], (1, 8, 8, 4), {}, 256 * 27),
        ("CONV_2D", [(1, 1, 1, 1), (4096, 9, 9, 4096)], (1, 999, 999, 4096), {}, 999**2 * 81 << 24),
        ("DEPTHWISE_CONV_2D", [(1, 8, 8, 3), (1, 3, 3, 6)], (1, 8, 8, 6), {}, 384 * 9),
        ("CONV_3D", [(1, 4, 4, 4, 2), (3, 3, 3, 2, 5)], (1, 2, 2, 2, 5), {}, 40 * 54),
        ("FULLY_CONNECTED", [(2, 3, 10), (7, 10)], (6, 7), {}, 6 * 70),
        ("TRANSPOSE_CONV", [(4,), (5, 3, 3, 2), (1, 4, 4, 2)], (1, 8, 8, 5), {}, 16 * 90),
        ("CONV_3D_TRANSPOSE", [(5,), (2, 2, 2, 5, 3), (1, 2, 2, 2, 3)], (1,), {}, 8 * 120),
        ("BATCH_MATMUL", [(2, 3, 4), (4, 5)], (2, 3, 5), {}, 30 * 4),
        ("BATCH_MATMUL", [(2, 4, 3), (4, 5)], (2, 3, 5), {"adj_x": True}, 30 * 4),
        ("SVDF", [(2, 6), (8, 6), (8, 10)], (2, 4), {}, 2 * (48 + 80)),
        ("RNN", [(2, 6), (5, 6), (5, 5)], (2, 5), {}, 2 * 55),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", [(2, 7, 6), (5, 6), (5, 5)], (2, 7, 5), {}, 14 * 55),
        ("LSTM", [(2, 6), *GATES], (2, 5), {}, 2 * STEP),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", [(2, 7, 6), *GATES], (2, 7, 5), {}, 14 * STEP),
        ("BIDIRECTIONAL_SEQUENCE_LSTM", [(2, 7, 6), *GATES, *GATES], (2, 7, 5), {}, 28 * STEP),
        ("Convolution2DTransposeBias", [(1, 4, 4, 2), (5, 3, 3, 2)], (1,), {"custom": b""}, 1440),
        ("CONV_2D", [(1, 8, 8, 3), (4, 3, 3, 3)], (1, 4, 4, 4), {"custom": b""}, 0),
        ("MUL", [(4, 4), (4, 4)], (4, 4), {}, 0),
        ("CONV_2D", [(1, 8, 8, 3)], (1, 8, 8, 3), {}, 0),
        ("FULLY_CONNECTED", [(1, 4), (0, 0)], (1, 0), {}, 0),
    ],
)
def test_each_operator_that_sums_products(kind, inputs, output, options, expected):
    assert macs(kind, inputs, output, **options) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ds_cnn_s", 2_656_768),
        ("face_detection_ptq", 30_760_960),
        ("person_detect", 7_157_888),
        ("mobilenet_v1_0.25_128_quant", 13_570_304),
        ("deeplabv3_mnv2_dm05_pascal_quant", 867_496_704),
    ],
)
def test_public_models(public_model, name, expected):
    graph = Model.load(public_model(name)).subgraphs[0]
    assert sum(map(graph.macs, graph.operators)) == expected
