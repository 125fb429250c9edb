"""The parity check, from a user's arguments to a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pytest_npu.checks.parity.data import annotated, given_samples
from pytest_npu.checks.parity.explain import constant_would_pass, explain, undecided
from pytest_npu.checks.parity.generate import STYLES, default_count, generate, quantizer_range
from pytest_npu.checks.parity.port import Port
from pytest_npu.checks.parity.reference import NoReference, reference_name
from pytest_npu.checks.parity.result import Parity, combine, listed
from pytest_npu.checks.parity.tolerances import by_default, options_by_port
from pytest_npu.checks.parity.trial import Trial
from pytest_npu.checks.parity.values import Sample, check_size, describe_tensor, is_numeric
from pytest_npu.checks.parity.verdict import Verdict
from pytest_npu.checks.parity_options import REFERENCES, ParityOptions, check_options
from pytest_npu.checks.subject import Subject
from pytest_npu.errors import UsageError
from pytest_npu.text import count, suggest

#: A verdict, or the result when it did not come to one.
Outcome = Verdict | Parity


def compare(subject: Subject, inputs: Any = None, **options: Any) -> Parity:
    """Compare the NPU with a reference. docs/parity.md describes the inputs and options."""
    __tracebackhide__ = True
    outcomes = investigate(subject, inputs, check_options(**options))
    return combine([result_of(outcome) for outcome in outcomes])


def result_of(outcome: Outcome) -> Parity:
    return explain(outcome) if isinstance(outcome, Verdict) else outcome


def investigate(subject: Subject, inputs: Any, options: ParityOptions) -> list[Outcome]:
    """An outcome for each entry point, and one more for each that turns out to be frozen."""
    __tracebackhide__ = True
    for name in ("labels", "expected", "preprocess"):
        if inputs is None and getattr(options, name) is not None:
            raise UsageError(f"{name} needs inputs to go with")
    if (refusal := lacks_reference(subject, options)) is not None:
        return [refusal]
    port2options = options_by_port(entry_points(subject, options, every=inputs is None), options)
    unread: list[str] = []
    with inputs_restored(subject):
        if inputs is None:
            outcomes = [on_generated(subject, port, own) for port, own in port2options.items()]
        else:
            (port,) = port2options
            samples = given_samples(port, port.shapes(subject.interpreter), inputs, options, unread)
            outcomes = [judge(subject, port, options, annotated(samples, port, options), "given")]
        if isinstance(outcomes[0], Verdict):
            outcomes[0].caveats += _left_out(list(port2options), options, unread)
        return [*outcomes, *filter(None, map(frozen, outcomes))]


def _left_out(ports: list[Port], options: ParityOptions, unread: list[str]) -> Iterator[str]:
    """Caveats for the signatures and the files that a user may think were compared."""
    model, compared = ports[0].model, {port.target.index for port in ports}
    others = [
        key for key, s in model.signatures.items() if s.outputs and s.subgraph not in compared
    ]
    if others and options.signature is None:
        yield f"not every signature was compared: name {listed(others)} with signature="
    if unread:
        yield f"{count(len(unread), 'file')} among the inputs could not be read: {listed(unread)}"


def lacks_reference(subject: Subject, options: ParityOptions) -> Parity | None:
    if subject.source or options.expected is not None or options.reference not in REFERENCES:
        return None
    cause = f"{subject.model.name} is converted, so no CPU can run it, and its source is not known"
    remedy = "pass source=, keep the source beside the file, or give inputs with expected= outputs"
    return undecided(subject.rows, reference_name(options), cause, remedy)


def entry_points(subject: Subject, options: ParityOptions, *, every: bool) -> list[Port]:
    model, source = subject.model, subject.source or subject.model
    known = {key: s.subgraph for key, s in source.signatures.items() if key in model.signatures}
    subgraphs = [0]
    if options.signature is not None:
        if options.signature not in known:
            hint = suggest(options.signature, known) or f" It has: {', '.join(known) or 'none'}."
            raise UsageError(f"{model.name} has no signature {options.signature!r}.{hint}")
        subgraphs = [known[options.signature]]
    elif every:
        # One that takes or gives nothing, such as a reset, has no results to compare.
        graphs = (source.subgraphs[index] for index in sorted({0, *known.values()}))
        subgraphs = [graph.index for graph in graphs if graph.inputs and graph.outputs] or [0]
    return [Port.between(source, model, index) for index in subgraphs]


@contextmanager
def inputs_restored(subject: Subject) -> Iterator[None]:
    """Leave the test's interpreter with the inputs, and so the outputs, that it had."""
    __tracebackhide__ = True
    interpreter = subject.interpreter
    before, runs = {} if interpreter.closed else interpreter.inputs_set(), interpreter.invocations
    before = {index: array.copy() for index, array in before.items()}
    yield
    if before and interpreter.invocations > runs:
        for index, array in before.items():
            interpreter.set_tensor(index, array)
        if runs:
            interpreter.invoke()


def judge(
    subject: Subject, port: Port, options: ParityOptions, samples: Iterable[Sample], origin: str
) -> Outcome:
    __tracebackhide__ = True
    trial = Trial(subject, port, options)
    try:
        trial.run(samples)
    except NoReference as error:
        cause = f"the host cannot run the reference on the {origin} inputs"
        remedy = "pass inputs that the model accepts; or reference='board', or expected= outputs"
        return undecided(subject.rows, reference_name(options), cause, remedy, str(error))
    if not trial.count:
        raise UsageError("inputs: expected at least one sample, given none")
    return Verdict(trial, origin)


def on_generated(subject: Subject, port: Port, options: ParityOptions) -> Outcome:
    """Try each style of input in turn, until one is valid and makes the outputs respond."""
    __tracebackhide__ = True
    if odd := next((ours for ours, _ in port.inputs if not is_numeric(ours)), None):
        cause = f"no input can be generated for {odd.name!r}, which is {describe_tensor(odd)}"
        return undecided(subject.rows, reference_name(options), cause, "pass inputs")
    shapes = [
        ours.shape if shape == theirs.shape else shape
        for (ours, theirs), shape in zip(port.inputs, port.shapes(subject.interpreter), strict=True)
    ]
    for (ours, _), shape in zip(port.inputs, shapes, strict=True):
        check_size(ours, shape)
    known = all(quantizer_range(port.graph, ours) for ours, _ in port.inputs)
    outcomes: list[Outcome] = []
    for style in range(len(STYLES)):
        number = options.samples or default_count(port.source, port.graph) * (2 if style else 1)
        samples = generate(port.graph, shapes, number, options.seed, style)
        outcome = judge(subject, port, options, samples, "generated")
        if not isinstance(outcome, Verdict) or outcome.undefined:
            outcomes.append(outcome)
        elif outcome.suspect or not outcome.insensitive or (known and outcome.flat):
            return outcome
        else:
            outcomes.insert(0, outcome)
    return outcomes[0]


def frozen(outcome: Outcome) -> Verdict | None:
    """A failure, if outputs that passed a user's limit while hardly changing cannot change.

    That takes the default check, of which only tensors that are wrong and repeat themselves count.
    Where that cannot tell either, the outcome gets a caveat.
    """
    __tracebackhide__ = True
    if not isinstance(outcome, Verdict) or outcome.breaches or not outcome.trial.port.inputs:
        return None
    trial = outcome.trial
    limited = (n for n, limits in trial.tolerances.items() if limits.explicit)
    still = [n for n in limited if not trial.gauges[n].lively]
    if not still:
        return None
    plain = replace(by_default(trial.port, trial.options, still), samples=None, deep=False)
    if trial.subject.source and not outcome.against_source:
        # A float model may move where the quantized one rightly does not.
        plain = replace(plain, reference="host")
    second: Outcome | None = lacks_reference(trial.subject, plain)
    if second is None:
        second = on_generated(trial.subject, trial.port, plain)
    blind = second.blind if isinstance(second, Verdict) else [trial.gauges[n] for n in still]
    if blind:
        outcome.caveats.append(constant_would_pass(blind))
    if not isinstance(second, Verdict):
        return None
    gauges = second.trial.gauges
    second.breaches = [
        replace(breach, text=f"{gauges[breach.index].watch.label} does not follow the input")
        for breach in (*second.breaches, *second.unproven)
        if breach.index is not None and not gauges[breach.index].lively
    ]
    second.notes.append(f"inputs were generated, since the {outcome.origin} ones were too alike")
    return second if second.breaches else None
