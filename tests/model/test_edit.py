import struct

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.testing import assert_array_equal

from pytest_npu.errors import ModelError
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import (
    cut,
    cut_operators,
    expose,
    exposed_name,
    pack,
    promote,
    repair,
    unpack,
)
from pytest_npu.model.tflite.probe import probe_model


@pytest.fixture
def model():
    return probe_model()


def results(model):
    return [op.outputs[0] for op in model.subgraphs[0].operators]


def names(model, indices):
    return [model.subgraphs[0].tensors[index].name for index in indices]


def with_constants_outside(model):
    """The layout of models above 2 GB, which some exporters use at any size."""
    root, tail, marks = unpack(model), b"", {}
    for number, buffer in enumerate(root.buffers[1:]):
        mark = 0x7777_0000_0000 + number
        marks[mark], tail = len(tail), tail + buffer.data.tobytes()
        buffer.data, buffer.offset, buffer.size = None, mark, len(buffer.data)
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), b"TFL3")
    head = bytes(builder.Output())
    for mark, start in marks.items():
        head = head.replace(struct.pack("<Q", mark), struct.pack("<Q", len(head) + start))
    return Model.load(head + tail)


def test_exposed_tensors_follow_the_models_own_outputs(model, run, noise):
    inner = results(model)
    wider = expose(model, [inner[2], inner[0], inner[2], inner[-1]])
    assert wider.subgraphs[0].outputs == (inner[-1], inner[2], inner[0])
    assert Model.load(wider.data).subgraphs[0].outputs == wider.subgraphs[0].outputs
    assert wider.sha256 != model.sha256
    own, _, first = run(wider, noise(model))
    assert_array_equal(own, run(model, noise(model))[0])
    assert_array_equal(first, run(cut_operators(model, [0]), noise(model))[0])
    assert expose(model, inner[-1:]) is model


def test_a_signature_gives_what_was_exposed_in_its_subgraph(public_model):
    model = Model.load(public_model("lyra_quantizer"))
    key, entry = next(item for item in model.signatures.items() if item[1].subgraph == 1)
    tensor = model.subgraphs[1].operators[0].outputs[0]
    wider = expose(model, [tensor], subgraph=1)
    assert Model.load(wider.data).signatures == wider.signatures
    listed = Interpreter(model_content=wider.data).get_signature_list()
    assert set(listed[key]["outputs"]) == {*entry.outputs, exposed_name(tensor)}
    assert set(listed) == set(model.signatures)


def test_a_loop_body_cannot_get_more_outputs(public_model):
    model = Model.load(public_model("multi_subgraphs_while"))
    with pytest.raises(ModelError, match="run by an operator"):
        expose(model, model.subgraphs[1].inputs, subgraph=1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: expose(model, results(model)),
        lambda model: cut_operators(model, range(5)),
        lambda model: pack(unpack(model)),
    ],
)
def test_edits_keep_constants_aligned_wherever_they_were_stored(model, edit, run, noise):
    expected = run(model, noise(model))[0]
    assert_array_equal(run(edit(with_constants_outside(model)), noise(model))[0], expected)
    edited = edit(model)
    assert_array_equal(run(edited, noise(model))[0], expected)
    start = np.frombuffer(edited.data, np.uint8).ctypes.data
    constants = [t for t in Model.load(edited.data).subgraphs[0].tensors if t.is_constant]
    assert {(tensor.array().ctypes.data - start) % 16 for tensor in constants} == {0}


def test_a_cut_computes_what_that_part_did(model, run, noise):
    inner = results(model)
    _, stem, _, _, pooled = run(expose(model, inner), noise(model))
    part = cut(model, [inner[0]], [inner[3]])
    graph = part.subgraphs[0]
    assert [op.name for op in graph.operators] == ["DEPTHWISE_CONV_2D", "ADD", "MAX_POOL_2D"]
    assert names(part, graph.inputs + graph.outputs) == names(model, [inner[0], inner[3]])
    assert_array_equal(run(part, [stem])[0], pooled)
    assert len(part.data) < len(model.data) / 2


def test_cutting_by_operator_finds_the_boundary(model):
    part = cut_operators(model, [1, 0])
    assert names(part, part.subgraphs[0].inputs) == ["image"]
    assert names(part, part.subgraphs[0].outputs) == names(model, results(model)[:2])


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: cut(m, results(m)[1:2], results(m)[2:3]), "also need tensor 0 .'image'"),
        (lambda m: cut(m, [0], []), "at least one output"),
        (lambda m: cut(m, [0], [99]), "no tensor 99"),
        (lambda m: expose(m, [-1]), "no tensor -1"),
        (lambda m: cut_operators(m, [5]), "has 5 operators"),
        (lambda m: promote(m, 1), "no subgraph 1"),
    ],
)
def test_a_part_that_does_not_exist_is_refused(model, edit, words):
    with pytest.raises(ModelError, match=words):
        edit(model)


@pytest.mark.parametrize("name", ["okay_nabu_v2", "mnist_lstm_int8", "multi_subgraphs_while"])
def test_a_cut_keeps_state_and_control_flow(public_model, name, run, noise):
    model = Model.load(public_model(name))
    graph = model.subgraphs[0]
    part = cut(model, graph.inputs, graph.outputs)
    assert len(part.subgraphs[0].operators) == len(graph.operators)
    samples = [noise(model, seed) for seed in range(3)]
    assert_array_equal(run(part, *samples), run(model, *samples))


def test_a_promoted_subgraph_keeps_its_indices_and_its_calls(public_model, run, noise):
    root = unpack(Model.load(public_model("multi_subgraphs_while")))
    expected = pack(root)
    root.subgraphs = [root.subgraphs[1], *root.subgraphs[1:], root.subgraphs[0]]
    root.subgraphs[1:3] = root.subgraphs[2], root.subgraphs[1]
    loop = next(op for op in root.subgraphs[3].operators if op.builtinOptionsType == 93)
    assert isinstance(loop.builtinOptions, schema.WhileOptionsT)
    loop.builtinOptions.condSubgraphIndex, loop.builtinOptions.bodySubgraphIndex = 2, 1
    root.signatureDefs = None
    model = pack(root)
    promoted = promote(model, 3)
    assert len(promoted.subgraphs) == 3
    assert [(op.inputs, op.outputs) for op in promoted.subgraphs[0].operators] == [
        (op.inputs, op.outputs) for op in model.subgraphs[3].operators
    ]
    assert_array_equal(run(promoted, noise(expected)), run(expected, noise(expected)))
    assert promote(model, 0) is model


def test_repair_mends_a_bias_with_its_weights_axis(model, run, noise):
    root = unpack(model)
    bias = model.subgraphs[0].operators[1].inputs[2]
    root.subgraphs[0].tensors[bias].quantization.quantizedDimension = 3
    broken = pack(root)
    with pytest.raises(ValueError, match="quantized_dimension"):
        run(broken)
    assert_array_equal(run(repair(broken), noise(model)), run(model, noise(model)))
    assert repair(model) is model


@pytest.mark.parametrize("name", ["person_detect", "face_detection_ptq_vela"])
def test_repaired_public_models_load(public_model, name):
    model = Model.load(public_model(name))
    assert Interpreter(model_content=repair(model).data).get_input_details()
    assert len(repair(model).data) == len(model.data)
