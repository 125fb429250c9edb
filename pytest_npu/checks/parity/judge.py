"""Asking ``decide``, and measuring what it asks for in return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from pytest_npu.checks.parity.decide import Answer, Decision, NeedOperators, decide
from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun
from pytest_npu.checks.parity.measure.operators import check_operators
from pytest_npu.checks.parity.measurements import Measurements


@dataclass(frozen=True)
class JudgedRun:
    """A run, what was measured in it, and what was decided from that."""

    run: ComparisonRun
    measurements: Measurements
    decision: Decision

    def given(self, **evidence: Any) -> JudgedRun:
        """Decide again, with these fields of the measurements filled in."""
        return judge(self.run, replace(self.measurements, **evidence))


def judge(run: ComparisonRun, measurements: Measurements) -> JudgedRun:
    __tracebackhide__ = True
    while isinstance(answer := decide(measurements), NeedOperators):
        measurements = with_operators(run, measurements, answer)
    return JudgedRun(run, measurements, answer)


def with_operators(run: ComparisonRun, m: Measurements, asked: Answer) -> Measurements:
    """The measurements with each operator checked alone. That is done at most once."""
    wrong = wrong_tensors(run, asked)
    every = bool(asked.breaches) or m.constants_differ
    return m if m.operators else replace(m, operators=check_operators(run, wrong, every=every))


def wrong_tensors(run: ComparisonRun, found: Answer) -> list[int]:
    """The tensors beyond their limits; or all the outputs, if an error such as a score has none."""
    wrong = [breach.index for breach in found.breaches if breach.index is not None]
    return wrong or list(run.entry.graph.outputs if found.breaches else ())
