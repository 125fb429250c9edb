"""Parity of inferences that were only seen: there is no NPU at hand to run anything again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

from pytest_npu.checks.parity.check import on_samples
from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.judge import JudgedRun
from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun
from pytest_npu.checks.parity.measure.probes import Unavailable
from pytest_npu.checks.parity.render import render
from pytest_npu.checks.parity.result import Parity
from pytest_npu.checks.parity.values import Sample
from pytest_npu.checks.parity_options import ParityOptions
from pytest_npu.checks.subject import Subject
from pytest_npu.model import Model

_BLAME = "to find the operator, load the model with npu_interpreter and call blame()"
_FRAMES = "give the program several frames that have clearly different results"


def _no_board(*_: Any) -> NoReturn:
    raise Unavailable("the inferences were only observed")


def compare_observed(
    model: Model,
    samples: Iterable[Sample],
    options: ParityOptions,
    rows: tuple[tuple[str, str], ...],
    artifacts: Path,
) -> Parity:
    """Compare each sample's ``observed`` outputs with what the host makes of its inputs."""
    __tracebackhide__ = True
    openers = (_no_board,) * 3
    subject = Subject(cast(Any, None), model, model, frozenset(), *openers, artifacts, rows)
    outputs_only = options.model_copy(update={"inner": False})
    run = ComparisonRun(subject, EntryPoint.between(model, model, 0), outputs_only)
    outcome = on_samples(run, samples, "recorded")
    return render(_final(outcome) if isinstance(outcome, JudgedRun) else outcome)


def _final(judged: JudgedRun) -> JudgedRun:
    """Settle what other inputs would have settled, and give remedies that need none."""
    tensors, inputs = judged.measurements.tensors, judged.measurements.inputs
    judged = judged.given(unconfirmed=[tensors[index].name for index in judged.decision.recheck])
    decision = judged.decision
    cause = decision.reason[0] if decision.reason else ""
    if decision.breaches and not judged.measurements.zeros_from:
        decision = replace(decision, reason=(cause, _BLAME))
    elif decision.wants_other_inputs:
        decision = replace(decision, reason=(cause, _FRAMES))
    elif not cause and all(tensor.variation.constant_would_pass for tensor in tensors.values()):
        reason = f"a constant output would have passed on {inputs}", _FRAMES
        decision = replace(decision, status="inconclusive", reason=reason)
    return replace(judged, decision=decision)
