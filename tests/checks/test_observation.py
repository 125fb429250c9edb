"""The checks judge an observation that is built by hand, with no board and no runtime."""

import pytest

from pytest_npu import CheckFailed, UsageError
from pytest_npu.checks.delegation import Delegation
from pytest_npu.checks.latency import Latency
from pytest_npu.checks.observation import Observation
from pytest_npu.checks.table import CHECKS, get_check
from pytest_npu.plugin.suites_settings import ModelSettings
from pytest_npu.schema import validate


def seen(**facts):
    delegation = Delegation(29, 31, 29 / 31, 1.0, 1, "graph", uses_npu=True)
    return Observation("model", delegation, **{"inferences": 1, **facts})


def judge(name, observation, **given):
    check = get_check(name)
    check.judge(observation, [check.parse(given)])


@pytest.mark.parametrize(
    ("facts", "given", "words"),
    [
        ({}, {"min_ratio": 0.95}, "at least 95% is required"),
        ({"inferences": 0}, {}, "The model never ran"),
        ({"partitions_lost": 1}, {}, "1 NPU partition ran on the CPU"),
    ],
)
def test_requires_delegation(facts, given, words):
    judge("delegation", seen(), min_ratio=0.9)
    with pytest.raises(CheckFailed, match=words):
        judge("delegation", seen(**facts), **given)


def test_what_was_not_measured_meets_no_requirement():
    judge("latency", seen(latency=Latency.of(9, [1.0, 2.0])), max_ms=5)
    with pytest.raises(CheckFailed, match="Latency was not measured"):
        judge("latency", seen(), max_ms=5)
    with pytest.raises(CheckFailed, match="Parity was not measured"):
        judge("parity", seen())


def test_a_marker_and_the_settings_share_their_limits():
    check = get_check("delegation")
    assert check.parse({"max_partitions": 0}) == ModelSettings(max_partitions=0).options(
        "delegation"
    )
    for parse in (check.parse, lambda given: validate(ModelSettings, given)):
        with pytest.raises(UsageError, match=r"^max_partitions must be a whole number, not -1$"):
            parse({"max_partitions": -1})


@pytest.mark.parametrize("name", CHECKS)
def test_the_help_of_each_marker_names_its_arguments(name):
    assert all(f"{argument}=" in CHECKS[name] for argument in get_check(name).positional())
