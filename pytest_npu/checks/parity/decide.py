"""From measurements to a status. It is pure: it loads nothing, runs nothing and writes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_npu.checks.parity.measurements import LimitUse, Measurements, TensorMeasurement
from pytest_npu.checks.parity.values import listed
from pytest_npu.text import count, percent

Status = Literal["passed", "failed", "inconclusive"]

#: Up to this many times its limit, an error may be rounding that built up.
DOUBTFUL = 4.0
#: Above this share of its limit, an error is unusual enough to check the operators too.
UNUSUAL = 0.55
#: The user did not ask for that check, so an operator must be this many times beyond rounding.
#: The second figure is for sums of products, which leave an NPU less freedom than its tables do.
GROSS = (4.0, 1.5)

_BLAME = "call blame(), or run pytest with --npu-blame, to find the operator and get a reproducer"
_INPUTS = (
    "pass inputs that give clearly different results, such as real samples of several classes; "
    "or none, to have them generated"
)
_REAL_INPUTS = "pass real inputs that give clearly different results: assert_parity(inputs)"
_OWN_LIMIT = "set a limit of your own, such as max_steps, min_cosine or (for a task) max_drop"
_LABELS = "check the labels (a background class shifts them by one) and the preprocessing"


@dataclass(frozen=True)
class Breach:
    """An error beyond its limit. It has no tensor's index if it is the task's or an operator's."""

    index: int | None
    text: str
    use: LimitUse


@dataclass(frozen=True)
class NeedOperators:
    """A request to fill in ``Measurements.operators``, to explain these errors, and ask again."""

    breaches: Sequence[Breach]


@dataclass(frozen=True)
class Decision:
    """A status with its reasons. The last three fields say what other inputs could still show."""

    status: Status
    #: The cause and the remedy, unless it passed.
    reason: tuple[str, str] | None
    #: By tensor index.
    uses: dict[int, LimitUse]
    #: The errors that fail the check, the most important first.
    breaches: list[Breach]
    #: Errors beyond limits that could not be calibrated. They are neither a pass nor a mismatch.
    unproven: list[Breach]
    #: Errors beyond their limits were excused as rounding that built up.
    built_up: bool
    caveats: list[str]
    notes: list[str]
    #: The names of the calibrated outputs for which a constant would have passed.
    constant_would_pass: list[str]
    #: Nothing is wrong, but a constant would have passed for every calibrated output.
    wants_other_inputs: bool
    #: Outputs that met a user's limit while repeating themselves. The NPU may be dead.
    recheck: list[int]


Answer = Decision | NeedOperators


def decide(m: Measurements) -> Answer:
    """Apply the rules in order. docs/how-parity-works.md lists them under the same numbers."""
    caveats, notes, operators = list(m.caveats), list(m.notes), m.operators
    # 1. Hold each tensor, and the task, to its limit.
    uses = {index: _limit_use(tensor) for index, tensor in m.tensors.items()}
    breaches = _breaches(m, uses)

    # 2. Excuse errors that correct operators add up to.
    built_up = False
    if breaches and m.options.may_check_operators and all(_doubtful(m, b) for b in breaches):
        if operators is None:
            return NeedOperators(breaches)
        built_up = not operators.faults and {b.index for b in breaches} <= operators.reproduced
    if built_up:
        worst = max(breaches, key=lambda breach: breach.use.ratio)
        caveats.append(
            f"an error of {percent(worst.use.ratio)} of its limit passed, since every "
            f"operator is within rounding and it built up: {worst.text}"
        )
        breaches = []

    # 3. A limit that was only guessed proves no fault.
    unproven = [breach for breach in breaches if breach.use.guessed]
    breaches = [breach for breach in breaches if not breach.use.guessed]

    # 4. Look for a wrong operator that the limits let through.
    strict = m.options.deep or m.constants_differ
    unusual = any(use.gradual and use.ratio > UNUSUAL for use in uses.values())
    if not breaches and (strict or (unusual and m.options.may_check_operators)):
        if operators is None:
            return NeedOperators([])
        breaches = [
            Breach(None, f"{fault.label}, given the same inputs, {fault.use.text}", fault.use)
            for fault in operators.faults
            if strict or fault.use.ratio > GROSS[fault.has_macs]
        ]
    if m.constants_differ and operators and operators.problem:
        caveats.append(
            "the file's constants are not the source's, and its operators could not be "
            f"checked one by one: {operators.problem}"
        )

    # 5. A recheck asks only whether the NPU is dead, so no other error counts.
    if m.recheck_of:
        breaches = [
            replace(breach, text=f"{m.tensors[breach.index].label} does not follow the input")
            for breach in breaches + unproven
            if breach.index is not None and m.tensors[breach.index].variation.npu_repeats
        ]
        notes.append(f"inputs were generated, since the {m.recheck_of} ones were too alike")

    # 6. Fail on an error that is left. Otherwise pass, unless the run proved nothing.
    weak = _constant_would_pass(m)
    too_alike = 0 < len(weak) == len(m.calibrated)
    doubts = _doubts(m, unproven, weak if too_alike and not m.supplemented else [])
    reason = _mismatch(m, breaches) if breaches else next(doubts, None)
    status: Status = "failed" if breaches else "inconclusive" if reason else "passed"

    # 7. Say what a pass did not prove.
    caveats += m.left_out
    for names in filter(None, (m.unconfirmed, () if reason or m.supplemented else weak)):
        caveats.append(f"a constant would have passed for {_outputs(names)}")
    hardly_change = all(tensor.variation.constant_would_pass for tensor in m.tensors.values())
    if not reason and m.tensors and not m.calibrated and hardly_change:
        notes.append(f"the outputs hardly change over {m.inputs}")
    repeating = [n for n, t in m.tensors.items() if t.user_limit and t.variation.npu_repeats]
    more = too_alike and not (breaches or unproven), [] if breaches else repeating
    return Decision(status, reason, uses, breaches, unproven, built_up, caveats, notes, weak, *more)


def _limit_use(tensor: TensorMeasurement) -> LimitUse:
    """The measured error, unless the tensor is wrong in a way that no limit allows."""
    use = tensor.use
    if tensor.broken:
        return LimitUse(math.inf, tensor.broken)
    if tensor.variation.npu_constant and (use.ratio > 1 or tensor.kind != "decided"):
        text = "does not follow the input: it is the same for every sample"
    elif tensor.variation.npu_uniform and (tensor.user_limit or use.guessed):
        text = "holds one and the same value throughout, where the reference's values differ"
    elif tensor.unstable:
        text = "changes between two runs on the same input, though the model has no state"
    else:
        return use
    return LimitUse(max(use.ratio, 1.01), text)


def _breaches(m: Measurements, uses: dict[int, LimitUse]) -> list[Breach]:
    """The task first and then the outputs, since those are what the user knows."""
    beyond = [index for index, use in uses.items() if not use.ratio <= 1]
    beyond.sort(key=lambda index: (m.tensors[index].role != "output", -uses[index].ratio))
    task = [Breach(None, m.task.use.text, m.task.use)] if m.task and m.task.use.ratio > 1 else []
    return task + [Breach(n, f"{m.tensors[n].label} {uses[n].text}", uses[n]) for n in beyond]


def _doubtful(m: Measurements, breach: Breach) -> bool:
    if breach.index is None or not breach.use.gradual:
        return False
    return breach.use.ratio <= DOUBTFUL or m.tensors[breach.index].kind == "decided"


def _constant_would_pass(m: Measurements) -> list[str]:
    """The calibrated outputs for which a constant would have passed, and for their heads too."""
    sensitive = {n: t for n, t in m.tensors.items() if not t.variation.constant_would_pass}
    covered = set(sensitive).union(*(tensor.feeds for tensor in sensitive.values()))
    return [m.tensors[index].name for index in m.calibrated if index not in covered]


def _mismatch(m: Measurements, breaches: list[Breach]) -> tuple[str, str]:
    if m.zeros_from:
        return _zeros_from(m.zeros_from)
    only_task = m.task and [breach.use for breach in breaches] == [m.task.use]
    if m.task and m.task.cause and only_task:
        return m.task.cause
    if m.task and m.task.reference_below_min_score and only_task:
        return "the reference is below min_score too", f"{_LABELS}, or lower min_score"
    return "the NPU computes other numbers than the reference", _BLAME


def _doubts(m: Measurements, unproven: list[Breach], weak: list[str]) -> Iterator[tuple[str, str]]:
    """Each reason why finding no error proves nothing, with its remedy. The first is shown."""
    if m.partitions_lost:
        cause = f"the runtime gave {count(m.partitions_lost, 'partition')} back to the CPU"
        yield cause, "use the input shapes that the model was made for"
    if m.reference_nan:
        yield "the reference gives NaN on these inputs", _REAL_INPUTS
    if m.zeros_from:
        yield _zeros_from(m.zeros_from)
    if unproven:
        yield f"{unproven[0].text}, but nothing tells whether rounding can do that", _OWN_LIMIT
    if m.options.deep and m.operators and m.operators.problem:
        cause = f"deep=True could not look at single operators: {m.operators.problem}"
        yield cause, "give the source and the converter, or leave deep out"
    if m.task and m.task.reference_scores_zero:
        yield m.task.cause or (f"even the reference scores 0 in {m.task.name}", _LABELS)
    if m.task and m.task.reference_constant and not m.outputs:
        cause = f"only the task is judged, and the reference has one answer for {m.inputs}"
        yield cause, _REAL_INPUTS
    if weak:
        cause = f"a constant output would have passed on {m.inputs}"
        if m.reference_constant and m.samples > 1:
            cause = f"the reference gives one and the same result for {m.inputs}, "
            cause += "so a constant output would have passed"
        remedy = _REAL_INPUTS if m.origin == "generated" else _INPUTS
        if m.calibrated != m.outputs:
            cause += f", for {_outputs(weak)}"
            remedy += "; or give that a limit too, or ignore it, in per_output"
        yield cause, remedy
    for tensor in (m.tensors[index] for index in m.calibrated if m.tensors[index].unexplained):
        cause = f"{tensor.label} is off by {tensor.unexplained}, and {tensor.use.text}"
        yield cause, "set a limit for it with per_output, or pass inputs that change it"


def _outputs(names: Sequence[str]) -> str:
    return f"output{'s' * (len(names) > 1)} {listed(names)}"


def _zeros_from(operator: str) -> tuple[str, str]:
    return (
        f"{operator} has a scale for each channel, which TFLite's CPU kernels do not "
        "support, so the reference gives zeros there",
        "quantize its weights with one scale; or set a limit such as atol, and give the float "
        "model as reference= or stored outputs as expected=",
    )
