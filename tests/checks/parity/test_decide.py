"""The rules, on measurements written by hand. No model is loaded and no process starts."""

from dataclasses import replace

import pytest

from pytest_npu.checks.parity.decide import decide
from pytest_npu.checks.parity.measurements import (
    LimitUse,
    Measurements,
    OperatorCheck,
    OperatorError,
    Repeats,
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


def with_operator(ratio):
    return replace(SOUND, errors=[OperatorError(3, 7, "CONV_2D 3", LimitUse(ratio, "is off"))])


def test_a_small_error_passes_and_needs_nothing_more():
    decision = decide(measured(tensor(1), operators=with_operator(1)))
    assert (decision.status, decision.caveats, decision.notes) == ("passed", [], [])
    assert not (decision.wants_other_inputs or decision.wants_more_samples or decision.recheck)


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (tensor(4.01), "is off"),
        (tensor(float("nan")), "is off"),
        (tensor(1.01, gradual=False, user_limit=True), "is off"),
        (tensor(broken="holds NaN"), "holds NaN"),
        (tensor(variation=Variation(npu_constant=True)), "does not follow the input"),
        (tensor(variation=Variation(npu_uniform=True), user_limit=True), "one and the same value"),
    ],
)
def test_errors_that_no_operator_could_excuse(wrong, text):
    decision = decide(measured(wrong, operators=SOUND))
    assert decision.status == "failed"
    assert text in decision.breaches[0].text


@pytest.mark.parametrize(
    ("operators", "status"),
    [
        (SOUND, "passed"),
        (OperatorCheck(), "failed"),
        (OperatorCheck(problem="no converter"), "failed"),
        (with_operator(1.1), "failed"),
        (replace(SOUND, saw_worst=False), "failed"),
        (replace(SOUND, problem="no room", checked=1), "failed"),
        (None, "failed"),
    ],
)
def test_an_error_beyond_its_limit_passes_only_if_sound_operators_add_up_to_it(operators, status):
    decision = decide(measured(tensor(4.0), operators=operators))
    assert decision.status == status
    assert any("400% of its limit" in c for c in decision.caveats) == (status == "passed")


@pytest.mark.parametrize("options", [{"expected": [1]}, {"reference": "a.b"}])
def test_operators_excuse_no_error_against_another_reference(options):
    assert decide(measured(tensor(1.1), options=options, operators=SOUND)).status == "failed"


def test_a_wrong_operator_fails_whatever_the_outputs():
    assert decide(measured(tensor(), operators=with_operator(1.01))).status == "failed"


def test_operators_that_went_unchecked_ask_for_more_samples_and_are_named():
    some = replace(SOUND, problem="no room", checked=3, total=9)
    decision = decide(measured(tensor(), operators=some))
    assert decision.wants_more_samples
    assert decision.caveats == ["only 3 of 9 operators were checked: no room"]
    assert (
        decide(measured(tensor(), operators=some, options={"deep": True})).status == "inconclusive"
    )


def test_operators_vouch_for_an_output_that_barely_changes_but_not_for_a_constant():
    assert decide(measured(tensor(variation=WEAK), operators=SOUND)).status == "passed"
    constant = tensor(variation=replace(WEAK, npu_changed=False))
    assert decide(measured(constant, operators=SOUND)).status == "inconclusive"


def test_repeats_that_differ_fail_and_too_few_give_the_rate_that_they_rule_out():
    def after(repeats):
        return decide(measured(tensor(), operators=SOUND, repeats=repeats))

    assert (after(Repeats(300, 300)).status, after(Repeats(300, 300)).caveats) == ("passed", [])
    assert after(Repeats(300, 40, [0])).status == "failed"
    assert after(Repeats(300, 90)).caveats[0].endswith("errors more frequent than 1 in 20")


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
    decision = decide(measured(tensor(5), tensor(99, role="head"), tensor(6), task=task))
    assert [breach.index for breach in decision.breaches] == [None, 2, 0, 1]
