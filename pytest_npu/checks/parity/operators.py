"""Each operator's own error: its result on the NPU against the reference's from the same inputs.

The NPU runs a copy that shows every tensor. The host runs an *unchained* copy, in which each
operator reads what the NPU gave it, so no error is handed on and no rounding builds up.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from pytest_npu.checks.parity import boxes
from pytest_npu.checks.parity.gauge import Excess, Gauge
from pytest_npu.checks.parity.port import Port
from pytest_npu.checks.parity.probes import Unavailable, attempt, open_probe
from pytest_npu.checks.parity.reference import HostRun, NoReference
from pytest_npu.checks.parity.twins import FLOAT_STEP
from pytest_npu.checks.parity.values import Array, Sample, Values, is_quantized
from pytest_npu.checks.parity.watch import Survey, Watch
from pytest_npu.checks.subject import Subject
from pytest_npu.files import MIB
from pytest_npu.model import Model, Operator, Subgraph
from pytest_npu.model.tflite.edit import pack, promote, unpack

#: Two correct kernels may each be a step from the exact result, on opposite sides.
STEPS = 2
#: Truncating loses half a step on average. A whole step is a wrong zero point.
MEAN_STEPS = 0.75
#: Values shown by one copy of the model, and values kept for a reproducer.
_GROUP_VALUES = 64 * MIB
_HISTORY_BYTES = 24 * MIB
#: Once an operator is wrong, so many samples are enough to tell whether an earlier one is.
_ENOUGH = 4


@dataclass(frozen=True)
class Fault:
    """An operator that is wrong by itself, with the NPU's tensors in the samples that show it."""

    op: Operator
    watch: Watch
    excess: Excess
    history: list[Values]
    #: The most that one value may be off, if the operator rounds just once.
    limit: float | None


@dataclass
class Audit:
    #: In graph order.
    faults: list[Fault] = field(default_factory=list)
    #: For each sample, the tensors that the caller asked for.
    shown: list[Values] = field(default_factory=list)


class _StepGauge:
    """For an operator that rounds once, to a quantized result."""

    def __init__(self, watch: Watch) -> None:
        self.watch, self.broken = watch, ""
        self._peak = self._kernel_peak = self._size = 0.0
        self._sum = self._kernel_sum = self._values = 0

    def add(self, got: Array, reference: Array, twins: Sequence[Array], base: Array) -> None:
        if got.shape != reference.shape:
            self.broken = f"has shape {list(got.shape)}, not {list(reference.shape)}"
            return
        wide = np.int16 if got.itemsize == 1 else np.int64
        error, kernel = (np.subtract(x, base, dtype=wide) for x in (got, *(twins[:1] or [base])))
        self._peak = max(self._peak, float(np.max(np.abs(error), initial=0)))
        self._kernel_peak = max(self._kernel_peak, float(np.max(np.abs(kernel), initial=0)))
        if got.itemsize > 1:
            self._size = max(self._size, float(np.max(np.abs(base.astype(wide)), initial=0)))
        elif got.size >= 64:
            self._sum += int(error.sum())
            self._kernel_sum += int(kernel.sum())
            self._values += max(int(np.count_nonzero((base != base.min()) | (error != 0))), 64)

    @property
    def _step(self) -> float:
        # Wide types have more steps than an accelerator's tables and multipliers resolve.
        return max(self.watch.step or 1, FLOAT_STEP * self._size)

    @property
    def limit(self) -> float:
        return max(STEPS * self._step, self._step + self._kernel_peak)

    def calibrated(self) -> Excess:
        step, limit = self._step, self.limit
        text = f"is off by up to {self._peak:g} steps; rounding explains {limit:g}"
        mean, allowed = (total / max(self._values, 1) for total in (self._sum, self._kernel_sum))
        lean = abs(mean) / (MEAN_STEPS * step + abs(allowed))
        if lean > 1 >= self._peak / limit:
            return Excess(lean, f"is off by {mean:+.2f} steps on average, which is no rounding")
        return Excess(self._peak / limit, text)


def audit_operators(
    subject: Subject,
    port: Port,
    samples: Sequence[Sample],
    *,
    show: Collection[int] = (),
    every: bool = True,
) -> Audit:
    """Check ``every`` operator, or only the delegated ones. Raises ``Unavailable``."""
    graph, survey = port.graph, Survey(port.graph)
    # A runtime that hides its graph does not tell which operators are delegated.
    every = every or not subject.delegated
    chosen = [
        op
        for op in graph.operators
        if any(map(survey.can_expose, op.outputs))
        if every or op.calls or (graph.index, op.index) in subject.delegated
        # The unchained copy lacks the other entry points, which may have written the variable.
        if op.name != "READ_VARIABLE" or all(s.subgraph == graph.index for s in samples)
    ]
    audit = Audit(shown=[{} for sample in samples if sample.subgraph == graph.index])
    for group in _groups(graph, chosen):
        try:
            _audit_group(subject, port, survey, group, samples, show, audit)
        except NoReference as error:
            raise Unavailable(f"the host cannot run single operators: {error}") from None
        if audit.faults:
            break
    return audit


def _groups(graph: Subgraph, operators: list[Operator]) -> Iterator[list[Operator]]:
    group: list[Operator] = []
    size = 0
    for op in operators:
        more = sum(graph.tensors[index].size for index in op.outputs)
        if group and size + more > _GROUP_VALUES:
            yield group
            group, size = [], 0
        group.append(op)
        size += more
    if group:
        yield group


def _audit_group(
    subject: Subject,
    port: Port,
    survey: Survey,
    group: list[Operator],
    samples: Sequence[Sample],
    show: Collection[int],
    audit: Audit,
) -> None:
    graph = port.graph
    results = [index for op in group for index in op.outputs if survey.can_expose(index)]
    read = [index for op in group for index in op.inputs if survey.can_expose(index)]
    read = list(dict.fromkeys(read))
    with attempt():
        unchained = _unchain(promote(port.source, graph.index), read, results)
    gauges = _gauges(unchained.subgraphs[0], results)
    detections = boxes.post_processed(graph)
    history: deque[Values] = deque()
    shown = iter(audit.shown)
    with ExitStack() as stack:
        probe = open_probe(subject, port, dict.fromkeys([*read, *results]), stack)
        host = Port.between(unchained, unchained, 0)
        runs = [HostRun(host, "reference", stack), HostRun(host, "builtin", stack)]
        if any(isinstance(g, Gauge) and g.watch.kind == "rounded" for g in gauges.values()):
            runs += [HostRun(host, "builtin", stack, twin) for twin in range(2)]
        fresh = False
        for sample in samples:
            fresh |= sample.fresh
            for got in probe.run([sample]):
                forced = [Sample((*sample.inputs, *(got[index] for index in read)), fresh=fresh)]
                truth, *twins = (run.run(forced)[0] for run in runs)
                fresh, truth = False, boxes.tidy(truth, detections)
                next(shown).update({index: got[index] for index in show if index in got})
                got, *twins = (boxes.tidy(values, detections, truth) for values in (got, *twins))
                for index, gauge in gauges.items():
                    alike = twins if gauge.watch.kind == "rounded" else twins[:1]
                    gauge.add(got[index], truth[index], [t[index] for t in alike], truth[index])
                history.append(got | dict(zip(graph.inputs, sample.inputs, strict=True)))
            size = sum(array.nbytes for array in history[0].values()) if history else 0
            full = len(history) > 1 and size * len(history) > _HISTORY_BYTES
            enough = full or (len(history) >= _ENOUGH and len(history) % _ENOUGH == 0)
            if enough and any(_verdict(gauge).ratio > 1 for gauge in gauges.values()):
                break
            if full:
                history.popleft()
    for index, gauge in gauges.items():
        excess = _verdict(gauge)
        if excess.ratio > 1 and (op := graph.producer(index)):
            watch = survey.watch(index, "operator")
            limit = gauge.limit if isinstance(gauge, _StepGauge) else None
            audit.faults.append(Fault(op, watch, excess, list(history), limit))


def _verdict(gauge: Gauge | _StepGauge) -> Excess:
    return Excess(math.inf, gauge.broken) if gauge.broken else gauge.calibrated()


def _gauges(graph: Subgraph, results: list[int]) -> dict[int, Gauge | _StepGauge]:
    survey = Survey(graph)
    gauges: dict[int, Gauge | _StepGauge] = {}
    for index in results:
        watch, op = survey.watch(index, "operator"), graph.producer(index)
        # Loops and recurrent cells round many times over, so only twins can tell how much.
        state = (graph.tensors[n].is_variable for n in (op.inputs if op else ()) if n >= 0)
        repeats = any(state) or (op and op.calls)
        simple = is_quantized(watch.tensor) and watch.kind == "rounded" and not repeats
        gauges[index] = _StepGauge(watch) if simple else Gauge(watch)
    return gauges


def _unchain(model: Model, read: list[int], results: list[int]) -> Model:
    """The model whose operators take the tensors ``read`` from further inputs."""
    root = unpack(model)
    graph = root.subgraphs[0]
    old2new = {old: new for new, old in enumerate(read, len(graph.tensors))}
    for old in read:
        tensor = copy.copy(graph.tensors[old])
        tensor.name, tensor.buffer = f"given:{old}", 0
        graph.tensors.append(tensor)
    for op, parsed in zip(graph.operators, model.subgraphs[0].operators, strict=True):
        op.inputs = [old2new.get(index, index) for index in parsed.inputs]
    graph.inputs, graph.outputs = [*model.subgraphs[0].inputs, *old2new.values()], results
    root.signatureDefs = None
    return pack(root, model.name)
