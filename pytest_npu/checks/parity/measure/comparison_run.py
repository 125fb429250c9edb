"""Running one entry point on the NPU and on the reference, and measuring. It judges nothing."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice

from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.inputs.generate import default_count
from pytest_npu.checks.parity.measure import boxes
from pytest_npu.checks.parity.measure.metrics import Metrics
from pytest_npu.checks.parity.measure.probes import Probe, Unavailable, open_probe, visible
from pytest_npu.checks.parity.measure.tasks import Task
from pytest_npu.checks.parity.measure.tensor_stats import TensorStats
from pytest_npu.checks.parity.reference.runs import Reference, References
from pytest_npu.checks.parity.tensor_selection import GraphAnalysis
from pytest_npu.checks.parity.tolerances import output_tolerances
from pytest_npu.checks.parity.values import Sample, Values, fingerprint, same
from pytest_npu.checks.parity_options import ParityOptions
from pytest_npu.checks.subject import Subject
from pytest_npu.files import MIB
from pytest_npu.runtime.executor import Executor

#: Beyond the first batch, this many of the worst samples are kept as evidence.
_WORST_KEPT = 4
#: A stateful model's evidence is all that went before, as far as this allows.
_SEQUENCE_BYTES = 16 * MIB
_SEQUENCE_LENGTH = 1024
_PROGRESS_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class KeptCase:
    """A sample kept as evidence. Both results are empty if it was for another entry point."""

    number: int
    sample: Sample
    got: Values
    truth: Values
    badness: float


class ComparisonRun:
    """One entry point's samples, run in batches on the NPU and on the reference.

    It keeps running statistics for each selected tensor, and a few samples as evidence.
    """

    def __init__(self, subject: Subject, entry: EntryPoint, options: ParityOptions) -> None:
        self.subject, self.entry, self.options = subject, entry, options
        analysis = GraphAnalysis(entry.graph)
        #: ``caveats`` are what this run could not show, one sentence each.
        self.tolerances, self.caveats = output_tolerances(entry, options, analysis)
        self.notes: list[str] = []
        #: The outputs for which the user set no limit.
        self.calibrated = [n for n, limits in self.tolerances.items() if not limits.explicit]
        selection = [analysis.select(index, "output") for index in self.tolerances]
        self.metrics = {
            w.tensor.index: Metrics(w, self.tolerances[w.tensor.index]) for w in selection
        }
        if options.inner and subject.source:
            selection += analysis.inner(self.calibrated)
        self.index2stats = {selected.tensor.index: TensorStats(selected) for selected in selection}
        self.task = Task(entry.graph, options) if options.task else None
        self.cases: list[KeptCase] = []
        self.count = 0
        self.reference = self.inputs_id = ""
        #: Why there were no twins to measure the limits with, if some were wanted.
        self.uncalibrated = ""
        #: Outputs that differed between two runs of one sample.
        self.unstable: list[int] = []
        #: Partitions that the runtime gave back to the CPU.
        self.lost = 0
        self._calibrate = bool(self.calibrated or self.task)
        self._detections = boxes.post_processed(entry.graph)
        self._batch_size = default_count(entry.source, entry.graph)
        #: So many cases at the start follow one another; the rest are the worst of what came later.
        self.unbroken = self._batch_size
        self._stack = ExitStack()
        self._copy: Executor | None = None
        self._probes: list[Probe] | None = None
        #: Why inner tensors went unchecked.
        self._probe_problem = ""
        self._bytes_left = _SEQUENCE_BYTES

    def measure(self, samples: Iterable[Sample]) -> None:
        """Raises ``NoReference``, and whatever the shipped file raises on the NPU."""
        __tracebackhide__ = True
        said = time.monotonic()
        with self._stack:
            inner = [index for index in self.index2stats if index not in self.tolerances]
            references = References(
                self.subject,
                self.entry,
                inner,
                self.options,
                self._stack,
                calibrate=self._calibrate,
            )
            for batch, last in _batches(samples, self._batch_size):
                # The reference goes first, so that inputs which it refuses never reach the NPU.
                self._measure_batch(batch, references.compute(batch, last=last))
                self.inputs_id = fingerprint(batch, self.inputs_id)
                if time.monotonic() - said > _PROGRESS_SECONDS and not last:
                    said = time.monotonic()
                    self.subject.say(f"parity of {self.subject.model.name}: {self.count} samples")
            self.reference, self.uncalibrated = references.name, references.uncalibrated
            if self.uncalibrated:
                self.caveats.append(f"the limits are not calibrated: {self.uncalibrated}")
            why = self._probe_problem or references.problem
            if why and self.options.inner and self.calibrated:
                self._note_unchecked(inner, why)
            if not self.entry.source.stateful:
                self._repeat()
        self.index2stats = {
            index: stats for index, stats in self.index2stats.items() if stats.samples
        }

    @property
    def cases_to_rerun(self) -> list[KeptCase]:
        """The worst first; or, for a model with state, those that followed one another."""
        if self.entry.source.stateful:
            return self.cases[: self.unbroken]
        return sorted(self.cases, key=lambda case: -case.badness)

    def _note_unchecked(self, inner: list[int], why: str) -> None:
        checked = sum(self.index2stats[index].samples == self.count for index in inner)
        if why.startswith("no converter"):
            self.notes.append(f"some inner tensors were not checked: {why}")
            why = f"no converter for the {'others' if checked else 'inner tensors'}"
        elif self._probe_problem:
            why = f"no copy could show the {'others' if checked else 'inner tensors'} ({why})"
        plus = f", plus {checked} of {len(inner)} inner tensors" if checked else ""
        self.caveats.append(f"outputs only{plus}: {why}")

    def _measure_batch(self, batch: Sequence[Sample], references: list[Reference]) -> None:
        __tracebackhide__ = True
        own = [sample for sample in batch if sample.subgraph == self.entry.graph.index]
        outputs = [sample.observed for sample in own if sample.observed is not None]
        outputs = outputs or self._run_shipped(batch)
        # A batch of calls to other entry points has no references, yet changes the copies' state.
        comparable = all(self.index2stats.keys() <= each.truth.keys() for each in references)
        hidden = self._run_probes(batch) if comparable else []
        results = iter(zip(outputs, references, *hidden, strict=True))
        for sample in batch:
            case = KeptCase(self.count, sample, {}, {}, 0)
            if sample.subgraph == self.entry.graph.index:
                shipped, reference, *inner = next(results)
                got = {n: array for values in (*inner, shipped) for n, array in values.items()}
                case = self._count(sample, got, reference)
            self._keep(case)

    def _count(self, sample: Sample, got: Values, reference: Reference) -> KeptCase:
        truth = {
            index: array.reshape(got[index].shape)
            if index in got and sample.expected and array.size == got[index].size
            else array
            for index, array in reference.truth.items()
        }
        truth = boxes.in_order(truth, self._detections)
        base = truth
        if reference.base is not reference.truth and sample.expected:
            base = boxes.in_order(reference.base, self._detections)
        got = boxes.in_order(got, self._detections, truth)
        twins = [boxes.in_order(twin, self._detections, base) for twin in reference.twins]
        badness = [
            stats.add(got[n], truth[n], [twin[n] for twin in twins], base[n])
            for n, stats in self.index2stats.items()
            if n in got
        ]
        for index, metrics in self.metrics.items():
            metrics.add(got[index], truth[index])
        if self.task:
            self.task.add(sample, got, truth, twins)
        self.count += 1
        return KeptCase(self.count - 1, sample, got, truth, max(badness, default=0))

    def _keep(self, case: KeptCase) -> None:
        cases = self.cases
        arrays = (*case.sample.inputs, *case.got.values(), *case.truth.values())
        self._bytes_left -= sum(array.nbytes for array in arrays)
        if self.entry.source.stateful and self._bytes_left > 0 and len(cases) < _SEQUENCE_LENGTH:
            self.unbroken = max(self.unbroken, len(cases) + 1)
        cases.append(case)
        if len(cases) > self.unbroken + _WORST_KEPT:
            cases.remove(min(cases[self.unbroken :], key=lambda other: other.badness))

    def _run_shipped(self, samples: Sequence[Sample]) -> list[Values]:
        """On the test's own executor, unless that would change its state or its shapes."""
        __tracebackhide__ = True
        entry, executor = self.entry, self.subject.executor
        if self._copy is None and (entry.source.stateful or executor.closed):
            self._copy = self._stack.enter_context(self.subject.reopen())
        if self._copy is None:
            shapes = entry.shapes(executor)
            if any([a.shape for a in entry.feed(sample).values()] != shapes for sample in samples):
                self._copy = self._stack.enter_context(self.subject.reopen())
        executor = self._copy or executor
        results = list(entry.run(executor, samples))
        self.lost = max(self.lost, executor.partitions_lost)
        return results

    def _run_probes(self, samples: Sequence[Sample]) -> list[list[Values]]:
        if self._probes is None:
            self._probes, kept = [], visible(self.entry)
            inner = [index for index in self.index2stats if index not in self.tolerances]
            # What the shipped file still has is read from it, and not from a new conversion.
            for shipped in (True, False):
                if tensors := [index for index in inner if (index in kept) == shipped]:
                    try:
                        probe = open_probe(self.subject, self.entry, tensors, self._stack)
                        self._probes.append(probe)
                    except Unavailable as error:
                        self._probe_problem = self._probe_problem or str(error)
        results = []
        for probe in list(self._probes):
            try:
                results.append(probe.run(samples))
            except Unavailable as error:
                self._probe_problem = self._probe_problem or str(error)
                self._probes.remove(probe)
        return results

    def _repeat(self) -> None:
        __tracebackhide__ = True
        cases = self.cases[:2]
        again = self._run_shipped([replace(case.sample, observed=None) for case in cases])
        for case, values in zip(cases, again, strict=True):
            values = boxes.in_order(values, self._detections, case.truth)
            self.unstable += [n for n in self.tolerances if not same(values[n], case.got[n])]


def _batches(samples: Iterable[Sample], length: int) -> Iterator[tuple[list[Sample], bool]]:
    """Lists of samples, each with whether it is the last."""
    rest = iter(samples)
    ahead = list(islice(rest, 1))
    while ahead:
        batch = ahead + list(islice(rest, length - 1))
        ahead = list(islice(rest, 1))
        yield batch, not ahead
