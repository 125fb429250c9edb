"""Models with several entry points, which may share state."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures.parity import audited, joined
from pytest_npu.errors import UsageError
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import pack
from pytest_npu.model.tflite.quantize import quantize

WIDTH = 16
STEPS = np.random.default_rng(0).normal(size=(200, 1, WIDTH)).astype(np.float32)


def with_signatures(**key2model):
    """Each model becomes the signature of its keyword, which takes ``x`` and gives ``y``."""
    root = joined(*key2model.values())
    root.signatureDefs = []
    for index, (key, graph) in enumerate(zip(key2model, root.subgraphs, strict=True)):
        entry = schema.SignatureDefT()
        entry.signatureKey, entry.subgraphIndex = key, index
        entry.inputs, entry.outputs = named("x", graph.inputs), named("y", graph.outputs)
        root.signatureDefs.append(entry)
        for tensor in graph.tensors:
            if tensor.name == b"handle":
                tensor.type = schema.TensorType.RESOURCE
    return pack(root)


def named(name, tensors):
    entries = [schema.TensorMapT() for _ in tensors]
    for entry, tensor in zip(entries, tensors, strict=True):
        entry.name, entry.tensorIndex = name, tensor
    return entries


def layers(graph, x, name):
    rng = np.random.default_rng(list(name.encode()))
    hidden = graph.dense(x, rng.normal(size=(WIDTH, WIDTH)))
    return graph.build(graph.dense(hidden, rng.normal(size=(WIDTH, WIDTH)), name=name))


def stateless(name):
    graph = GraphBuilder()
    return quantize(layers(graph, graph.input([1, WIDTH]), name), [[x] for x in STEPS])


def with_a_variable():
    def start():
        graph = GraphBuilder()
        handle = graph.op("VAR_HANDLE", [], graph.tensor([], name="handle"), shared_name="v")
        return graph, handle, graph.input([1, WIDTH])

    def reader(name):
        graph, handle, x = start()
        held = graph.op("READ_VARIABLE", [handle], graph.like(x))
        return layers(graph, graph.op("ADD", [x, held]), name)

    graph, handle, x = start()
    graph.op("ASSIGN_VARIABLE", [handle, x], [])
    return with_signatures(first=reader("a"), second=reader("b"), store=graph.build([]))


def calls(npu, *keys):
    return lambda: [npu.get_signature_runner(k)(x=x) for k, x in zip(keys, STEPS, strict=False)]


def test_a_limit_for_one_output_leaves_no_signature_unchecked(load):
    npu = load(with_signatures(first=stateless("a"), second=stateless("b")), "bad-op:b")
    for output in ("a", 0):
        result = npu.compare(per_output={output: {"max_steps": 30}})
        assert (result.status, "output 'b'" in result.message) == ("failed", True)
    assert npu.compare(per_output={"b": {"max_steps": 255}}).passed
    with pytest.raises(UsageError, match=r"names 'c'; the outputs are .*'a'.*'b'"):
        npu.compare(per_output={"c": {"max_steps": 1}})


def test_a_signature_that_given_inputs_leave_out_is_a_caveat(load):
    npu = load(with_signatures(first=stateless("a"), second=stateless("b")))
    assert npu.assert_parity(STEPS).caveats == [
        "not every signature was compared: name 'second' with signature="
    ]
    assert npu.assert_parity().caveats == npu.assert_parity(STEPS, signature="first").caveats == []


def test_a_limit_for_one_output_among_recorded_signatures(load):
    npu = load(with_a_variable())
    work = calls(npu, "store", *["first", "second"] * 8)
    assert audited(npu, work, per_output={"b": {"atol": 1e-2}}).passed


def test_signatures_that_share_their_calls_do_not_share_their_reference(load):
    npu = load(with_a_variable())
    assert audited(npu, calls(npu, "store", "first", "second", "first"), atol=1e-2).passed


def test_inner_tensors_follow_a_long_stretch_of_other_calls(load):
    npu = load(with_a_variable())
    result = audited(npu, calls(npu, "store", *["first"] * 63, *["store"] * 64, *["first"] * 8))
    assert result.passed, result.message
    assert "waypoint" in {tensor.role for tensor in result.tensors}


def test_calls_that_give_nothing_are_no_proof(load):
    npu = load(with_a_variable())
    assert audited(npu, calls(npu, "store")).status == "inconclusive"
