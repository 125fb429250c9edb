"""From a finished run to a decision, by way of the operators."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from pytest_npu.checks.parity.decide import Decision, decide
from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun
from pytest_npu.checks.parity.measure.operators import check_operators
from pytest_npu.checks.parity.measure.summary import summarize
from pytest_npu.checks.parity.measurements import Measurements, OperatorCheck


@dataclass(frozen=True)
class JudgedRun:
    """A run, what was measured in it, and what was decided from that."""

    run: ComparisonRun
    measurements: Measurements
    decision: Decision

    def given(self, **evidence: Any) -> JudgedRun:
        """Decide again, with these fields of the measurements filled in."""
        measurements = replace(self.measurements, **evidence)
        return JudgedRun(self.run, measurements, decide(measurements))


def judge(run: ComparisonRun, origin: str, operators: OperatorCheck | None = None) -> JudgedRun:
    """The operators are checked if the options ask for that, unless they have been."""
    __tracebackhide__ = True
    if operators is None and (run.options.deep or (run.options.inner and run.calibrated)):
        operators = check_operators(run)
    measurements = summarize(run, origin, operators)
    return JudgedRun(run, measurements, decide(measurements))
