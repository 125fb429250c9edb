"""Counting a converted model in the operators of its source."""

import shutil
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.sketch import MICROCODE, measured, partition, sketch
from pytest_npu.checks.delegation import judge_delegation, measure_delegation, resolve_source
from pytest_npu.errors import ModelError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.sim import converter as stand_in
from pytest_npu.stacks import get_stack

SOURCE = sketch(
    "a = FULLY_CONNECTED(x); b:10 = FULLY_CONNECTED(a); c:10 = TANH(b); "
    "d:10 = FULLY_CONNECTED(c); e:10 = ADD(d, c); y:10 = SOFTMAX(e)",
    name="source.tflite",
)
TAIL = "c:10 = TANH(b); e:10 = NPU(c); y:10 = SOFTMAX(e)"
CONVERTED = sketch(f"b:10 = NPU(x); {TAIL}")
YOLO = Path(__file__).parents[2] / "fixtures/models/yolo_like_int8.tflite"


def places(found):
    return "".join(op.place[0] for op in found.operators)


@pytest.mark.parametrize(
    ("text", "added"),
    [
        (f"b:10 = NPU(x); {TAIL}", []),
        (f"b/pad:16 = NPU(x); b:10 = SLICE(b/pad); {TAIL}", ["SLICE"]),
        (f"p:32 = PAD(x); q:16 = NPU(p); b:10 = SLICE(q); {TAIL}", ["PAD", "SLICE"]),
        (
            "b:16 = NPU(x); s:10 = SLICE(b); c:10 = TANH(s); e:10 = NPU(c); y:10 = SOFTMAX(e)",
            ["SLICE"],
        ),
        ("b_int8:10 = NPU(x_int8); c:10 = TANH(b_int8); u:10 = NPU(c); y_int8:10 = SOFTMAX(u)", []),
    ],
)
def test_what_converters_do_at_the_boundaries(text, added):
    found = measured(sketch(text), SOURCE)
    assert places(found) == "nncnnc"
    assert [op.partition for op in found.operators] == [0, 0, None, 1, 1, None]
    assert [op.name for op in found.added] == added
    assert all("padding" in op.reason or "pad channels" in op.reason for op in found.added)


def test_a_boundary_that_cannot_be_traced_is_unknown():
    text = "u:10 = NPU(x); v:10 = LOGISTIC(u); e:10 = NPU(v); y:10 = SOFTMAX(e)"
    found = measured(sketch(text), SOURCE)
    assert (places(found), found.ratio, found.mac_ratio) == ("uuuuuc", None, None)


def test_a_renamed_reshape_between_two_nodes_stays_on_the_cpu():
    source = sketch("a = TANH(x); b = RESHAPE(a); y = TANH(b)")
    assert places(measured(sketch("u = NPU(x); v = RESHAPE(u); y = NPU(v)"), source)) == "ncn"


def test_only_the_nodes_that_the_delegate_took_count():
    found = measured(CONVERTED, SOURCE, nodes=[partition(CONVERTED, "c", "e")])
    assert places(found) == "cccnnc"
    assert "did not take the compiled node" in found.cpu_ops[0].reason


def test_one_node_out_of_many_is_judged_by_what_it_holds():
    rest = "; ".join(f"t{n + 1} = TANH(t{n})" for n in range(27, 723))
    start = "; ".join(f"t{n + 1} = TANH(t{n})" for n in range(27))
    found = measured(sketch(f"t27 = NPU(t0); {rest}"), sketch(f"{start}; {rest}"))
    assert (found.npu_ops, found.total_ops) == (27, 723)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("(x)", "(x:8)", "input"),
        ("y:10 = SOFTMAX(e)", "y:10 = SOFTMAX(e); z = TANH(x)", "1 outputs and the source 2"),
        ("b:10", "b:12", "'b'"),
        ("SOFTMAX", "LOGISTIC", "LOGISTIC where the model has SOFTMAX"),
        ("ADD(d, c)", "ADD(d, a)", "reads 'a'"),
        ("y:10 = SOFTMAX(e)", "f:10 = TANH(e); y:10 = SOFTMAX(f)", "TANH where the model has"),
    ],
)
def test_a_source_of_another_structure_is_refused(old, new, why):
    text = (
        "a = FULLY_CONNECTED(x); b:10 = FULLY_CONNECTED(a); c:10 = TANH(b); "
        "d:10 = FULLY_CONNECTED(c); e:10 = ADD(d, c); y:10 = SOFTMAX(e)"
    )
    with pytest.raises(ModelError, match=f"does not fit .*{why}"):
        resolve_source(CONVERTED, sketch(text.replace(old, new)))


def test_other_sources_that_are_refused():
    with pytest.raises(ModelError, match="none of the tensors"):
        resolve_source(sketch("y = NPU(x)"), sketch("other = TANH(x)"))
    with pytest.raises(ModelError, match="itself the output of neutron"):
        resolve_source(CONVERTED, CONVERTED)
    with pytest.raises(ModelError, match="has 1 TANH and the source 2"):
        resolve_source(sketch("y = TANH(x)"), sketch("a = TANH(x); y = TANH(a)"))
    with pytest.raises(ModelError, match="FLOAT32"):
        resolve_source(sketch("y = TANH(x)"), sketch("y = TANH(x)", "float32"))


def test_other_weights_fit():
    retrained = Model.load(SOURCE.data.replace(b"\1" * 256, b"\2" * 256))
    assert retrained.data != SOURCE.data
    assert resolve_source(SOURCE, retrained) is resolve_source(CONVERTED, retrained) is retrained


@pytest.mark.parametrize(
    "name",
    [
        *("m_vela", "m_neutron", "m_converted", "m_edgetpu", "m_neutron_imx95", "m.vela"),
        *("m_imx95", "m_imx952", "m.imx95", "m_npu", "m_nxp", "m_imx95_neutron"),
    ],
)
def test_the_source_is_found_beside_the_file(tmp_path, name):
    (tmp_path / "m.tflite").write_bytes(SOURCE.data)
    (tmp_path / f"{name}.tflite").write_bytes(CONVERTED.data)
    assert measured(Model.load(tmp_path / f"{name}.tflite")).npu_ops == 4


def test_ultralytics_file_finds_its_int8_source_and_not_the_float_one(tmp_path):
    files = {"m": sketch("y = TANH(x)", "float32"), "m_int8": SOURCE, "m_nxp": CONVERTED}
    for name, model in files.items():
        (tmp_path / f"{name}.tflite").write_bytes(model.data)
    assert measured(Model.load(tmp_path / "m_nxp.tflite")).source.endswith("m_int8.tflite")


def test_the_real_imx95_detector_finds_its_source_and_has_a_reason_for_everything(shared):
    found = measured(Model.load(shared("field/models/yolov8n-int8.imx95.tflite")))
    assert found.summary == "224 of 256 operators (88%), 99.99% of MACs, 1 partition"
    for op in found.cpu_ops:
        assert ("layout" if op.name in ("TRANSPOSE", "RESHAPE") else "boxes") in op.reason


@pytest.mark.parametrize(("units", "reason"), [(1, "boxes"), (64, "not known")])
def test_joined_grids_are_box_decoding_unless_a_layer_follows(units, reason):
    graph, details = GraphBuilder(), {"dtype": "int8", "scale": 0.1}
    maps = [graph.tensor((1, side, side, 16), **details) for side in (4, 2)]
    code = graph.constant(np.frombuffer(MICROCODE, "uint8"), name="NeutronMicrocode")
    graph.op("NeutronGraph", [graph.input((1, 8), **details), code], maps, custom=b"")
    rows = [graph.tensor((1, anchors, 16), **details) for anchors in (16, 4)]
    for grid, flat in zip(maps, rows, strict=True):
        graph.op("RESHAPE", [grid, graph.constant(np.int32(graph.shape(flat)))], [flat])
    joined, result = (graph.tensor((1, 20, width), **details) for width in (16, units))
    graph.op("CONCATENATION", rows, [joined])
    graph.op("FULLY_CONNECTED", [joined, graph.constant(np.ones((units, 16), "int8"))], [result])
    reasons = {op.name: op.reason for op in measured(graph.build([result], "m.tflite")).cpu_ops}
    assert "layout" in reasons["RESHAPE"]
    assert reason in reasons["CONCATENATION"]
    assert reason in reasons["FULLY_CONNECTED"]


def test_a_file_converted_here_that_cannot_be_traced_has_an_unknown_share():
    rewritten = sketch("b:10 = NPU(x); c:10 = TANH(b); e:10 = NPU(c); y:10 = LOGISTIC(e)")
    found = measure_delegation(rewritten, SOURCE, get_stack("neutron"), loaded=False)
    assert (found.ratio, found.uses_npu, len(found.cpu_ops)) == (None, True, 2)
    assert found.caveats[0].startswith("share unknown: the converter's changes to source.tflite")
    judge_delegation(found)
    with pytest.raises(AssertionError, match="delegation-unknown") as error:
        judge_delegation(found, min_ratio=0.1)
    assert "source=" not in str(error.value)


LOG = "NeutronDelegate delegate: 4 nodes delegated out of 6 nodes with 2 partitions."
BOTH_NODES = [partition(CONVERTED, "x", "b"), partition(CONVERTED, "c", "e")]


@pytest.mark.parametrize(
    ("model", "source", "evidence", "caveats"),
    [
        (CONVERTED, SOURCE, {"nodes": BOTH_NODES}, []),
        (CONVERTED, SOURCE, {"loaded": False}, []),
        (CONVERTED, None, {"nodes": BOTH_NODES}, ["share unknown"]),
        (CONVERTED, SOURCE, {}, ["share from the converted file only"]),
        (CONVERTED, None, {}, ["share unknown", "share from the converted file only"]),
        (SOURCE, None, {}, ["share unknown"]),
        (
            SOURCE,
            None,
            {"output": LOG},
            ["share from a log line only"],
        ),
    ],
)
def test_weak_evidence_is_a_caveat(model, source, evidence, caveats):
    found = measured(model, source, **evidence)
    assert [text.partition(":")[0] for text in found.caveats] == caveats
    assert found.to_record()["caveats"] == found.caveats


def test_a_neighbour_that_does_not_fit_is_not_used(tmp_path):
    (tmp_path / "m.tflite").write_bytes(sketch("y = TANH(x)").data)
    (tmp_path / "m_neutron.tflite").write_bytes(CONVERTED.data)
    found = measured(Model.load(tmp_path / "m_neutron.tflite"))
    assert found.ratio is None
    assert "m.tflite does not fit" in found.doubt


def test_without_a_source_no_ratio_is_guessed(public_model, tmp_path):
    found = measured(Model.load(shutil.copy(public_model("ds_cnn_s_neutron_mcxn"), tmp_path)))
    assert (found.ratio, found.mac_ratio, found.npu_ops, found.total_ops) == (None,) * 4
    assert (found.partitions, found.uses_npu) == (1, True)
    assert [op.name for op in found.cpu_ops] == ["QUANTIZE", "SOFTMAX", "DEQUANTIZE"]


def test_a_file_of_compiled_nodes_alone_needs_no_source():
    found = measured(sketch("y = NPU(x)"))
    assert (found.ratio, found.total_ops) == (1.0, None)


@pytest.mark.parametrize("name", ["yolo", "mobilenet_v1_0.25_128_quant", "okay_nabu_v2"])
def test_the_stand_in_converters_output(public_model, tmp_path, name):
    source, output = YOLO if name == "yolo" else public_model(name), tmp_path / "out.tflite"
    flags = ["--convert-inputs-uint8-to-int8", "--convert-outputs-uint8-to-int8"]
    stand_in.main(["--input", str(source), "--output", str(output), "--target", "imx95", *flags])
    found = measured(Model.load(output), source)
    kinds = {op.name for op in found.operators if op.place == "npu"}
    assert found.mac_ratio == 1.0
    assert kinds <= {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "PAD"} | {
        "MAX_POOL_2D",
        "AVERAGE_POOL_2D",
    }
    assert kinds.isdisjoint(op.name for op in found.cpu_ops)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 99)), min_size=1))
def test_any_graph_maps_back_to_its_source(steps):
    """Each run of neighbouring ADDs becomes one node, which shows only what others read."""
    reads = [{f"t{n % (at + 1)}" for n in step[1:]} for at, step in enumerate(steps)]
    source, converted = [], []
    for taken, run in groupby(range(len(steps)), key=lambda at: steps[at][0]):
        run = list(run)
        kind = "ADD" if taken else "SUB"
        lines = [f"t{at + 1} = {kind}({' '.join(sorted(reads[at]))})" for at in run]
        inner, read = {f"t{at + 1}" for at in run}, set().union(*(reads[at] for at in run))
        shown = inner - (read - set().union(*reads[run[-1] + 1 :]))
        source += lines
        node = f"{' '.join(sorted(shown))} = NPU({' '.join(sorted(read - inner))})"
        converted += [node] if taken else lines
    found = measured(sketch(";".join(converted)), sketch(";".join(source)), loaded=False)
    assert places(found) == "".join("n" if step[0] else "c" for step in steps)
