"""Parity of the inferences that a test makes itself."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from pytest_npu.checks.parity.check import (
    compare,
    frozen,
    inputs_restored,
    judge,
    lacks_reference,
    on_generated,
    result_of,
)
from pytest_npu.checks.parity.data import annotated
from pytest_npu.checks.parity.explain import explain, undecided
from pytest_npu.checks.parity.port import Port
from pytest_npu.checks.parity.reference import reference_name
from pytest_npu.checks.parity.result import Parity, combine
from pytest_npu.checks.parity.tolerances import by_default, options_by_port
from pytest_npu.checks.parity.values import Array, Sample, adapt, check_size
from pytest_npu.checks.parity.verdict import Verdict
from pytest_npu.checks.parity_options import ParityOptions, check_options
from pytest_npu.checks.subject import Subject
from pytest_npu.files import MIB

if TYPE_CHECKING:
    from pytest_npu.runtime import Inference

_IN_MEMORY = 8 * MIB


class InferenceAudit:
    """Spools inferences as they happen, and judges them when the test is over."""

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
            key2port = {key: _port(subject, key) for key in self._keys}
            # A call that gives nothing, such as a reset, has no results to compare.
            ports = {port.graph.index: port for port in key2port.values() if port.outputs}
            if not ports:
                return compare(subject, **self._given)
            if (refusal := lacks_reference(subject, self._options)) is not None:
                return refusal
            if subject.model.stateful and not self._began_fresh:
                cause = "the model still had state from before this test, which is not known"
                remedy = "load the model in the test itself, or call assert_parity()"
                return undecided(subject.rows, reference_name(self._options), cause, remedy)
            port2options = options_by_port([ports[n] for n in sorted(ports)], self._options)
            results = []
            with inputs_restored(subject):
                for port, options in port2options.items():
                    results += _judge(subject, port, options, self._samples(key2port))
        return combine(results)

    def _samples(self, key2port: dict[Any, Port]) -> Iterator[Sample]:
        self._spool.seek(0)
        for _ in range(self.count):
            place, fresh, inputs, outputs = np.load(self._spool).tolist()
            arrays: list[Array] = [np.load(self._spool) for _ in range(inputs + outputs)]
            key = self._keys[place]
            port = key2port[key]
            signature = port.model.signatures.get(key or "") if key is not None else None
            indices = (
                (signature.inputs.values(), signature.outputs.values())
                if signature
                else (port.target.inputs, port.target.outputs)
            )
            given = dict(zip(indices[0], arrays[:inputs], strict=True))
            for _, theirs in port.inputs:
                check_size(theirs, given[theirs.index].shape)
            yield Sample(
                tuple(adapt(given[theirs.index], theirs, ours) for ours, theirs in port.inputs),
                port.graph.index,
                fresh=bool(fresh),
                observed=port.read(dict(zip(indices[1], arrays[inputs:], strict=True))),
            )


def _judge(
    subject: Subject, port: Port, options: ParityOptions, samples: Iterator[Sample]
) -> list[Parity]:
    __tracebackhide__ = True
    if not port.source.stateful:
        samples = (sample for sample in samples if sample.subgraph == port.graph.index)
    outcome = judge(subject, port, options, annotated(samples, port, options), "recorded")
    dead = [explain(failure)] if (failure := frozen(outcome)) else []
    if not isinstance(outcome, Verdict) or outcome.suspect or not outcome.insensitive:
        return [result_of(outcome), *dead]
    if options.expected is not None or not port.inputs:
        return [explain(outcome), *dead]
    generated = on_generated(subject, port, by_default(port, options, outcome.calibrated))
    return [explain(outcome, supplemented=True), result_of(generated), *dead]


def _port(subject: Subject, key: str | None) -> Port:
    source = subject.source or subject.model
    subgraph = source.signatures[key].subgraph if key in source.signatures else 0
    return Port.between(source, subject.model, subgraph)
