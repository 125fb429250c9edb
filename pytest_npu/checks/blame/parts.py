"""Running some of a model's operators as a model of their own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from pytest_npu.checks.parity.port import Port
from pytest_npu.checks.parity.probes import Unavailable, attempt, editable
from pytest_npu.checks.parity.reference import HostRun, NoReference
from pytest_npu.checks.parity.trial import Trial, same
from pytest_npu.checks.parity.values import Sample, Values
from pytest_npu.checks.parity.verdict import Verdict
from pytest_npu.checks.parity_options import ParityOptions
from pytest_npu.checks.subject import Subject
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import cut_operators, repair


@dataclass(frozen=True)
class Part:
    """Operators of the source, and how they fared alone on the NPU."""

    operators: list[int]
    #: Those operators as the reference has them, and as they were given to the board.
    source: Model
    plain: Model
    #: ``None`` if the part could not be run.
    verdict: Verdict | None
    #: Why it could not be run, or not be judged.
    problem: str = ""
    #: The most that one value may be off, where that is known better than twins can tell.
    limit: float | None = None

    @property
    def wrong(self) -> bool:
        return bool(self.verdict and self.verdict.breaches)

    def repeats(self, known: Sequence[Values], outputs: Sequence[int]) -> bool:
        """Whether it gave the very values that these tensors had in the whole model."""
        cases = self.verdict.trial.cases if self.verdict else []
        return bool(cases) and all(
            outer in known[case.number] and same(known[case.number][outer], case.got[inner])
            for case in cases
            for outer, inner in zip(outputs, self.source.subgraphs[0].outputs, strict=False)
        )


def try_part(
    subject: Subject,
    port: Port,
    operators: list[int],
    known: Sequence[Values],
    limit: float | None = None,
) -> Part:
    """Run the operators on ``known`` tensors. It costs one load on the board."""
    source = plain = cut_operators(repair(port.source), operators, port.graph.index)
    if (shipped := editable(subject, port)) is not port.source:
        plain = cut_operators(repair(shipped), operators, port.graph.index)
    inputs = port.graph.inputs_of(operators)
    if not all(index in values for values in known for index in inputs):
        return Part(operators, source, plain, None, "it reads a tensor that holds no numbers")
    samples = [
        Sample(tuple(values[index] for index in inputs), fresh=number == 0)
        for number, values in enumerate(known)
    ]
    try:
        with attempt(), subject.open_npu(plain) as npu:
            # This interpreter is ours, so its state may be reset and its inputs resized.
            alone = replace(
                subject, interpreter=npu, model=npu.model, source=source, reopen=lambda: npu
            )
            trial = Trial(alone, Port.between(source, npu.model, 0), ParityOptions(inner=False))
            trial.run(samples)
    except (Unavailable, NoReference) as error:
        return Part(operators, source, plain, None, str(error))
    verdict = Verdict(trial, "given")
    problem = f"its limits are not calibrated: {trial.uncalibrated}" if verdict.unproven else ""
    return Part(operators, source, plain, verdict, problem, limit)


def reference_tensors(port: Port, samples: Sequence[Sample], tensors: list[int]) -> list[Values]:
    """These tensors, and the graph's inputs, as the reference has them for each sample."""
    graph = port.graph
    inner = {n: n for n in tensors if n not in graph.inputs + graph.outputs}
    with ExitStack() as stack:
        host = HostRun(
            Port.between(port.source, port.source, graph.index, inner), "reference", stack
        )
        results = host.run(samples) if set(tensors) - set(graph.inputs) else None
    own = [sample for sample in samples if sample.subgraph == graph.index]
    return [
        dict(zip(graph.inputs, sample.inputs, strict=True)) | (results[n] if results else {})
        for n, sample in enumerate(own)
    ]
