"""Finding the operator, and reproducing its error."""

import json
import math

import numpy as np
import pytest

from fixtures.parity import HostNpu, bad_op, blame, damaged, joined, layers
from fixtures.sim import DIGITS, YOLO
from pytest_npu.checks.blame import blame_for
from pytest_npu.checks.parity import compare
from pytest_npu.checks.parity.measure import operators
from pytest_npu.errors import UsageError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import pack, unpack

MODEL = Model.load(DIGITS)
OPS = MODEL.subgraphs[0].operators
BUDGET = 2 * math.log2(len(OPS)) + 4


def looped(main, condition, body):
    root = joined(main, condition, body)
    options = root.subgraphs[0].operators[0].builtinOptions
    options.condSubgraphIndex, options.bodySubgraphIndex = 1, 2
    return pack(root)


def test_a_healthy_board_has_nothing_to_blame_and_passes_in_depth(load):
    npu = load(YOLO, board="sim-imx8mp")
    assert npu.blame() is None
    assert npu.assert_parity(deep=True, samples=4).deep


@pytest.mark.parametrize("board", ["sim-imx95", "sim-imx95-bsp6.12"])
def test_the_operator_is_named_and_its_reproducer_tells_the_boards_apart(
    load, boards, reproduce, board
):
    op = layers(MODEL)[3]
    npu = load(DIGITS, bad_op(MODEL, op), board=board, convert="bsp" in board)
    culprit = npu.blame()
    assert (culprit.subgraph, culprit.index, culprit.name) == (0, op.index, op.name)
    assert culprit.exact
    assert culprit.loads <= BUDGET
    assert json.loads(json.dumps(culprit.to_record()))["summary"] == f"{op.name} {op.index}"
    assert [op.name for op in Model.load(culprit.reproducer).subgraphs[0].operators] == [op.name]
    faulty = reproduce(culprit, board=board)
    assert (faulty.returncode, "WRONG" in faulty.stdout) == (1, True)
    alone = load(culprit.reproducer, bad_op(MODEL, op), board=board, convert="bsp" in board)
    assert alone.compare().status == "failed"
    boards(board).control.set_faults([])
    assert reproduce(culprit, board=board).returncode == 0
    assert alone.compare().passed


@pytest.mark.parametrize("fault", ["bad-op:CONV_2D", "frozen-output", "zero-output"])
def test_of_several_wrong_operators_the_first_is_named(load, fault):
    culprit = load(DIGITS, fault).blame()
    assert (culprit.index, culprit.exact) == (0, True)
    assert len(Model.load(culprit.reproducer).subgraphs[0].operators) == 1


@pytest.mark.parametrize("board", ["sim-imx95", "sim-imx95-bsp6.12"])
def test_damaged_weights_are_traced_to_their_layer(load, board):
    op = layers(MODEL)[2]
    culprit = load(damaged(MODEL, op), source=DIGITS, board=board, convert="bsp" in board).blame()
    assert (culprit.index, culprit.exact) == (op.index, True)
    assert "constants for it are not the source's" in culprit.message


def test_an_error_of_one_step_is_found(fake, reproduce, load, monkeypatch):
    op, root = layers(MODEL)[-2], unpack(MODEL)
    data, weights, bias, result = (MODEL.subgraphs[0].tensors[n] for n in op.inputs + op.outputs)
    step = result.scales[0] / data.scales[0] / np.array(weights.scales)
    buffer = root.buffers[root.subgraphs[0].tensors[bias.index].buffer]
    buffer.data = (bias.array() + np.rint(step)).astype(np.int32).view(np.uint8)
    npu = load(pack(root), source=DIGITS)
    assert "steps on average" in npu.compare().message
    assert npu.compare(max_steps=255).passed
    assert npu.compare(inner=False).passed
    assert not npu.compare(max_steps=255, deep=True).passed
    assert not compare(fake(pack(root), source=MODEL, delegated=frozenset())).passed
    # The same when the graph is too large for one copy to show it all.
    monkeypatch.setattr(operators, "_COPY_BYTES", 16 * 1500)
    culprit = npu.blame()
    assert culprit.index == op.index
    assert reproduce(culprit).returncode == 1


def test_an_operator_on_the_cpu_is_not_for_the_npus_vendor(load):
    op = layers(MODEL)[-1]
    culprit = load(damaged(MODEL, op), f"rejects:{op.name}", source=DIGITS).blame()
    assert (culprit.index, "this runs on the board's CPU" in culprit.message) == (op.index, True)
    assert "vendor" not in culprit.message


def test_rounding_that_builds_up_is_told_from_a_wrong_operator(load):
    culprit = load().blame(max_steps=1)
    assert (culprit.kind, culprit.exact) == ("build-up", False)
    assert "No operator is wrong by itself" in culprit.message


def test_an_error_that_exposing_hides_is_bisected_to_its_range(fake, load):
    """Two operators go wrong when fused, which they are unless the tensor between them is shown."""
    between, after = (MODEL.subgraphs[0].tensors[OPS[n].outputs[0]].name for n in (5, 6))

    def roll(outputs, _):
        return [np.roll(each, 1) for each in outputs]

    def open_npu(model):
        graph = model.subgraphs[0]
        written = {graph.tensors[op.outputs[0]].name for op in graph.operators}
        shown = {graph.tensors[index].name for index in graph.outputs}
        return HostNpu(
            model, roll if {between, after} <= written and between not in shown else None
        )

    culprit = blame(fake(DIGITS, roll, open_npu=open_npu))
    assert (culprit.kind, culprit.index, culprit.last) == ("range", 5, 6)
    assert culprit.loads <= BUDGET
    assert len(Model.load(culprit.reproducer).subgraphs[0].operators) == 2


def test_an_error_of_the_shipped_file_alone_blames_no_single_operator(fake):
    subject = fake(DIGITS, lambda outputs, _: [np.roll(outputs[0], 1)])
    assert not compare(subject).passed
    culprit = blame(subject)
    assert (culprit.kind, culprit.index, culprit.last) == ("range", 0, len(OPS) - 1)
    assert culprit.reproducer.read_bytes() == MODEL.data


def test_a_lost_score_of_the_shipped_file_alone_is_no_build_up(fake, digits):
    x, y = (column[:12] for column in digits)
    subject = fake(DIGITS, lambda outputs, _: [np.roll(outputs[0], 1)])
    assert blame(subject, x, labels=y, atol=9).kind == "range"


def test_a_reproducer_accepts_infinity_where_the_reference_has_it(fake, reproduce):
    graph = GraphBuilder()
    model = graph.build(graph.op("LOG", [graph.op("RELU", [graph.input([1, 32])])]))
    culprit = blame(fake(model, lambda outputs, _: [outputs[0] + 3]))
    assert reproduce(culprit).returncode == 0


def test_inconclusive_inputs_never_give_none(load, digits):
    with pytest.raises(AssertionError, match="parity-inconclusive"):
        load().blame(digits[0][0])


def test_a_failure_is_blamed_without_its_inputs_which_may_be_used_up(load, digits):
    op = layers(MODEL)[1]
    assert blame_for(load(DIGITS, bad_op(MODEL, op)).compare(iter(digits[0][:8]))).index == op.index
    with pytest.raises(UsageError, match="this is passed"):
        blame_for(load().compare())


def test_an_operator_in_the_body_of_a_loop(load):
    grid = {"scale": 0.05, "zero_point": 0}

    def graph():
        builder = GraphBuilder()
        return builder, builder.input([1], "int32"), builder.input([1, 32], "int8", **grid)

    test, turn, _ = graph()
    go_on = test.op("LESS", [turn, test.constant([2])], test.tensor([1], "bool"))
    body, turn, x = graph()
    ahead = body.op("ADD", [turn, body.constant([1])])
    x = body.op("ADD", [x, body.constant(np.full((1, 32), 3, np.int8), **grid)], name="step")
    main = GraphBuilder()
    start, given = main.constant([0]), main.input([1, 32], "int8", **grid)
    results = [main.like(start), main.like(given)]
    main.op("WHILE", [start, given], results, cond_subgraph_index=0)
    model = looped(main.build(results[1]), test.build(go_on), body.build([ahead, x]))
    assert load(model).blame(deep=True) is None
    culprit = load(model, "bad-op:step").blame()
    assert (culprit.subgraph, culprit.index, culprit.name) == (2, 1, "ADD")
    assert len(Model.load(culprit.reproducer).subgraphs) == 1


def test_a_model_without_operators_has_none_to_blame(fake):
    graph = GraphBuilder()
    model = graph.build(graph.input((1, 8), "int8", scale=0.5))
    with pytest.raises(UsageError, match="no operator to blame"):
        blame(fake(model, lambda outputs, _: [~outputs[0]]))
