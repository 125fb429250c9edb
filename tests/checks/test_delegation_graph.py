"""Delegation of plain models, from the runtime's graph or from the delegate's log."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.sim import local_interpreter, simulated
from fixtures.sketch import measured, partition, sketch
from pytest_npu.checks.delegation import partitions
from pytest_npu.errors import BoardError, LinkLost
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder

CHAIN = sketch("a = FULLY_CONNECTED(x); b = TANH(a); c:4 = FULLY_CONNECTED(b); d:4 = SOFTMAX(c)")
LOG = "INFO: NeutronDelegate delegate: {} nodes delegated out of {} nodes with {} partitions.\n"


def on_board(board, model, *faults, stack="neutron"):
    with simulated(board, *faults) as control:

        def nodes(loaded):
            return local_interpreter(control, loaded.data)._get_ops_details()

        return measured(model, stack=stack, nodes=nodes(model), probe=nodes)


def everything(model):
    """What a delegate that takes a whole subgraph would show."""
    graph = model.subgraphs[0]
    return [{"op_name": "DELEGATE", "inputs": graph.inputs, "outputs": graph.outputs}]


def test_mobilenet_on_neutron(public_model):
    found = on_board("sim-imx95", Model.load(public_model("mobilenet_v1_0.25_128_quant")))
    assert (found.npu_ops, found.total_ops, found.partitions) == (29, 31, 1)
    assert (found.mac_ratio, found.evidence) == (1.0, "graph")
    assert [op.name for op in found.cpu_ops] == ["RESHAPE", "SOFTMAX"]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 99)), min_size=1))
def test_any_graph_is_split_as_the_delegate_chose(steps):
    graph = GraphBuilder()
    tensors = [graph.input((1, 4), "int8", scale=0.1)]
    for taken, left, right in steps:
        operands = [tensors[n % len(tensors)] for n in (left, right)]
        tensors.append(graph.op("ADD" if taken else "SUB", operands))
    read = {n % (at + 1) for at, step in enumerate(steps) for n in step[1:]}
    model = graph.build([tensor for at, tensor in enumerate(tensors) if at not in read])
    found = on_board("sim-imx95", model)
    assert found.delegated == {(0, index) for index, step in enumerate(steps) if step[0]}


def test_the_record_places_every_operator():
    nodes = [partition(CHAIN, "x", "a"), partition(CHAIN, "b", "c")]
    record = json.loads(json.dumps(measured(CHAIN, nodes=nodes).to_record()))
    assert [
        (op["place"], op["partition"], op["macs"], op["after"]) for op in record["operators"]
    ] == [
        ("npu", 0, 256, []),
        ("cpu", None, 0, [0]),
        ("npu", 1, 64, [1]),
        ("cpu", None, 0, [2]),
    ]
    assert record["summary"] == "2 of 4 operators (50%), 100% of MACs, 2 partitions"


def test_the_costliest_operator_on_the_cpu_comes_first():
    model = sketch("a = TANH(x); b:4 = FULLY_CONNECTED(a); c:64 = FULLY_CONNECTED(b)")
    assert [op.index for op in measured(model, nodes=[]).cpu_ops] == [2, 1, 0]


def test_an_operator_without_output_is_found_inside_a_partition():
    model = sketch("h = VAR_HANDLE(); a = TANH(x); = ASSIGN_VARIABLE(h, a); b = TANH(a)")
    assert measured(model, nodes=[partition(model, "h x", "b")]).npu_ops == 3
    assert measured(model, nodes=[partition(model, "x", "a b")]).npu_ops == 2


def test_tensorflows_flex_delegate_is_not_the_npu():
    model = sketch("a = FlexErf(x); b = TANH(a)")
    assert measured(model, nodes=[partition(model, "x", "a")]).uses_npu is False


def test_every_signature_is_counted(public_model):
    model = Model.load(public_model("lyra_quantizer"))
    found = measured(model, nodes=everything(model), probe=lambda promoted: [])
    assert (found.npu_ops, found.total_ops) == (233, 788)


def test_a_loops_body_is_inspected_on_its_own(public_model):
    found = measured(Model.load(public_model("multi_subgraphs_while")), nodes=[], probe=everything)
    assert (found.npu_ops, found.total_ops, found.partitions) == (4, 5, 2)
    assert "control flow" in found.cpu_ops[0].reason


def test_placements_may_be_given_for_every_subgraph(public_model):
    model = Model.load(public_model("multi_subgraphs_while"))
    bodies = {graph.index: [range(len(graph.operators))] for graph in model.subgraphs[1:]}
    found = measured(model, placements={0: [], **bodies}, probe=pytest.fail)
    assert (found.npu_ops, found.total_ops, found.partitions) == (4, 5, 2)
    assert measured(model, placements={0: []}).ratio is None
    assert measured(CHAIN, placements={0: [[]]}).uses_npu is False


def test_a_delegated_loop_takes_its_body_along(public_model):
    model = Model.load(public_model("multi_subgraphs_while"))
    found = measured(model, nodes=everything(model), probe=pytest.fail)
    assert (found.ratio, found.partitions) == (1.0, 1)


def refusing(error):
    def probe(model):
        raise error

    return probe


@pytest.mark.parametrize("probe", [None, lambda model: None, refusing(BoardError("it crashed"))])
def test_a_subgraph_that_cannot_be_inspected_is_unknown(public_model, probe):
    model = Model.load(public_model("lyra_quantizer"))
    found = measured(model, nodes=everything(model), probe=probe)
    assert (found.ratio, found.npu_ops, found.partitions, found.uses_npu) == (
        None,
        None,
        None,
        True,
    )
    assert {subgraph for subgraph, _ in found.delegated} == {0}
    assert "subgraph 1 could not be inspected" in found.doubt


def test_probing_has_a_limit_and_does_not_hide_a_dead_board(public_model, monkeypatch):
    model = Model.load(public_model("multi_subgraphs_while"))
    with pytest.raises(LinkLost):
        measured(model, nodes=[], probe=refusing(LinkLost("gone")))
    monkeypatch.setattr(partitions, "MAX_PROBES", 1)
    assert measured(model, nodes=[], probe=everything).ratio is None


@pytest.mark.parametrize(
    ("output", "ratio", "mac_ratio", "evidence"),
    [
        (LOG.format(3, 4, 2), 0.75, None, "log"),
        (LOG.format(4, 4, 1), 1.0, 1.0, "log"),
        (LOG.format(0, 4, 0), 0.0, 0.0, "log"),
        (LOG.format(29, 31, 1), None, None, "log"),
        ("INFO: Created TensorFlow Lite XNNPACK delegate for CPU.", None, None, "none"),
    ],
)
def test_without_the_graph_the_log_is_used(output, ratio, mac_ratio, evidence):
    found = measured(CHAIN, output=output)
    assert (found.ratio, found.mac_ratio, found.evidence) == (ratio, mac_ratio, evidence)


def test_a_log_line_does_not_speak_for_other_subgraphs(public_model):
    model = Model.load(public_model("lyra_quantizer"))
    assert measured(model, output=LOG.format(233, 233, 1)).ratio is None


@cache
def limited():
    """One operator for each kind of reason."""
    graph = GraphBuilder()
    image = graph.input((1, 8, 8, 3), "int8", scale=0.1)
    wide = graph.input((1, 70000), "int8", scale=0.1)
    real = graph.input((1, 4))
    weights = graph.constant(np.ones((4, 4), "int8"), scale=0.1)
    kernel = graph.constant(np.ones((3, 3, 3, 3), "int8"), scale=0.1)
    outputs = [
        graph.op("TANH", [real], name="float"),
        graph.op("FULLY_CONNECTED", [real, weights], name="hybrid"),
        graph.op("RESHAPE", [image, graph.input((4,), "int32")], name="dynamic"),
        graph.op("CONV_2D", [image, kernel], dilation_h_factor=2, name="dilated"),
        graph.op("CONV_2D", [image, kernel], name="fine"),
        graph.op("MAX_POOL_2D", [image], name="narrow"),
        graph.op("FULLY_CONNECTED", [wide, wide], name="unfixed"),
        graph.op("ADD", [image, kernel], name="offset"),
        graph.op("TANH", [wide], name="wide"),
        graph.op("ARG_MAX", [image], graph.tensor((1,), "int64", name="long")),
        graph.op("Mine", [image], custom=b"", name="custom"),
    ]
    return graph.build(outputs)


@pytest.mark.parametrize(
    ("stack", "output", "reason"),
    [
        ("neutron", "float", "float32"),
        ("neutron", "hybrid", "hybrid"),
        ("neutron", "dynamic", "dynamic shape"),
        ("neutron", "dilated", "no dilation"),
        ("neutron", "narrow", "multiples of 16, not 3"),
        ("neutron", "unfixed", "constant weights"),
        ("neutron", "offset", "does not add a constant"),
        ("neutron", "wide", "does not take TANH"),
        ("neutron", "custom", "custom operator"),
        ("neutron", "fine", "not known"),
        ("vx", "fine", "not known"),
        ("vx", "hybrid", "hybrid"),
        ("vx", "wide", "65535"),
        ("vx", "long", "no INT64 output"),
    ],
)
def test_reasons(stack, output, reason):
    reasons = {op.output: op.reason for op in measured(limited(), stack=stack, nodes=[]).cpu_ops}
    assert reason in reasons[output]
