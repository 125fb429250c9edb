"""Running one entry point on the NPU and on the reference, and measuring. It judges nothing."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pytest_npu.checks.parity import boxes
from pytest_npu.checks.parity.gauge import Gauge
from pytest_npu.checks.parity.generate import default_count
from pytest_npu.checks.parity.metrics import Metrics
from pytest_npu.checks.parity.port import Port
from pytest_npu.checks.parity.probes import Probe, Unavailable, open_probe, visible
from pytest_npu.checks.parity.reference import Reference, References
from pytest_npu.checks.parity.tasks import Task
from pytest_npu.checks.parity.tolerances import output_tolerances
from pytest_npu.checks.parity.values import Array, Sample, Values, fingerprint
from pytest_npu.checks.parity.watch import Survey
from pytest_npu.checks.parity_options import ParityOptions
from pytest_npu.checks.subject import Subject
from pytest_npu.files import MIB
from pytest_npu.runtime import RemoteInterpreter

#: Beyond the first stretch, this many of the worst samples are kept as evidence.
_WORST_KEPT = 4
#: A stateful model's evidence is all that went before, as far as this allows.
_SEQUENCE_BYTES = 16 * MIB
_SEQUENCE_LENGTH = 1024
_PROGRESS_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class Case:
    """A sample kept as evidence. Both results are empty if it was for another entry point."""

    number: int
    sample: Sample
    got: Values
    truth: Values
    badness: float


class Trial:
    def __init__(self, subject: Subject, port: Port, options: ParityOptions) -> None:
        self.subject, self.port, self.options = subject, port, options
        survey = Survey(port.graph)
        #: ``caveats`` are what this trial could not show, one sentence each.
        self.tolerances, self.caveats = output_tolerances(port, options, survey)
        self.notes: list[str] = []
        calibrated = [index for index, limits in self.tolerances.items() if not limits.explicit]
        watches = [survey.watch(index, "output") for index in self.tolerances]
        self.metrics = {
            w.tensor.index: Metrics(w, self.tolerances[w.tensor.index]) for w in watches
        }
        if options.inner and subject.source:
            watches += survey.inner(calibrated)
        self.gauges = {watch.tensor.index: Gauge(watch) for watch in watches}
        self.task = Task(port.graph, options) if options.task else None
        self.cases: list[Case] = []
        self.count = 0
        self.reference = self.inputs_id = ""
        #: Why there were no twins to measure the limits with, if some were wanted.
        self.uncalibrated = ""
        #: Outputs that differed between two runs of one sample.
        self.unstable: list[int] = []
        #: Partitions that the runtime gave back to the CPU.
        self.lost = 0
        self._calibrate = bool(calibrated or self.task)
        self._detections = boxes.post_processed(port.graph)
        self._stretch = default_count(port.source, port.graph)
        #: So many cases at the start follow one another; the rest are the worst of what came later.
        self.unbroken = self._stretch
        self._stack = ExitStack()
        self._copy: RemoteInterpreter | None = None
        self._probes: list[Probe] | None = None
        #: Why inner tensors went unchecked.
        self._hidden = ""
        self._wants_inner = options.inner and bool(calibrated)
        self._room = _SEQUENCE_BYTES

    def run(self, samples: Iterable[Sample]) -> None:
        """Raises ``NoReference``, and whatever the shipped file raises on the NPU."""
        __tracebackhide__ = True
        said = time.monotonic()
        with self._stack:
            inner = [index for index in self.gauges if index not in self.tolerances]
            references = References(
                self.subject, self.port, inner, self.options, self._stack, calibrate=self._calibrate
            )
            for stretch, last in _stretches(samples, self._stretch):
                # The reference goes first, so that inputs which it refuses never reach the NPU.
                self._measure(stretch, references.compute(stretch, last=last))
                self.inputs_id = fingerprint(stretch, self.inputs_id)
                if time.monotonic() - said > _PROGRESS_SECONDS and not last:
                    said = time.monotonic()
                    self.subject.say(f"parity of {self.subject.model.name}: {self.count} samples")
            self.reference, self.uncalibrated = references.name, references.uncalibrated
            if self.uncalibrated:
                self.caveats.append(f"the limits are not calibrated: {self.uncalibrated}")
            if self._wants_inner and (why := self._hidden or references.problem):
                self._admit_unchecked(inner, why)
            if not self.port.source.stateful:
                self._repeat()
        self.gauges = {index: gauge for index, gauge in self.gauges.items() if gauge.samples}

    def _admit_unchecked(self, inner: list[int], why: str) -> None:
        checked = sum(self.gauges[index].samples == self.count for index in inner)
        if why.startswith("no converter"):
            self.notes.append(f"some inner tensors were not checked: {why}")
            why = f"no converter for the {'others' if checked else 'inner tensors'}"
        elif self._hidden:
            why = f"no copy could show the {'others' if checked else 'inner tensors'} ({why})"
        plus = f", plus {checked} of {len(inner)} inner tensors" if checked else ""
        self.caveats.append(f"outputs only{plus}: {why}")

    def _measure(self, stretch: Sequence[Sample], references: list[Reference]) -> None:
        __tracebackhide__ = True
        own = [sample for sample in stretch if sample.subgraph == self.port.graph.index]
        outputs = [sample.observed for sample in own if sample.observed is not None]
        outputs = outputs or self._run_shipped(stretch)
        # A stretch of calls to other entry points has no references, yet changes the copies' state.
        comparable = all(self.gauges.keys() <= each.truth.keys() for each in references)
        hidden = self._run_probes(stretch) if comparable else []
        results = iter(zip(outputs, references, *hidden, strict=True))
        for sample in stretch:
            case = Case(self.count, sample, {}, {}, 0)
            if sample.subgraph == self.port.graph.index:
                shipped, reference, *inner = next(results)
                got = {n: array for values in (*inner, shipped) for n, array in values.items()}
                case = self._count(sample, got, reference)
            self._keep(case)

    def _count(self, sample: Sample, got: Values, reference: Reference) -> Case:
        truth = {
            index: array.reshape(got[index].shape)
            if index in got and sample.expected and array.size == got[index].size
            else array
            for index, array in reference.truth.items()
        }
        truth = boxes.tidy(truth, self._detections)
        base = truth
        if reference.base is not reference.truth and sample.expected:
            base = boxes.tidy(reference.base, self._detections)
        got = boxes.tidy(got, self._detections, truth)
        twins = [boxes.tidy(twin, self._detections, base) for twin in reference.twins]
        badness = [
            gauge.add(got[n], truth[n], [twin[n] for twin in twins], base[n])
            for n, gauge in self.gauges.items()
            if n in got
        ]
        for index, metrics in self.metrics.items():
            metrics.add(got[index], truth[index])
        if self.task:
            self.task.add(got, truth, twins, sample.label)
        self.count += 1
        return Case(self.count - 1, sample, got, truth, max(badness, default=0))

    def _keep(self, case: Case) -> None:
        cases = self.cases
        arrays = (*case.sample.inputs, *case.got.values(), *case.truth.values())
        self._room -= sum(array.nbytes for array in arrays)
        if self.port.source.stateful and self._room > 0 and len(cases) < _SEQUENCE_LENGTH:
            self.unbroken = max(self.unbroken, len(cases) + 1)
        cases.append(case)
        if len(cases) > self.unbroken + _WORST_KEPT:
            cases.remove(min(cases[self.unbroken :], key=lambda other: other.badness))

    def _run_shipped(self, samples: Sequence[Sample]) -> list[Values]:
        """On the test's own interpreter, unless that would change its state or its shapes."""
        __tracebackhide__ = True
        port, interpreter = self.port, self.subject.interpreter
        if self._copy is None and (port.source.stateful or interpreter.closed):
            self._copy = self._stack.enter_context(self.subject.reopen())
        if self._copy is None:
            shapes = port.shapes(interpreter)
            if any([a.shape for a in port.feed(sample).values()] != shapes for sample in samples):
                self._copy = self._stack.enter_context(self.subject.reopen())
        interpreter = self._copy or interpreter
        results = list(port.run(interpreter, samples))
        self.lost = max(self.lost, interpreter.partitions_lost)
        return results

    def _run_probes(self, samples: Sequence[Sample]) -> list[list[Values]]:
        if self._probes is None:
            self._probes, kept = [], visible(self.port)
            inner = [index for index in self.gauges if index not in self.tolerances]
            # What the shipped file still has is read from it, and not from a new conversion.
            for shipped in (True, False):
                if tensors := [index for index in inner if (index in kept) == shipped]:
                    try:
                        self._probes.append(
                            open_probe(self.subject, self.port, tensors, self._stack)
                        )
                    except Unavailable as error:
                        self._hidden = self._hidden or str(error)
        results = []
        for probe in list(self._probes):
            try:
                results.append(probe.run(samples))
            except Unavailable as error:
                self._hidden = self._hidden or str(error)
                self._probes.remove(probe)
        return results

    def _repeat(self) -> None:
        __tracebackhide__ = True
        cases = self.cases[:2]
        again = self._run_shipped([replace(case.sample, observed=None) for case in cases])
        for case, values in zip(cases, again, strict=True):
            values = boxes.tidy(values, self._detections, case.truth)
            self.unstable += [n for n in self.tolerances if not same(values[n], case.got[n])]


def same(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")


def _stretches(samples: Iterable[Sample], length: int) -> Iterator[tuple[list[Sample], bool]]:
    """Lists of samples, each with whether it is the last."""
    rest = iter(samples)
    ahead = list(islice(rest, 1))
    while ahead:
        stretch = ahead + list(islice(rest, length - 1))
        ahead = list(islice(rest, 1))
        yield stretch, not ahead
