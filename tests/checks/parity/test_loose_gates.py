"""Wide limits and few samples must not add up to a gate that cannot fail."""

import numpy as np
import pytest

from fixtures.sim import DIGITS
from pytest_npu.checks.parity import compare
from pytest_npu.errors import UsageError
from pytest_npu.model.tflite.build import GraphBuilder


def test_a_blank_output_fails_on_one_input_whatever_the_limit(load, digits):
    assert load().compare(digits[0][:1], max_steps=255).passed
    result = load(DIGITS, "zero-output").compare(digits[0][:1], max_steps=255)
    assert (result.status, "one and the same value" in result.message) == ("failed", True)


@pytest.mark.parametrize(("classes", "top_k"), [(1, 1), (2, 5), (None, 1)])
def test_top_k_that_cannot_fail_leaves_the_default_check(fake, load, classes, top_k):
    graph, weights = GraphBuilder(), np.random.default_rng(0).normal(size=(classes or 8, 4))
    output = graph.dense(graph.input([1, 4]), weights)
    if classes is None:
        chosen = graph.tensor([1], "int32")
        output = graph.op("ARG_MAX", [output, graph.constant(1)], chosen, output_type="INT32")
    model = graph.build(output)
    assert "top_k cannot fail" in load(model).assert_parity(top_k=top_k).message
    wrong = fake(model, lambda outputs, _: [9 - outputs[0]])
    assert compare(wrong, top_k=top_k).status == "failed"


def test_a_task_alone_needs_answers_that_differ(load, digits):
    options = {"task": "top1", "per_output": {0: {"ignore": True}}}
    assert not load().assert_parity(digits[0][:12], **options).findings
    zeros = digits[0][digits[1] == 0]
    assert load(DIGITS, "zero-output").compare(zeros, **options).status == "inconclusive"


def test_losing_the_only_sample_is_a_drop(load, digits):
    x, y = (column[digits[1] == 7][:1] for column in digits)
    result = load(DIGITS, "zero-output").compare(x, labels=y, max_steps=255)
    assert result.task["drop"] == 1 > result.task["max_drop"]


def test_labels_that_the_reference_never_meets_prove_nothing(load, digits):
    x, y = (column[:12] for column in digits)
    assert load().compare(x, labels=(y + 1) % 10).status == "inconclusive"
    with pytest.raises(UsageError, match="a class from 0 to 9"):
        load().compare(x, labels=y + 10)


def test_a_reproducer_that_cannot_run_is_no_wrong_result(reproduce, load):
    result = reproduce(load(DIGITS, "bad-op:CONV_2D").blame(), "--delegate", "absent.so")
    assert (result.returncode, "cannot run the model" in result.stderr) == (2, True)


@pytest.mark.parametrize("limit", [{"max_steps": 16}, {"top_k": 1}, {"min_cosine": 0.9}])
@pytest.mark.parametrize("copies", [1, 50])
def test_a_frozen_output_fails_under_a_limit_on_like_inputs(load, digits, limit, copies):
    alike = digits[0][:1].repeat(copies, 0)
    assert load().assert_parity(alike, **limit).samples == copies
    result = load(DIGITS, "frozen-output").compare(alike, **limit)
    assert (result.status, "does not follow the input" in result.message) == ("failed", True)


def test_one_generated_input_under_a_limit_does_not_hide_a_frozen_output(load):
    assert load(DIGITS, "frozen-output").compare(samples=1, max_steps=255).status == "failed"


def test_inputs_that_look_for_a_frozen_output_are_held_to_no_limit(load, digits):
    npu = load(DIGITS, "bad-op:FULLY_CONNECTED")
    assert npu.compare(digits[0][:1], max_steps=255).passed
    assert npu.compare().status == "failed"


@pytest.mark.parametrize("name", ["mnist_lstm_int8", "okay_nabu_v2", "face_detection_ptq"])
@pytest.mark.parametrize("fault", ["frozen-output", "zero-output"])
def test_one_input_hides_no_dead_npu_behind_state_or_decisions(load, public_model, name, fault):
    npu = load(public_model(name))
    (tensor,) = npu.get_input_details()
    one = np.full(tensor["shape"], 100, tensor["dtype"])
    assert npu.compare(one, atol=1000, repeats=1).passed
    assert load(public_model(name), fault).compare(one, atol=1000, repeats=1).status == "failed"


def test_an_output_without_a_limit_is_named_when_it_proves_nothing(load):
    graph = GraphBuilder()
    x, weights = graph.input([1, 4]), np.random.default_rng(0).normal(size=(8, 4))
    npu = load(graph.build([graph.dense(x, weights), graph.dense(x, -weights)]))
    result = npu.compare(np.ones((1, 4)), per_output={0: {"atol": 5}})
    assert result.status == "inconclusive"
    assert npu.get_output_details()[1]["name"] in result.findings[0].cause
