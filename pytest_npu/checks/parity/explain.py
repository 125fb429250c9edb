"""A verdict in the user's terms: its status, its message and its figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_npu.checks.parity.evidence import save_replay, worst_values
from pytest_npu.checks.parity.gauge import LIMITS_VERSION, Gauge
from pytest_npu.checks.parity.port import signature_of
from pytest_npu.checks.parity.result import Parity, Status, TensorParity, caveat_rows, listed
from pytest_npu.checks.parity.values import fingerprint, is_quantized
from pytest_npu.checks.parity.verdict import Verdict
from pytest_npu.findings import Finding, describe
from pytest_npu.model import Operator
from pytest_npu.text import count

_BLAME = "call blame(), or run pytest with --npu-blame, to find the operator and get a reproducer"
_INPUTS = (
    "pass inputs that give clearly different results, such as real samples of several classes; "
    "or none, to have them generated"
)
_REAL_INPUTS = "pass real inputs that give clearly different results: assert_parity(inputs)"
_OWN_LIMIT = "set a limit of your own, such as max_steps, min_cosine or (for a task) max_drop"
_LABELS = "check the labels (a background class shifts them by one) and the preprocessing"


def undecided(
    rows: tuple[tuple[str, str], ...], reference: str, cause: str, remedy: str, seen: str = ""
) -> Parity:
    """The result when nothing could be compared."""
    finding = Finding("parity-inconclusive", "error", cause, remedy, seen)
    message = describe("Parity is inconclusive: nothing could be compared.", rows, [finding])
    return Parity("inconclusive", "inconclusive", message, reference, findings=(finding,))


def explain(verdict: Verdict, *, supplemented: bool = False) -> Parity:
    """``supplemented`` says that another trial makes up for samples too alike to prove much."""
    trial, options = verdict.trial, verdict.trial.options
    rows = [*trial.subject.rows, ("against", f"{trial.reference}, on {_inputs(verdict)}")]
    notes, caveats, gauges = list(verdict.notes), list(verdict.caveats), trial.gauges.values()
    status: Status = "passed"
    headline, findings, replay = "The NPU's results match the reference.", [], None
    if verdict.breaches:
        status = "failed"
        headline = f"The NPU's results differ from the reference: {verdict.breaches[0].text}."
        try:
            replay = save_replay(trial)
        except OSError as error:
            notes.append(f"the samples could not be saved for replay: {error}")
        rows += _failure_rows(verdict, replay)
        findings = [Finding("parity-mismatch", "error", *_mismatch(verdict))]
    elif doubt := _doubt(verdict, supplemented):
        status, headline = "inconclusive", "Parity is inconclusive."
        findings = [Finding("parity-inconclusive", "error", *doubt)]
    elif verdict.blind and not supplemented:
        caveats.append(constant_would_pass(verdict.blind))
    elif gauges and not (verdict.calibrated or any(g.sensitive for g in gauges)):
        notes.append(f"the outputs hardly change over {_inputs(verdict)}")
    findings += [Finding("parity-inconclusive", "note", note) for note in notes]
    if status == "passed" and caveats:
        headline = "The NPU's results match the reference, with caveats."
    ratios = [e.ratio for e in verdict.excesses.values() if e.ratio <= 1 or verdict.built_up]
    ratios += [breach.excess.ratio for breach in (*verdict.breaches, *verdict.unproven)]
    limits = LIMITS_VERSION, list(trial.tolerances.values())
    result = Parity(
        status=status,
        summary="",
        message=describe(headline, [*rows, *caveat_rows(caveats)], findings),
        reference=trial.reference,
        samples=trial.count,
        findings=tuple(findings),
        tensors=tuple(_tensor(verdict, index) for index in trial.gauges),
        limit_used=float(max(ratios, default=0)),
        inputs_id=fingerprint((), trial.inputs_id, trial.reference, limits, options.inner)[:16],
        task={"name": trial.task.name, **trial.task.figures()} if trial.task else None,
        deep=options.deep,
        replay=replay,
        caveats=caveats,
        _verdict=verdict if verdict.breaches else None,
    )
    return replace(result, summary=_summary(result))


def _mismatch(verdict: Verdict) -> tuple[str, str]:
    """The cause of a failure, and the remedy."""
    task = verdict.trial.task
    if op := verdict.dead_product:
        return _zeros_from(op)
    if task and task.out_of_reach and len(verdict.breaches) == 1 and task.excess().ratio > 1:
        return "the reference is below min_score too", f"{_LABELS}, or lower min_score"
    return "the NPU computes other numbers than the reference", _BLAME


def _doubt(verdict: Verdict, supplemented: bool) -> tuple[str, str] | None:
    """Why finding nothing wrong proves nothing, and the remedy."""
    trial = verdict.trial
    if trial.lost:
        cause = f"the runtime gave {count(trial.lost, 'partition')} back to the CPU"
        return cause, "use the input shapes that the model was made for"
    if verdict.undefined:
        return "the reference gives NaN on these inputs", _REAL_INPUTS
    if op := verdict.dead_product:
        return _zeros_from(op)
    if verdict.unproven:
        cause = f"{verdict.unproven[0].text}, but nothing tells whether rounding can do that"
        return cause, _OWN_LIMIT
    if trial.options.deep and verdict.audit is None:
        cause = f"deep=True could not look at single operators: {verdict.audit_problem}"
        return cause, "give the source and the converter, or leave deep out"
    if trial.task and trial.task.hopeless:
        return f"even the reference scores 0 in {trial.task.name}, so no drop could show", _LABELS
    if trial.task and not (trial.tolerances or trial.task.varied):
        cause = f"only the task is judged, and the reference has one answer for {_inputs(verdict)}"
        return cause, _REAL_INPUTS
    if verdict.insensitive and not supplemented:
        cause = f"a constant output would have passed on {_inputs(verdict)}"
        if verdict.flat and trial.count > 1:
            cause = f"the reference gives one and the same result for {_inputs(verdict)}, "
            cause += "so a constant output would have passed"
        remedy = _REAL_INPUTS if verdict.origin == "generated" else _INPUTS
        if len(verdict.calibrated) < len(trial.tolerances):
            cause += f", for {_labels(verdict.blind)}"
            remedy += "; or give that a limit too, or ignore it, in per_output"
        return cause, remedy
    for gauge in (trial.gauges[index] for index in verdict.calibrated):
        if gauge.unexplained:
            cause = f"{gauge.watch.label} is off by {gauge.amount(gauge.error.peak)}, and "
            cause += gauge.calibrated().text
            return cause, "set a limit for it with per_output, or pass inputs that change it"
    return None


def constant_would_pass(outputs: Sequence[Gauge]) -> str:
    return f"a constant would have passed for {_labels(outputs)}"


def _labels(outputs: Sequence[Gauge]) -> str:
    return f"output{'s' * (len(outputs) > 1)} {listed([g.watch.tensor.name for g in outputs])}"


def _zeros_from(op: Operator) -> tuple[str, str]:
    return (
        f"{op.name} {op.index} has a scale for each channel, which TFLite's CPU kernels do not "
        "support, so the reference gives zeros there",
        "quantize its weights with one scale; or set a limit such as atol, and give the float "
        "model as reference= or stored outputs as expected=",
    )


def _inputs(verdict: Verdict) -> str:
    trial = verdict.trial
    text = count(trial.count, f"{verdict.origin} input")
    if verdict.origin == "generated":
        text += f" (seed {trial.options.seed})"
    if len(trial.port.source.signatures) > 1:
        text += f" of signature {signature_of(trial.port.source, trial.port.graph.index)!r}"
    return text


def _failure_rows(verdict: Verdict, replay: Path | None) -> list[tuple[str, str]]:
    trial, (first, *others) = verdict.trial, verdict.breaches
    also = [breach.text for breach in others[:3]]
    also += [f"and {count(len(others) - 3, 'more tensor')}"] * (len(others) > 3)
    rows = [("also", "\n".join(also))]
    if first.index is not None:
        rows.append(("worst", worst_values(trial, first.index)))
    limits = [_offer(verdict, b.index) for b in verdict.breaches if b.index in trial.metrics]
    if not limits and not trial.task:
        limits = ["the outputs are within theirs on these inputs; inner=False judges only them"]
    saved = f"{replay} holds inputs.npz, npu.npz and expected.npz" if replay else ""
    return [*rows, ("limits", "\n".join(limits[:4])), ("replay", saved)]


def _offer(verdict: Verdict, index: int) -> str:
    trial, gauge = verdict.trial, verdict.trial.gauges[index]
    if gauge.broken or index in trial.unstable or verdict.is_blank(index):
        return f"no tolerance lets {gauge.watch.label} pass"
    repeats = gauge.stuck or (verdict.origin == "generated" and not gauge.lively)
    but = ", if it followed the input" if repeats else ""
    return f"{gauge.watch.label} would pass with {trial.metrics[index].would_pass()}{but}"


def _tensor(verdict: Verdict, index: int) -> TensorParity:
    trial, gauge, excess = verdict.trial, verdict.trial.gauges[index], verdict.excesses[index]
    tensor, step = gauge.watch.tensor, gauge.watch.step
    scale = max(tensor.scales) if is_quantized(tensor) else 1.0
    metrics = trial.metrics.get(index)
    steps = gauge.error.peak / step if step and gauge.watch.kind == "rounded" else None
    return TensorParity(
        name=tensor.name,
        role=gauge.watch.role,
        signature=signature_of(trial.port.source, trial.port.graph.index),
        passed=bool(excess.ratio <= 1 or verdict.built_up),
        limit_used=float(excess.ratio),
        detail=excess.text,
        max_error=gauge.error.peak * scale,
        rms_error=gauge.error.rms * scale,
        max_steps=metrics.max_steps if metrics and steps is not None else steps,
        cosine=metrics.cosine if metrics else None,
        snr_db=metrics.snr_db if metrics else None,
    )


def _summary(result: Parity) -> str:
    if result.status == "inconclusive":
        return "inconclusive"
    word = "ok" if result.passed else "FAILED"
    if result.max_steps is not None:
        return f"{word}, {count(round(result.max_steps), 'step')}"
    if result.snr_db is not None and abs(result.snr_db) < 1000:  # Beyond that, one side is zero.
        return f"{word}, {result.snr_db:.0f} dB"
    return word
