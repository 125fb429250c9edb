"""Vela's nodes may list no output, share one, or hand each other tensors unlisted."""

import numpy as np
import pytest

from fixtures.sim import on_npu, sample, simulated
from fixtures.sketch import measured, sketch
from pytest_npu.board.catalog import load_profile
from pytest_npu.board.profile import ConverterSpec
from pytest_npu.errors import ModelError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.stacks import get_stack
from pytest_npu.stacks.convert import convert

CORES = {"default": (), "legacy": ("--debug-force-legacy-core",)}
BRANCHES = "a = TANH(x); b = TANH(a); c = SQRT(b); y = ADD(a, c)"
JOINED = "a = TANH(x); b = SQRT(x); c = TANH(b); d:32 = CONCATENATION(a, c); y:32 = SQRT(d)"
JOINED_BY_VELA = "d:32 = VELA(x); b = SQRT(x); d:32 = VELA(b); y:32 = SQRT(d)"


def places(found):
    return "".join(op.place[0] for op in found.operators)


@pytest.mark.parametrize(
    ("source", "converted", "expected"),
    [
        pytest.param(BRANCHES, "b = VELA(x); c = SQRT(b); y = VELA(c)", "nncn", id="unlisted"),
        pytest.param(
            "a = TANH(x); b = SQRT(x); y = ADD(a, b)",
            "= VELA(x); b = SQRT(x); y = VELA(b)",
            "ncn",
            id="no output",
        ),
        pytest.param(JOINED, JOINED_BY_VELA, "ncnnc", id="shared output"),
        pytest.param(
            "a b = UNPACK(x); c = SQRT(a); d = SQRT(b); y = ADD(c, d)",
            "a = VELA(x); c = SQRT(a); b = VELA(x); d = SQRT(b); y = VELA(c, d)",
            "nccn",
            id="one operator in two nodes",
        ),
        pytest.param(
            "a = TANH(x); b = RESHAPE(a); c = SQRT(a); y = DIV(b, c)",
            "b = VELA(x); c = SQRT(b); y = DIV(b, c)",
            "nncc",
            id="a reshape read in place of its input",
        ),
    ],
)
def test_each_way_of_listing_is_counted(source, converted, expected):
    assert places(measured(sketch(converted), sketch(source), "ethos-u")) == expected


def test_a_node_cannot_read_what_the_cpu_never_gave_to_any_node():
    source = sketch("a = TANH(x); b = SQRT(a); c = SQRT(b); y = ADD(b, c)")
    converted = sketch("a = VELA(x); b = SQRT(a); c = SQRT(b); y = VELA(c)")
    with pytest.raises(ModelError, match="reads 'b'"):
        measured(converted, source, "ethos-u")


def test_a_shared_output_puts_no_cpu_operator_into_a_partition():
    model = sketch(JOINED_BY_VELA)
    first, _, last, _ = model.subgraphs[0].operators
    nodes = [
        {"op_name": "DELEGATE", "inputs": first.inputs, "outputs": []},
        {"op_name": "DELEGATE", "inputs": last.inputs, "outputs": last.outputs},
    ]
    found = measured(model, sketch(JOINED), "ethos-u", nodes=nodes)
    assert (places(found), found.partitions) == ("ncnnc", 2)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("= CALL_ONCE(); a = READ_VARIABLE(h); y = VELA(a)", []),
        ("a = READ_VARIABLE(h); = CALL_ONCE(); y = VELA(a)", ["uninitialized-state"]),
    ],
)
def test_variables_that_are_read_before_they_are_initialized_are_named(text, ids):
    findings = get_stack("ethos-u").check_model(sketch(text), load_profile("imx93-evk"), None)
    assert [finding.id for finding in findings] == ids


def islands():
    """Float islands cut the NPU's work in pieces, whose results meet again at the end."""
    graph = GraphBuilder()

    def op(kind, *inputs, dtype="int8", width=16, **options):
        scale = {"scale": 0.1} if dtype == "int8" else {}
        result = graph.tensor((1, 4, 4, width), dtype, **scale)
        graph.op(kind, list(inputs), [result], **options)
        return result

    def island(tensor):
        real = op("DEQUANTIZE", tensor, dtype="float32")
        return op("QUANTIZE", op("SIN", real, dtype="float32"))

    x = graph.input((1, 4, 4, 16), "int8", scale=0.1)
    kept = op("MUL", x, x)
    first = op("ADD", island(op("SUB", kept, x)), kept)
    second = op("ADD", island(op("MUL", first, x)), kept)
    joined = op("CONCATENATION", first, second, width=32, axis=3)
    return graph.build([op("DEQUANTIZE", joined, dtype="float32", width=32)], "islands.tflite")


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("name", ["islands", "movenet_quant"])
def test_real_vela_output_is_counted_and_runs(request, name, core):
    pytest.importorskip("ethosu.vela")
    if name == "islands":
        source = islands()
    else:
        source = Model.load(request.getfixturevalue("shared")(f"field/models/{name}.tflite"))
    spec = ConverterSpec(args=CORES[core])
    profile = load_profile("sim-imx93").model_copy(update={"converter": spec})
    model = convert(source, get_stack("ethos-u"), profile, None).model
    left = sorted(op.name for op in model.subgraphs[0].operators if not op.is_custom)
    off_board = measured(model, source, "ethos-u", loaded=False)
    assert sorted(op.name for op in off_board.cpu_ops) == left
    assert off_board.npu_ops == len(source.subgraphs[0].operators) - len(left)
    with simulated("sim-imx93") as control, on_npu(control) as load:
        control.stack.install(None, model, source)
        plain, converted = load(source), load(model)
        on_board = measured(model, source, "ethos-u", nodes=converted.nodes)
        assert off_board.delegated <= on_board.delegated
        assert not [op for op in on_board.operators if op.name == "DEQUANTIZE" and not op.reason]
        for seed in range(2):
            inputs = sample(plain, seed)
            assert np.array_equal(converted.run(*inputs)[0], plain.run(*inputs)[0])
