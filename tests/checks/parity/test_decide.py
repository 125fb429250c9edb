"""The rules, on measurements written by hand. No model is loaded and no process starts."""

from dataclasses import replace

import pytest

from pytest_npu.checks.parity.decide import decide
from pytest_npu.checks.parity.measurements import (
    OperatorError,
    LimitUse,
    Measurements,
    OperatorCheck,
    TaskMeasurement,
    TensorMeasurement,
)
from pytest_npu.checks.parity.variation import Variation
from pytest_npu.checks.parity_options import check_options

WEAK = Variation(constant_would_pass=True)
SOUND = OperatorCheck(reproduced=frozenset({0}))


def tensor(ratio=0.2, *, gradual=True, guessed=False, **fields):
    return TensorMeasurement(
        "y", "output 'y'", LimitUse(ratio, "is off", gradual, guessed), **fields
    )


def measured(*tensors, options=None, **fields):
    options = check_options(**options or {})
    return Measurements(dict(enumerate(tensors)), options, "given", 16, "16 inputs", **fields)


def wrong_operator(ratio, has_macs=True):
    fault = Fault(3, 7, "the result of CONV_2D 3", LimitUse(ratio, "is off"), has_macs)
    return replace(SOUND, faults=[fault])


def test_a_small_error_passes_and_needs_nothing_more():
    decision = decide(measured(tensor(0.55)))
    assert (decision.status, decision.caveats, decision.notes) == ("passed", [], [])
    assert not (decision.wants_other_inputs or decision.recheck)


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (tensor(4.01), "is off"),
        (tensor(float("nan")), "is off"),
        (tensor(1.01, gradual=False, user_limit=True), "is off"),
        (tensor(broken="holds NaN"), "holds NaN"),
        (tensor(unstable=True), "changes between two runs"),
        (tensor(variation=Variation(npu_constant=True)), "does not follow the input"),
        (tensor(variation=Variation(npu_uniform=True), user_limit=True), "one and the same value"),
    ],
)
def test_errors_that_no_operator_could_excuse(wrong, text):
    decision = decide(measured(wrong))
    assert decision.status == "failed"
    assert text in decision.breaches[0].text


@pytest.mark.parametrize(
    ("operators", "status"),
    [
        (SOUND, "passed"),
        (OperatorCheck(), "failed"),
        (OperatorCheck(problem="no converter"), "failed"),
        (wrong_operator(1.1), "failed"),
    ],
)
def test_a_doubtful_error_passes_only_if_sound_operators_add_up_to_it(operators, status):
    m = measured(tensor(4.0))
    assert [breach.index for breach in decide(m).breaches] == [0]
    assert isinstance(decide(m), NeedOperators)
    decision = decide(replace(m, operators=operators))
    assert decision.status == status
    assert any("400% of its limit" in c for c in decision.caveats) == (status == "passed")


@pytest.mark.parametrize("options", [{"inner": False}, {"expected": [1]}, {"reference": "a.b"}])
def test_operators_are_not_asked_for_where_they_cannot_be_checked(options):
    assert decide(measured(tensor(1.1), options=options)).status == "failed"
    assert decide(measured(tensor(0.9), options=options)).status == "passed"


@pytest.mark.parametrize(
    ("ratio", "has_macs", "status"),
    [(1.5, True, "passed"), (1.6, True, "failed"), (4, False, "passed"), (4.1, False, "failed")],
)
def test_an_unusual_error_fails_only_for_a_grossly_wrong_operator(ratio, has_macs, status):
    m = measured(tensor(0.56))
    assert decide(m) == NeedOperators([])
    assert decide(replace(m, operators=wrong_operator(ratio, has_macs))).status == status


@pytest.mark.parametrize("fields", [{"options": {"deep": True}}, {"constants_differ": True}])
def test_any_wrong_operator_fails_a_strict_check(fields):
    m = measured(tensor(), **fields)
    assert decide(m) == NeedOperators([])
    assert decide(replace(m, operators=SOUND)).status == "passed"
    assert decide(replace(m, operators=wrong_operator(1.01))).status == "failed"
    unchecked = decide(replace(m, operators=OperatorCheck(problem="no room")))
    assert "no room" in (unchecked.caveats[0] if m.constants_differ else unchecked.reason[0])


def test_doubts_come_in_order_and_never_hide_a_failure():
    task = TaskMeasurement("top-1", LimitUse(0, ""), reference_scores_zero=True)
    doubts = {
        "back to the CPU": ({}, {"partitions_lost": 1}),
        "gives NaN": ({"reference_nan": True}, {}),
        "gives zeros": ({}, {"zeros_from": "BATCH_MATMUL 0"}),
        "nothing tells": ({"ratio": 9, "guessed": True}, {}),
        "scores 0": ({}, {"task": task}),
        "a constant output": ({"variation": WEAK}, {}),
        "off by 9 steps": ({"unexplained": "9 steps"}, {}),
    }
    own, whole = {}, {"options": {"inner": False}}
    for cause, (more_own, more_whole) in reversed(doubts.items()):
        own, whole = own | more_own, whole | more_whole
        decision = decide(measured(tensor(**own), **whole))
        assert (decision.status, cause in decision.reason[0]) == ("inconclusive", True), cause
        assert decide(measured(tensor(**own), tensor(5), **whole)).status == "failed"


def test_inputs_on_which_a_constant_would_pass():
    m = measured(tensor(variation=WEAK))
    assert (decide(m).status, decide(m).wants_other_inputs) == ("inconclusive", True)
    assert decide(replace(m, supplemented=True)).status == "passed"
    beside_another = decide(measured(tensor(variation=WEAK), tensor()))
    assert beside_another.caveats == ["a constant would have passed for output 'y'"]
    with_a_head = decide(measured(tensor(variation=WEAK), tensor(role="head", feeds={0})))
    assert (with_a_head.status, with_a_head.caveats) == ("passed", [])


def test_an_output_that_repeats_under_a_users_limit_is_rechecked():
    repeats = Variation(npu_repeats=True)
    first = measured(tensor(user_limit=True, variation=repeats))
    assert (decide(first).status, decide(first).recheck) == ("passed", [0])
    assert decide(replace(first, unconfirmed=["y"])).caveats
    dead = decide(measured(tensor(9, variation=repeats), recheck_of="given"))
    assert [breach.text for breach in dead.breaches] == ["output 'y' does not follow the input"]
    assert not decide(measured(tensor(9), recheck_of="given")).breaches


def test_the_task_is_reported_first_and_then_the_outputs():
    task = TaskMeasurement("top-1", LimitUse(2, "dropped"))
    decision = decide(measured(tensor(5), tensor(99, role="waypoint"), tensor(6), task=task))
    assert [breach.index for breach in decision.breaches] == [None, 2, 0, 1]
