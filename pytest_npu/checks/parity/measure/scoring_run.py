"""Running a task's samples. A large set is scored at the board's pace, apart from its tensors.

Comparing tensors takes the slow reference kernels and the twins. So of a large set only the first
samples are compared, and those on which the NPU is furthest from the CPU.
"""

from __future__ import annotations

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice

import numpy as np

from pytest_npu.checks.accuracy.metric import Prediction
from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun
from pytest_npu.checks.parity.measure.probes import Shipped
from pytest_npu.checks.parity.measure.tasks import Task
from pytest_npu.checks.parity.reference import cache
from pytest_npu.checks.parity.reference.runs import HostRun, NoReference, host_id, other_model
from pytest_npu.checks.parity.values import Array, Sample, Values, fingerprint
from pytest_npu.checks.parity_options import REFERENCES
from pytest_npu.files import MIB

#: Part of the cache's key. Raise it when a metric reads outputs in another way.
_READING_VERSION = 1
#: A set is small if it fits in both budgets. Whatever they allow, it has 8 to 256 samples.
_SMALL_MACS, _SMALL_BYTES = 10**10, 64 * MIB
#: Of a large set, tensors are compared on at most so many samples, and so many are the furthest.
_COMPARED, _FURTHEST = 64, 4
_CHUNK_BYTES, _CHUNK_SAMPLES = 32 * MIB, 64
_SKETCH = 64
_PROGRESS_SECONDS = 5.0


def measure_task(run: ComparisonRun, samples: Iterable[Sample], *, given: bool) -> None:
    """In place of ``run.measure``, for a run that has a task."""
    __tracebackhide__ = True
    assert run.task is not None
    entry, options, rest = run.entry, run.options, iter(samples)
    with ExitStack() as stack:
        hosts: dict[str, _HostColumn] = {}
        if options.reference not in REFERENCES:
            hosts["reference"] = _HostColumn(other_model(entry, options), run.task, stack)
        if run.subject.source:
            own = EntryPoint.exposing(entry.source, entry.graph.index)
            hosts["cpu" if hosts else "reference"] = _HostColumn(own, run.task, stack)
        limited = any(limits.explicit for limits in run.tolerances.values())
        on_host = options.expected is None and options.reference != "board"
        head = []
        if given and on_host and not limited and not entry.source.stateful:
            head = list(islice(rest, 1))
            small = _small_set(entry, head)
            head += islice(rest, small)
            if len(head) > small:
                first = min(small, _COMPARED) - _FURTHEST
                compared = _score_apart(run, hosts, head, rest, first, stack)
                stack.close()
                run.measure(compared)
                return
        if "cpu" in hosts:
            run.task.run_on_cpu = hosts["cpu"].outputs_if_it_runs
        run.measure(chain(head, rest))


def _size(sample: Sample) -> int:
    return sum(array.nbytes for array in sample.inputs) or 1


def _small_set(entry: EntryPoint, first: Sequence[Sample]) -> int:
    macs, size = sum(map(entry.graph.macs, entry.graph.operators)), sum(map(_size, first))
    return min(max(min(_SMALL_MACS // (macs or 1), _SMALL_BYTES // (size or 1)), 8), 256)


def _sketch(values: Values) -> Array:
    """A few sums of each output, which tell how far two results are apart at little cost."""
    sums = [np.zeros(0)]
    for array in (values[index].ravel() for index in sorted(values)):
        if array.dtype.kind in "biuf" and array.size:
            starts = np.arange(_SKETCH) * array.size // _SKETCH
            sums.append(np.add.reduceat(array, starts, dtype=float))
    return np.concatenate(sums)


@dataclass(frozen=True, eq=False)
class _Result:
    """A sample that the NPU has run."""

    sample: Sample
    fingerprint: str
    outputs: Values


class _HostColumn:
    """A model on the host's optimised kernels. What the metric reads of its outputs is cached."""

    def __init__(self, entry: EntryPoint, task: Task, stack: ExitStack) -> None:
        self._host, self._task, self._refused = HostRun(entry, "builtin", stack), task, False
        self._id = (
            entry.model.sha256,
            entry.source.sha256,
            entry.graph.index,
            host_id(entry.model.format.runtime_package),
        )

    def _cached(
        self, samples: Sequence[Sample], key: object, keep: Callable[[Values], Values]
    ) -> list[Values]:
        name = fingerprint((), "scores", _READING_VERSION, self._id, key)
        if runs := cache.recall(name):
            return runs[0]
        kept = [keep(self._host.run([sample], rounded=False)[0]) for sample in samples]
        cache.remember(name, [kept])
        return kept

    def outputs(self, sample: Sample) -> Values:
        return self._cached([sample], fingerprint([sample]), dict)[0]

    def outputs_if_it_runs(self, sample: Sample) -> Values | None:
        try:
            return None if self._refused else self._host.run([sample])[0]
        except NoReference:  # The comparison says why.
            self._refused = True
            return None

    def predictions(self, results: Sequence[_Result]) -> list[tuple[Array, Prediction]]:
        """The sketch and the prediction for each sample."""

        def keep(values: Values) -> Values:
            return dict(enumerate([_sketch(values), *self._task.read(values)]))

        key = self._task.reading, [result.fingerprint for result in results]
        kept = self._cached([result.sample for result in results], key, keep)
        return [(parts[0], [parts[n] for n in range(1, len(parts))]) for parts in kept]


def _score_apart(
    run: ComparisonRun,
    columns: dict[str, _HostColumn],
    head: list[Sample],
    rest: Iterator[Sample],
    first: int,
    stack: ExitStack,
) -> list[Sample]:
    """Score every sample. Return the ``first`` and the furthest, with the NPU's outputs."""
    __tracebackhide__ = True
    task = run.task
    assert task is not None
    # The reference goes first, so that inputs which it refuses never reach the NPU.
    task.prepare(head[0], columns["reference"].outputs(head[0]))
    task.scored_apart, said = True, time.monotonic()
    compared: list[Sample] = []
    furthest: list[tuple[float, int, Sample]] = []
    for result, hosts in _with_hosts(_on_npu(run, head, rest, stack), columns):
        predictions = {name: prediction for name, (_, prediction) in hosts.items()}
        task.score(result.sample, predictions | {"npu": task.read(result.outputs)})
        sample = replace(result.sample, observed=result.outputs)
        if len(compared) < first:
            compared.append(sample)
        else:
            ours, theirs = _sketch(result.outputs), hosts.get("cpu", hosts["reference"])[0]
            with np.errstate(all="ignore"):
                distance = np.abs(ours - theirs).sum() if ours.shape == theirs.shape else np.nan
            push = heapq.heappush if len(furthest) < _FURTHEST else heapq.heappushpop
            push(furthest, (np.inf if np.isnan(distance) else distance, -task.count, sample))
        if time.monotonic() - said > _PROGRESS_SECONDS:
            said = time.monotonic()
            run.subject.say(f"score of {run.subject.model.name}: {task.count} samples")
    return compared + [sample for *_, sample in sorted(furthest, key=lambda each: -each[1])]


def _on_npu(
    run: ComparisonRun, head: list[Sample], rest: Iterator[Sample], stack: ExitStack
) -> Iterator[_Result]:
    """Stream the samples through the shipped file, so that the board works while the host does."""
    __tracebackhide__ = True
    entry, shipped = run.entry, Shipped(run.subject, run.entry, stack)
    sent: deque[Sample] = deque()

    def feeds(samples: Iterable[Sample]) -> Iterator[Values]:
        for sample in samples:
            sent.append(sample)
            yield entry.feed(sample)

    samples = chain((head.pop(0) for _ in range(len(head))), rest)
    for _, alike in groupby(samples, lambda sample: [array.shape for array in sample.inputs]):
        executor = shipped.executor_for([first := next(alike)])
        for values in executor.run_feeds(feeds(chain([first], alike)), entry.key):
            sample = sent.popleft()
            yield _Result(sample, fingerprint([sample]), entry.read(values))
        run.lost = max(run.lost, executor.partitions_lost)


def _with_hosts(
    results: Iterator[_Result], columns: dict[str, _HostColumn]
) -> Iterator[tuple[_Result, dict[str, tuple[Array, Prediction]]]]:
    """The host's results are cached by the chunk, but given out singly: a pause idles the board."""
    __tracebackhide__ = True
    ready: deque[tuple[_Result, dict[str, tuple[Array, Prediction]]]] = deque()
    chunk: list[_Result] = []

    def compute() -> None:
        found = {name: column.predictions(chunk) for name, column in columns.items()}
        ready.extend((r, {name: found[name][n] for name in found}) for n, r in enumerate(chunk))
        chunk.clear()

    for result in results:
        chunk.append(result)
        size = _size(result.sample) + sum(array.nbytes for array in result.outputs.values())
        if len(chunk) >= _CHUNK_SAMPLES or len(chunk) * size >= _CHUNK_BYTES:
            compute()
        if ready:
            yield ready.popleft()
    if chunk:
        compute()
    yield from ready
