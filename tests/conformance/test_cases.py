import hashlib
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from fixtures.sim import DIGITS
from pytest_npu.conformance.cases import _pairwise, choose_cases, generated_cases, model_cases
from pytest_npu.conformance.recipes import RECIPES
from pytest_npu.errors import UsageError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.stacks import compiler_of

VELA = """
import glob
from ethosu.vela.vela import main
for path in glob.glob("*.tflite"):
    assert not main([path, "--accelerator-config", "ethos-u65-256"]), path
"""


def reference_outputs(case, model):
    graph = model.subgraphs[0]
    interpreter = Interpreter(
        model_content=model.data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    for sample in case.samples(model):
        for index, value in zip(graph.inputs, sample, strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        yield interpreter.get_tensor(graph.outputs[0])


def test_the_size_of_the_suite_is_as_documented(request):
    cases = generated_cases()
    quick = [case for case in cases if case.quick]
    assert len({case.id for case in cases}) == len(cases) >= 1000
    assert {(c.operator, c.variant) for c in quick} == {(c.operator, c.variant) for c in cases}
    manual = (request.config.rootpath / "docs" / "conformance.md").read_text()
    assert f"{len(cases):,} cases of {len(RECIPES)} operators" in manual
    assert f"{len(quick)} cases" in manual
    assert not set(RECIPES) - set(re.findall(r"\w+", manual))


def test_ids_do_not_change_by_accident():
    """Users' files of expected outcomes list them."""
    ids = [case.id for case in generated_cases()]
    assert all(re.fullmatch(r"[\w.-]+", name) for name in ids)
    assert hashlib.sha256(" ".join(ids).encode()).hexdigest()[:16] == "2d0183377065e120"


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("kind", "operand"), [("ARG_MAX", 1), ("ARG_MIN", -2), ("TOPK_V2", 5)])
def test_an_operator_that_chooses_gets_no_ties(kind, operand, dtype):
    graph = GraphBuilder()
    shape = (1, 2304) if kind == "TOPK_V2" else (1, 2304, 3)
    values = graph.input(shape, dtype, scale=0.1)
    result = graph.tensor((1, 3), "int32")
    graph.op(kind, [values, graph.constant(np.int32([operand]))], [result])
    (case,) = model_cases(graph.build([result], "m.tflite"))
    winners, places = (operand if kind == "TOPK_V2" else 1), set()
    for (sample,) in case.samples(case.build()):
        assert (sample.shape, sample.dtype) == (shape, dtype)
        ranked = sample.astype(int) * (1 if kind == "ARG_MIN" else -1)
        assert np.diff(np.sort(ranked, 1)[:, : winners + 1], axis=1).min() >= 3
        places.add(ranked.argmin(1).flat[0])
    assert len(places) > 16


def test_every_two_values_meet():
    parameters = RECIPES["CONV_2D"].parameters
    chosen = list(_pairwise(parameters, "seed"))
    assert chosen[0] == {name: values[0] for name, values in parameters.items()}
    for a, b in itertools.combinations(parameters, 2):
        met = {(values[a], values[b]) for values in chosen}
        assert met == set(itertools.product(parameters[a], parameters[b]))


def test_each_case_is_one_operator_whose_output_follows_its_input():
    for number, case in enumerate(generated_cases()):
        if case.quick or number % 4 == 0:
            model = case.build()
            graph = model.subgraphs[0]
            assert [op.name for op in graph.operators] == [case.operator]
            assert model_cases(model)[0].variant == case.variant, case.id
            outputs = np.array(list(reference_outputs(case, model)), int)
            assert outputs.shape[1:] == graph.tensors[graph.outputs[0]].shape, case.id
            assert outputs.std(axis=0).mean() > (0.5 if case.operator == "ARG_MAX" else 3), case.id


def test_no_channel_of_a_convolution_is_hidden_by_its_relu():
    for case in generated_cases():
        if "CONV_2D" in case.operator and "act_relu" in case.id and "-c3-" in case.id:
            outputs = np.array(list(reference_outputs(case, case.build())), int)
            zero = 0 if case.variant == "uint8" else -128
            assert outputs.mean(axis=(0, 1, 2, 3)).min() > zero + 2, case.id


def test_a_case_is_the_same_each_time():
    case = next(case for case in generated_cases() if case.operator == "CONV_2D")
    model = case.build()
    assert case.build().data == model.data
    np.testing.assert_array_equal(case.samples(model), case.samples(model))


def test_real_vela_accepts_a_case_of_each_operator_and_variant(tmp_path):
    pytest.importorskip("ethosu.vela")
    cases = {(case.operator, case.variant): case for case in reversed(generated_cases())}.values()
    for case in cases:
        (tmp_path / f"{case.id}.tflite").write_bytes(case.build().data)
    vela = subprocess.run([sys.executable, "-c", VELA], cwd=tmp_path, capture_output=True)
    assert vela.returncode == 0, vela.stderr.decode()
    compiled = [Model.load(tmp_path / "output" / f"{case.id}_vela.tflite") for case in cases]
    taken = [model for model in compiled if model.subgraphs[0].operators[0].name == "ethos-u"]
    assert len(taken) > 0.8 * len(cases)
    assert all(map(compiler_of, taken))


def test_a_model_is_cut_into_its_operators():
    cases = choose_cases([str(DIGITS)], [], quick=False)
    operators = Model.load(DIGITS).subgraphs[0].operators
    assert [case.id for case in cases] == [
        f"{op.name}-digits_int8-op{op.index}" for op in operators
    ]
    for case in cases:
        first, *others = reference_outputs(case, case.build())
        assert any((first != other).any() for other in others), case.id
    quick = choose_cases([str(DIGITS)], ["conv_2d", "ADD"], quick=True)
    assert [case.id for case in quick] == ["CONV_2D-digits_int8-op0", "ADD-digits_int8-op3"]


def test_a_float_input_with_a_leftover_scale_has_no_range(tmp_path):
    graph = GraphBuilder()
    source = graph.input((1, 16), "float32", scale=0.1)
    model = graph.build(graph.op("TANH", [source], graph.tensor((1, 16), "float32")))
    (tmp_path / "net.tflite").write_bytes(model.data)
    (case,) = choose_cases([str(tmp_path / "net.tflite")], [], quick=False)
    assert not case.obstacle
    assert case.samples(case.build()) is None


def test_a_trained_layer_gets_inputs_that_do_not_saturate_it(public_model):
    case = choose_cases([str(public_model("okay_nabu_v2"))], ["FULLY_CONNECTED"], quick=True)[0]
    assert len(np.unique(list(reference_outputs(case, case.build())))) > 4


@pytest.mark.parametrize(
    ("name", "operator", "obstacle"),
    [
        ("coco_ssd_mobilenet_v1_quant", "TFLite_Detection_PostProcess", "custom operator"),
        ("dilated_conv_dynamic", "CONV_2D", "only known when the whole model runs"),
        ("multi_subgraphs_while", "WHILE", "control flow"),
        ("okay_nabu_v2", "VAR_HANDLE", "without inputs"),
        ("okay_nabu_v2", "READ_VARIABLE", "cannot be made up"),
    ],
)
def test_an_operator_that_cannot_stand_alone_says_why(public_model, name, operator, obstacle):
    cases = choose_cases([str(public_model(name))], [operator], quick=False)
    assert cases
    assert all(obstacle in case.obstacle for case in cases)


def test_a_choice_that_cannot_be_met_is_refused(tmp_path, public_model):
    with pytest.raises(UsageError, match="Did you mean 'CONV_2D'"):
        choose_cases([], ["CONV2D"], quick=False)
    twin = tmp_path / DIGITS.name
    twin.write_bytes(DIGITS.read_bytes())
    with pytest.raises(UsageError, match="same name"):
        choose_cases([str(DIGITS), str(twin)], [], quick=False)
    with pytest.raises(UsageError, match="is converted"):
        choose_cases([str(public_model("person_detect_vela"))], [], quick=False)
