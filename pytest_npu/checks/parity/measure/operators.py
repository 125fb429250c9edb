"""Each operator's own error: its result on the NPU against the reference's from the same inputs.

The NPU runs a copy that shows every tensor. The host runs an *unchained* copy, in which each
operator reads what the NPU gave it, so no error is handed on and no rounding builds up.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.measure import boxes
from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun
from pytest_npu.checks.parity.measure.probes import Unavailable, attempt, open_probe
from pytest_npu.checks.parity.measure.tensor_stats import TensorStats
from pytest_npu.checks.parity.measurements import Fault, LimitUse, OperatorCheck
from pytest_npu.checks.parity.reference.runs import HostRun, NoReference
from pytest_npu.checks.parity.tensor_selection import GraphAnalysis, SelectedTensor
from pytest_npu.checks.parity.values import Array, Sample, Values, same
from pytest_npu.checks.subject import Subject
from pytest_npu.files import MIB
from pytest_npu.model import Operator, Subgraph, Trait
from pytest_npu.model.format import FLOAT_STEP

#: Two correct kernels may each be a step from the exact result, on opposite sides.
STEPS = 2
#: Truncating loses half a step on average. A whole step is a wrong zero point.
MEAN_STEPS = 0.75
#: Values shown by one copy of the model, and values kept for a reproducer.
_GROUP_VALUES = 64 * MIB
_HISTORY_BYTES = 24 * MIB
#: Once an operator is wrong, so many samples are enough to tell whether an earlier one is.
_ENOUGH = 4


class _StepStats:
    """For an operator that rounds once, to a quantized result."""

    def __init__(self, selected: SelectedTensor) -> None:
        self.selected, self.broken = selected, ""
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
        return max(self.selected.step or 1, FLOAT_STEP * self._size)

    @property
    def limit(self) -> float:
        return max(STEPS * self._step, self._step + self._kernel_peak)

    def calibrated(self) -> LimitUse:
        if self.broken:
            return LimitUse(math.inf, self.broken)
        step, limit = self._step, self.limit
        text = f"is off by up to {self._peak:g} steps; rounding explains {limit:g}"
        mean, allowed = (total / max(self._values, 1) for total in (self._sum, self._kernel_sum))
        lean = abs(mean) / (MEAN_STEPS * step + abs(allowed))
        if lean > 1 >= self._peak / limit:
            return LimitUse(lean, f"is off by {mean:+.2f} steps on average, which is no rounding")
        return LimitUse(self._peak / limit, text)


def check_operators(run: ComparisonRun, wrong: Collection[int], *, every: bool) -> OperatorCheck:
    """Check the operators on a run's kept samples, and whether they add up to its wrong tensors."""
    if run.subject.source is None:
        return OperatorCheck(problem="its source is not known")
    cases = run.cases_to_rerun
    try:
        samples = [case.sample for case in cases]
        faults, shown = find_faults(run.subject, run.entry, samples, show=wrong, every=every)
    except Unavailable as error:
        return OperatorCheck(problem=str(error))
    reproduced = set(wrong if max(run.cases, key=lambda case: case.badness) in cases else ())
    detections = boxes.post_processed(run.entry.graph)
    for case, values in zip((case for case in cases if case.got), shown, strict=True):
        again = boxes.in_order(values, detections, case.truth)
        reproduced &= {n for n in again.keys() & case.got.keys() if same(again[n], case.got[n])}
    return OperatorCheck(faults, frozenset(reproduced))


def find_faults(
    subject: Subject,
    entry: EntryPoint,
    samples: Sequence[Sample],
    *,
    show: Collection[int] = (),
    every: bool = True,
) -> tuple[list[Fault], list[Values]]:
    """The wrong operators, and for each sample the NPU's values of the tensors in ``show``.

    It checks ``every`` operator, or only the delegated ones. Raises ``Unavailable``.
    """
    graph, analysis = entry.graph, GraphAnalysis(entry.graph)
    # A runtime that hides its graph does not tell which operators are delegated.
    every = every or not subject.delegated
    chosen = [
        op
        for op in graph.operators
        if any(map(analysis.can_expose, op.outputs))
        if every or op.calls or (graph.index, op.index) in subject.delegated
        # The unchained copy lacks the other entry points, which may have written the variable.
        if not op.has(Trait.READS_VARIABLE) or all(s.subgraph == graph.index for s in samples)
    ]
    shown: list[Values] = [{} for sample in samples if sample.subgraph == graph.index]
    for group in _groups(graph, chosen):
        try:
            if faults := _check_group(subject, entry, analysis, group, samples, show, iter(shown)):
                return faults, shown
        except NoReference as error:
            raise Unavailable(f"the host cannot run single operators: {error}") from None
    return [], shown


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


def _check_group(
    subject: Subject,
    entry: EntryPoint,
    analysis: GraphAnalysis,
    group: list[Operator],
    samples: Sequence[Sample],
    show: Collection[int],
    shown: Iterator[Values],
) -> list[Fault]:
    graph = entry.graph
    results = [index for op in group for index in op.outputs if analysis.can_expose(index)]
    read = [index for op in group for index in op.inputs if analysis.can_expose(index)]
    read = list(dict.fromkeys(read))
    with attempt():
        edit = entry.source.format
        unchained = edit.unchain(edit.promote(entry.source, graph.index), read, results)
    index2stats = _stats_for(unchained.subgraphs[0], results)
    detections = boxes.post_processed(graph)
    history: deque[Values] = deque()
    with ExitStack() as stack:
        probe = open_probe(subject, entry, dict.fromkeys([*read, *results]), stack)
        host = EntryPoint.exposing(unchained, 0)
        runs = [HostRun(host, "reference", stack), HostRun(host, "builtin", stack)]
        by_twins = (stats for stats in index2stats.values() if isinstance(stats, TensorStats))
        if any(stats.selected.kind == "rounded" for stats in by_twins):
            runs += [HostRun(host, "builtin", stack, twin) for twin in range(2)]
        fresh = False
        for sample in samples:
            fresh |= sample.fresh
            for got in probe.run([sample]):
                forced = [Sample((*sample.inputs, *(got[index] for index in read)), fresh=fresh)]
                truth, *twins = (run.run(forced)[0] for run in runs)
                fresh, truth = False, boxes.in_order(truth, detections)
                next(shown).update({index: got[index] for index in show if index in got})
                got, *twins = (boxes.in_order(each, detections, truth) for each in (got, *twins))
                for index, stats in index2stats.items():
                    alike = twins if stats.selected.kind == "rounded" else twins[:1]
                    stats.add(got[index], truth[index], [t[index] for t in alike], truth[index])
                history.append(got | dict(zip(graph.inputs, sample.inputs, strict=True)))
            size = sum(array.nbytes for array in history[0].values()) if history else 0
            full = len(history) > 1 and size * len(history) > _HISTORY_BYTES
            enough = full or (len(history) >= _ENOUGH and len(history) % _ENOUGH == 0)
            if enough and any(stats.calibrated().ratio > 1 for stats in index2stats.values()):
                break
            if full:
                history.popleft()
    faults = []
    for index, stats in index2stats.items():
        if (use := stats.calibrated()).ratio > 1 and (op := graph.producer(index)):
            label, has_macs = analysis.select(index, "operator").label, graph.macs(op) > 0
            limit = stats.limit if isinstance(stats, _StepStats) else None
            faults.append(Fault(op.index, index, label, use, has_macs, list(history), limit))
    return faults


def _stats_for(graph: Subgraph, results: list[int]) -> dict[int, TensorStats | _StepStats]:
    analysis = GraphAnalysis(graph)
    index2stats: dict[int, TensorStats | _StepStats] = {}
    for index in results:
        selected, op = analysis.select(index, "operator"), graph.producer(index)
        # Loops and recurrent cells round many times over, so only twins can tell how much.
        state = (graph.tensors[n].is_variable for n in (op.inputs if op else ()) if n >= 0)
        repeats = any(state) or (op and op.calls)
        simple = selected.tensor.is_quantized and selected.kind == "rounded" and not repeats
        index2stats[index] = _StepStats(selected) if simple else TensorStats(selected)
    return index2stats
