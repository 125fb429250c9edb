"""The search. One load shows every operator's own error; bisection is for what that hides."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pytest_npu.checks.blame.parts import Part, reference_tensors, try_part
from pytest_npu.checks.blame.reproducer import write_part, write_whole
from pytest_npu.checks.blame.result import Blame, Kind
from pytest_npu.checks.parity.check import investigate, result_of
from pytest_npu.checks.parity.explain import explain
from pytest_npu.checks.parity.operators import Fault, audit_operators
from pytest_npu.checks.parity.port import Port
from pytest_npu.checks.parity.probes import Unavailable, constants_differ
from pytest_npu.checks.parity.reference import NoReference
from pytest_npu.checks.parity.result import Parity, caveat_rows, combine
from pytest_npu.checks.parity.values import Sample
from pytest_npu.checks.parity.verdict import Verdict
from pytest_npu.checks.parity_options import check_options
from pytest_npu.checks.subject import Subject
from pytest_npu.errors import ModelError, UsageError
from pytest_npu.findings import describe
from pytest_npu.model.tflite.edit import promote

if TYPE_CHECKING:
    from pytest_npu.model import Model, Subgraph
    from pytest_npu.runtime import RemoteInterpreter

#: Samples for each step of a bisection, where there is no state to build up.
_BISECT_SAMPLES = 6


@dataclass(frozen=True)
class _Found:
    kind: Kind
    graph: Subgraph
    operators: list[int]
    tensor: int
    headline: str
    #: The operators as a model of their own; ``None`` if only the shipped file shows the error.
    part: Part | None = None
    note: str = ""


class _Loads:
    """Counts the models that a subject loads on the board."""

    def __init__(self, subject: Subject) -> None:
        self.count = 0
        names = ("open_npu", "reopen", "open_cpu")
        self.subject = replace(subject, **{n: self._counted(getattr(subject, n)) for n in names})

    def _counted(self, opener: Callable[..., RemoteInterpreter]) -> Any:
        def open_and_count(*model: Model) -> RemoteInterpreter:
            self.count += 1
            return opener(*model)

        return open_and_count


def blame(subject: Subject, inputs: Any = None, **options: Any) -> Blame | None:
    """``None`` only if parity holds. If that cannot be told either way, ``CheckFailed``."""
    __tracebackhide__ = True
    return compare_and_blame(subject, inputs, **options)[1]


def compare_and_blame(
    subject: Subject, inputs: Any = None, **options: Any
) -> tuple[Parity, Blame | None]:
    """``blame``, with the result of its parity check, which may have caveats though it passed."""
    __tracebackhide__ = True
    loads = _Loads(subject)
    outcomes = investigate(loads.subject, inputs, check_options(**options))
    verdicts = [outcome for outcome in outcomes if isinstance(outcome, Verdict)]
    failed = next((verdict for verdict in verdicts if verdict.breaches), None)
    if failed is None:
        parity = combine([result_of(outcome) for outcome in outcomes])
        # Inputs that leave the outputs flat may still show a wrong operator.
        failed = next((v for v in verdicts if not parity and v.audit and v.audit.faults), None)
        if failed is None:
            return parity.require(), None
    culprit = _conclude(failed, _search(failed), loads)
    return culprit.parity, culprit


def blame_for(failure: Parity) -> Blame:
    """Search on the samples that a failed check kept, so that its inputs are not needed again."""
    __tracebackhide__ = True
    verdict = failure._verdict
    if verdict is None:
        raise UsageError(f"only a failed check has an operator to blame; this is {failure.status}")
    loads = _Loads(verdict.trial.subject)
    verdict.trial.subject = loads.subject
    return _conclude(verdict, _search(verdict), loads)


def _search(verdict: Verdict) -> _Found:
    trial, graph = verdict.trial, verdict.trial.port.graph
    if not graph.operators:
        raise UsageError(f"{trial.subject.model.name} has no operator to blame")
    if verdict.audit and verdict.audit.faults:
        return _operator(trial.subject, trial.port, graph, verdict.audit.faults)
    # The wrong tensor with the least behind it leaves the least to search.
    tensor = min(verdict.wrong_tensors, key=lambda index: len(graph.between((), [index])))
    operators = graph.between((), [tensor]) or [op.index for op in graph.operators]
    if verdict.reproduced() and not trial.unstable:
        headline = "No operator is wrong by itself: each is within rounding, and that builds up"
        note = "" if verdict.against_source else "or else the reference is not this model's"
        return _Found("build-up", graph, operators, tensor, headline, None, note)
    if trial.subject.source is None:
        return _range(verdict, operators, tensor, None, "without its source, it cannot be split")
    return _bisect(verdict, operators, tensor)


def _operator(subject: Subject, port: Port, graph: Subgraph, faults: list[Fault]) -> _Found:
    """``port.graph`` is ``graph``, or a copy of it that was made the first of its model."""
    fault = next((f for f in faults if (graph.index, f.op.index) in subject.delegated), faults[0])
    op = fault.op
    if inner := _inside(subject, port, graph, fault):
        return inner
    part = try_part(subject, port, [op.index], fault.history, fault.limit)
    headline = (
        f"{op.name} {op.index} is the first wrong operator: "
        f"given the same inputs, its result {fault.excess.text}"
    )
    found = _Found("operator", graph, [op.index], fault.watch.tensor.index, headline, part)
    if part.wrong or part.repeats(fault.history, op.outputs):
        return found
    alone = f"it could not be run ({part.problem})" if part.problem else "it is right"
    return replace(found, part=None, note=f"alone {alone}, so the reproducer is the whole model")


def _inside(subject: Subject, port: Port, graph: Subgraph, fault: Fault) -> _Found | None:
    """Go on into a loop's body or a branch, with what the operator passed to it at first."""
    source, tensors = subject.source, port.graph.tensors
    for index in graph.operators[fault.op.index].calls if source else ():
        assert source
        body = source.subgraphs[index]
        passed = fault.op.inputs[len(fault.op.inputs) - len(body.inputs) :]
        if not any(key[0] in source.called_from(index) for key in subject.delegated):
            continue
        with suppress(Unavailable, ModelError):
            samples = [
                Sample(tuple(known[n] if n in known else tensors[n].array() for n in passed))
                for known in fault.history
            ]
            alone = promote(source, index)
            inner = Port.between(alone, alone, 0)
            if faults := audit_operators(subject, inner, samples).faults:
                return _operator(subject, inner, body, faults)
    return None


def _bisect(verdict: Verdict, operators: list[int], tensor: int) -> _Found:
    """The shortest wrong start of ``operators``, and then the shortest wrong end of that."""
    trial = verdict.trial
    cases = verdict.cases if trial.port.source.stateful else verdict.cases[:_BISECT_SAMPLES]
    samples = [replace(case.sample, observed=None, expected=None) for case in cases]
    smallest: Part | None = None
    problem = ""

    def wrong(chosen: list[int]) -> bool:
        nonlocal smallest, problem
        trial.subject.say(f"blame: trying operators {chosen[0]} to {chosen[-1]}")
        try:
            known = reference_tensors(trial.port, samples, trial.port.graph.inputs_of(chosen))
            part = try_part(trial.subject, trial.port, chosen, known)
        except (ModelError, NoReference) as error:
            problem = str(error)
            return False
        smallest, problem = part if part.wrong else smallest, part.problem
        return part.wrong

    if not wrong(operators):
        note = f"no part of it could be run: {problem}"
        if not problem:
            note = (
                "the same operators are right when built anew from the source: the file may be "
                "from other weights or another converter, or the fault may come and go"
            )
        return _range(verdict, operators, tensor, None, note)
    count = len(operators)
    end = 1 + bisect_left(range(1, count), True, key=lambda n: wrong(operators[:n]))
    bisect_left(range(1, end), True, key=lambda n: not wrong(operators[n:end]))
    assert smallest and smallest.verdict
    last = trial.port.graph.operators[smallest.operators[-1]]
    return _range(verdict, smallest.operators, (*last.outputs, tensor)[0], smallest, "")


def _range(
    verdict: Verdict, operators: list[int], tensor: int, part: Part | None, note: str
) -> _Found:
    graph = verdict.trial.port.graph
    first = graph.operators[operators[0]]
    text = (part.verdict if part and part.verdict else verdict).breaches[0].text
    if len(operators) == 1:
        headline = f"{first.name} {first.index} is the first wrong operator: {text}"
        return _Found("operator", graph, operators, tensor, headline, part, note)
    headline = f"The smallest wrong range is operators {first.index} to {operators[-1]}: {text}"
    return _Found("range", graph, operators, tensor, headline, part, note)


def _conclude(verdict: Verdict, found: _Found, loads: _Loads) -> Blame:
    trial, graph = verdict.trial, found.graph
    ops = [graph.operators[index] for index in found.operators]
    path = write_part(trial.subject, found.part) if found.part else write_whole(verdict)
    on_npu = any((graph.index, op.index) in trial.subject.delegated for op in ops)
    name = graph.tensors[found.tensor].name
    remedy = (
        "send that folder to the NPU's vendor; until it is fixed, avoid or reshape the operator"
    )
    if found.kind == "build-up":
        remedy = "set limits that allow for it, or make the model less sensitive to rounding"
    elif found.kind == "range" and not found.part:
        remedy = "check that the file was made from this source, and with the board's converter"
    elif found.part and constants_differ(found.part.source, found.part.plain):
        remedy = "the file's constants for it are not the source's: check which model was shipped"
    parity = explain(verdict)
    rows = [
        *trial.subject.rows,
        ("tensor", name + (f", in subgraph {graph.index}" if graph.index else "")),
        ("range", ", ".join(op.name for op in ops) if 1 < len(ops) <= 8 else ""),
        ("note", found.note),
        ("note", "" if on_npu or not trial.subject.source else "this runs on the board's CPU"),
        *caveat_rows(parity.caveats),
        ("files", f"{path.parent}: run.py there needs only numpy and the runtime"),
        ("remedy", remedy),
    ]
    place = graph.index, ops[0].index, ops[0].name, ops[-1].index
    message = describe(f"{found.headline}.", rows)
    return Blame(*place, found.kind, name, path, loads.count, message, parity)
