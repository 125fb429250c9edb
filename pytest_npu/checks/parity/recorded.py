"""Parity of the inferences that a test makes itself."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from pytest_npu.checks.parity import check
from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.judge import JudgedRun
from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun
from pytest_npu.checks.parity.reference.runs import reference_name
from pytest_npu.checks.parity.render import render, undecided
from pytest_npu.checks.parity.result import Parity, combine
from pytest_npu.checks.parity.tolerances import by_default, options_by_entry
from pytest_npu.checks.parity.values import Array, Sample, adapt, check_size
from pytest_npu.checks.parity_options import ParityOptions, check_options
from pytest_npu.checks.subject import Subject
from pytest_npu.files import MIB
from pytest_npu.runtime.values import Inference

_IN_MEMORY = 8 * MIB


class InferenceAudit:
    """Saves a test's inferences to a temporary file, and judges them when the test is over."""

    def __init__(self, subject_factory: Callable[[], Subject], **options: Any) -> None:
        self._subject_factory, self._given = subject_factory, options
        self._options = check_options(**options)
        self._spool: IO[bytes] = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._keys: list[str | None] = []
        self.count = 0
        self._began_fresh = True

    def record(self, inference: Inference) -> None:
        if self._spool.closed:  # A fixture's teardown comes after the verdict.
            return
        if inference.signature not in self._keys:
            self._keys.append(inference.signature)
        sizes = len(inference.inputs), len(inference.outputs)
        header = np.array([self._keys.index(inference.signature), inference.fresh, *sizes])
        for array in (header, *inference.inputs, *inference.outputs):
            np.save(self._spool, array.astype(bytes) if array.dtype.hasobject else array)
        self._began_fresh = self._began_fresh if self.count else inference.fresh
        self.count += 1

    def finish(self) -> Parity:
        """With no inference, or too few to show a dead NPU, generated inputs are added."""
        __tracebackhide__ = True
        with self._spool:
            subject = self._subject_factory()
            key2entry = {key: _entry(subject, key) for key in self._keys}
            # A call that gives nothing, such as a reset, has no results to compare.
            entries = {entry.graph.index: entry for entry in key2entry.values() if entry.outputs}
            if not entries:
                return check.compare(subject, **self._given)
            if (refusal := check.lacks_reference(subject, self._options)) is not None:
                return refusal
            if subject.model.stateful and not self._began_fresh:
                cause = "the model still had state from before this test, which is not known"
                remedy = "load the model in the test itself, or call assert_parity()"
                return undecided(subject.rows, reference_name(self._options), cause, remedy)
            entry2options = options_by_entry([entries[n] for n in sorted(entries)], self._options)
            results = []
            with check.inputs_restored(subject):
                for entry, options in entry2options.items():
                    results += _judge(subject, entry, options, self._samples(key2entry))
        return combine(results)

    def _samples(self, key2entry: dict[Any, EntryPoint]) -> Iterator[Sample]:
        self._spool.seek(0)
        for _ in range(self.count):
            place, fresh, inputs, outputs = np.load(self._spool).tolist()
            arrays: list[Array] = [np.load(self._spool) for _ in range(inputs + outputs)]
            key = self._keys[place]
            entry = key2entry[key]
            signature = entry.model.signatures.get(key or "") if key is not None else None
            indices = (
                (signature.inputs.values(), signature.outputs.values())
                if signature
                else (entry.target.inputs, entry.target.outputs)
            )
            given = dict(zip(indices[0], arrays[:inputs], strict=True))
            for _, theirs in entry.inputs:
                check_size(theirs, given[theirs.index].shape)
            yield Sample(
                tuple(adapt(given[theirs.index], theirs, ours) for ours, theirs in entry.inputs),
                entry.graph.index,
                fresh=bool(fresh),
                observed=entry.read(dict(zip(indices[1], arrays[inputs:], strict=True))),
            )


def _judge(
    subject: Subject, entry: EntryPoint, options: ParityOptions, samples: Iterator[Sample]
) -> list[Parity]:
    __tracebackhide__ = True
    if not entry.source.stateful:
        samples = (sample for sample in samples if sample.subgraph == entry.graph.index)
    outcome = check.on_samples(ComparisonRun(subject, entry, options), samples, "recorded")
    outcome, failure = check.rechecked(check.repeated(outcome))
    outcomes = [outcome]
    can_generate = options.expected is None and entry.inputs
    if isinstance(outcome, JudgedRun) and outcome.decision.wants_other_inputs and can_generate:
        plain = by_default(entry, options, outcome.measurements.calibrated)
        outcomes = [outcome.given(supplemented=True), check.on_generated(subject, entry, plain)]
    return [render(each) for each in (*outcomes, failure) if each is not None]


def _entry(subject: Subject, key: str | None) -> EntryPoint:
    source = subject.source or subject.model
    subgraph = source.signatures[key].subgraph if key in source.signatures else 0
    return EntryPoint.between(source, subject.model, subgraph)
