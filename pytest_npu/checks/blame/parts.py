"""Running some of a model's operators as a model of their own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.judge import JudgedRun, judge
from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun
from pytest_npu.checks.parity.measure.probes import Room, Unavailable, attempt, editable
from pytest_npu.checks.parity.reference.runs import HostRun, NoReference
from pytest_npu.checks.parity.values import Sample, Values, same
from pytest_npu.checks.parity_options import ParityOptions
from pytest_npu.checks.subject import Subject
from pytest_npu.model import Model


@dataclass(frozen=True)
class Part:
    """Operators of the source, and how they fared alone on the NPU."""

    operators: list[int]
    #: Those operators as the reference has them, and as they were given to the board.
    source: Model
    plain: Model
    #: ``None`` if the part could not be run.
    judged: JudgedRun | None
    #: Why it could not be run, or not be judged.
    problem: str = ""
    #: The most that one value may be off, where that is known better than twins can tell.
    limit: float | None = None

    @property
    def wrong(self) -> bool:
        return bool(self.judged and self.judged.decision.breaches)

    def repeats(self, known: Sequence[Values], outputs: Sequence[int]) -> bool:
        """Whether it gave the very values that these tensors had in the whole model."""
        cases = self.judged.run.cases if self.judged else []
        return bool(cases) and all(
            outer in known[case.number] and same(known[case.number][outer], case.got[inner])
            for case in cases
            for outer, inner in zip(outputs, self.source.subgraphs[0].outputs, strict=False)
        )


def try_part(
    subject: Subject,
    entry: EntryPoint,
    operators: list[int],
    known: Sequence[Values],
    limit: float | None = None,
) -> Part:
    """Run the operators on ``known`` tensors. It costs one load on the board."""
    edit = entry.source.format
    source = plain = edit.cut_operators(edit.repair(entry.source), operators, entry.graph.index)
    if (shipped := editable(subject, entry)) is not entry.source:
        plain = edit.cut_operators(edit.repair(shipped), operators, entry.graph.index)
    inputs = entry.graph.inputs_of(operators)
    if not all(index in values for values in known for index in inputs):
        return Part(operators, source, plain, None, "it reads a tensor that holds no numbers")
    samples = [
        Sample(tuple(values[index] for index in inputs), fresh=number == 0)
        for number, values in enumerate(known)
    ]
    try:
        with ExitStack() as stack, attempt():
            npu = stack.enter_context(
                Room(subject, stack).retrying(lambda: subject.open_npu(plain))
            )
            # This executor is ours, so its state may be reset and its inputs resized.
            own = replace(subject, executor=npu, model=npu.model, source=source, reopen=lambda: npu)
            whole = EntryPoint.between(source, npu.model, 0)
            run = ComparisonRun(own, whole, ParityOptions(inner=False))
            run.measure(samples)
    except (Unavailable, NoReference) as error:
        return Part(operators, source, plain, None, str(error))
    judged = judge(run, "given")
    why = f"its limits are not calibrated: {run.uncalibrated}"
    return Part(operators, source, plain, judged, why if judged.decision.unproven else "", limit)


def reference_tensors(
    entry: EntryPoint, samples: Sequence[Sample], tensors: list[int]
) -> list[Values]:
    """These tensors, and the graph's inputs, as the reference has them for each sample."""
    graph = entry.graph
    inner = [index for index in tensors if index not in graph.inputs + graph.outputs]
    with ExitStack() as stack:
        host = HostRun(EntryPoint.exposing(entry.source, graph.index, inner), "reference", stack)
        results = host.run(samples) if set(tensors) - set(graph.inputs) else None
    own = [sample for sample in samples if sample.subgraph == graph.index]
    return [
        dict(zip(graph.inputs, sample.inputs, strict=True)) | (results[n] if results else {})
        for n, sample in enumerate(own)
    ]
