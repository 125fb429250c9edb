"""Limits and references that the user chooses."""

import re

import numpy as np
import pytest

from fixtures.sim import DIGITS
from pytest_npu.checks.parity_options import check_options
from pytest_npu.errors import UsageError
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.quantize import quantize


def two_heads():
    rng, graph = np.random.default_rng(0), GraphBuilder()
    hidden = graph.dense(graph.input([1, 32]), rng.normal(size=(32, 32)), activation="RELU")
    outputs = [graph.dense(hidden, rng.normal(size=(20, 32)), name=name) for name in "ab"]
    model = graph.build(outputs, "float.tflite")
    return model, quantize(model, [[x] for x in rng.uniform(-1, 1, (64, 1, 32))], "int8")


@pytest.mark.parametrize(
    ("tight", "loose"),
    [
        ({"max_steps": 0}, {"max_steps": 60}),
        ({"atol": 1e-4}, {"atol": 0.25}),
        ({"rtol": 1e-3}, {"rtol": 1, "atol": 0.05}),
        ({"min_cosine": 1}, {"min_cosine": 0.9}),
        ({"min_snr_db": 90}, {"min_snr_db": 5}),
    ],
)
def test_each_limit_passes_and_fails(load, digits, tight, loose):
    npu = load()
    assert npu.compare(digits[0][:32], **loose).passed
    result = npu.compare(digits[0][:32], **tight)
    assert result.status == "failed"
    assert next(iter(tight)) in result.message.splitlines()[0]


def test_top_k_agreement(load, digits):
    def check(**limits):
        return load(DIGITS, "one-in:6").compare(digits[0][:8], repeats=0, **limits)

    assert "% of 8 rankings" in check(top_k=1).message
    assert check(min_agreement=7 / 8).passed
    assert not check(min_agreement=0.9).passed
    assert check(top_k=9).passed


def test_every_limit_that_a_failure_offers_would_have_passed(load):
    npu = load()
    (line,) = re.findall("would pass with (.*)", npu.compare(max_steps=0).message)
    offers = dict(offer.split("=") for offer in line.split(", or "))
    assert list(offers) == ["max_steps", "atol", "min_cosine", "min_snr_db"]
    for name, value in offers.items():
        assert npu.compare(**{name: float(value)}).passed, name
    assert not npu.compare(max_steps=float(offers["max_steps"]) - 1).passed


def test_no_limit_is_loose_enough_for_a_frozen_output(load):
    assert "does not follow the input" in load(DIGITS, "frozen-output").compare(atol=9).message


def test_settings_for_one_output(load):
    npu = load(two_heads()[1], "bad-op:b")
    assert not npu.compare().passed
    assert npu.compare(per_output={"b": {"ignore": True}}).passed
    assert npu.compare(per_output={1: {"max_steps": 255}}).passed
    assert not npu.compare(max_steps=255, per_output={"b": {"max_steps": 3}}).passed
    with pytest.raises(UsageError, match=r"names 'c'; the outputs are \['a', 'b', 0, 1\]"):
        npu.compare(per_output={"c": {"atol": 1}})
    with pytest.raises(UsageError, match=r"no output .* is left"):
        npu.compare(per_output={n: {"ignore": True} for n in (0, 1)})


def test_steps_mean_nothing_for_a_float_model(load):
    with pytest.raises(UsageError, match="use atol"):
        load(two_heads()[0]).compare(max_steps=1)


def test_the_boards_cpu_as_the_reference(load):
    result = load().compare(reference="board")
    assert (result.status, result.reference) == ("passed", "the board's CPU")
    assert load(DIGITS, "bad-op:CONV_2D").compare(reference="board").status == "failed"


def test_the_float_model_as_the_reference(load, tmp_path):
    exact, quantized = two_heads()
    path = tmp_path / "float.tflite"
    path.write_bytes(exact.data)
    result = load(quantized).compare(reference=path)
    assert (result.status, result.reference) == ("passed", f"{path} on the host")
    failure = load(quantized, "bad-op:a").compare(reference=path, inner=False)
    inputs, expected = (failure.replay / f"{name}.npz" for name in ("inputs", "expected"))
    assert load(quantized).compare(inputs, expected=expected, min_cosine=0.9).passed
    with pytest.raises(UsageError, match="outputs"):
        load().compare(reference=path)


def test_a_failure_can_be_replayed_from_what_it_saved(load):
    replay = load(DIGITS, "bad-op:CONV_2D").compare().replay
    inputs, expected, seen = (replay / f"{name}.npz" for name in ("inputs", "expected", "npu"))
    faulty = load(DIGITS, "bad-op:CONV_2D")
    assert faulty.compare(inputs, expected=seen, max_steps=0).passed
    assert faulty.compare(inputs, expected=expected, inner=False).status == "failed"
    result = load().compare(inputs, expected=expected)
    assert (result.status, result.reference) == ("passed", "the stored outputs")
    assert load().compare(inputs, expected=seen).status == "failed"


@pytest.mark.parametrize("name", ["mnist_lstm_int8", "okay_nabu_v2"])
def test_the_replay_of_a_stateful_model_starts_from_its_last_reset(load, public_model, name):
    model, options = public_model(name), {"board": "sim-imx8mp"}
    replay = load(model, "frozen-output", **options).compare().replay
    inputs, expected = (replay / f"{name}.npz" for name in ("inputs", "expected"))
    assert load(model, **options).compare(inputs, expected=expected).passed
    with np.load(inputs) as saved:
        assert len(saved["arr_0"]) == 64


def test_a_failure_that_cannot_be_saved_is_still_reported(load, tmp_path):
    npu = load(DIGITS, "zero-output")
    (tmp_path / "artifacts").write_text("a file in the folder's place")
    result = npu.compare()
    assert (result.status, result.replay) == ("failed", None)
    assert "could not be saved" in result.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_step": 1}, "Did you mean 'max_steps'"),
        ({"atol": -1}, "atol must be a number, 0 or more"),
        ({"atol": float("nan")}, "atol must be"),
        ({"min_cosine": 99}, "from -1 to 1"),
        ({"samples": 0}, "1 or more"),
        ({"samples": 10**30}, "at most a billion"),
        ({"atol": 10**400}, "atol must be"),
        ({"atol": np.float32("inf")}, "atol must be"),
        ({"deep": "yes"}, "True or False"),
        ({"reference": "cpu"}, "'host', 'board'"),
        ({"max_drop": 0.1}, "needs labels or a task"),
        ({"labels": [1], "max_drop": 5}, "a share from 0 to 1"),
        ({"labels": [1], "min_score": 90}, "min_score must be a share from 0 to 1"),
        ({"labels": np.array(3)}, "labels must be arrays, an iterable or a file"),
        ({"labels": len}, "labels must be"),
        ({"per_output": {0: {"tol": 1}}}, "setting of output 0"),
        ({"expected": [1], "reference": "board"}, "not both"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(UsageError, match=message):
        check_options(**options)
