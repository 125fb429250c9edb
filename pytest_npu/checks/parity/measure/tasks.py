"""Gating on what the model is for: its score on the NPU against its score on the reference."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.classification import MeanIou, TopK
from pytest_npu.checks.accuracy.detection import BoxF1, MeanAveragePrecision
from pytest_npu.checks.accuracy.embedding import EmbeddingAgreement
from pytest_npu.checks.accuracy.labels import ClassList
from pytest_npu.checks.accuracy.layouts import ModelFacts
from pytest_npu.checks.accuracy.metric import Metric, Prediction, SampleFunction, SetFunction
from pytest_npu.checks.accuracy.preprocess import PictureShape
from pytest_npu.checks.accuracy.thumbnail import thumbnail
from pytest_npu.checks.parity.inputs.digest import digest
from pytest_npu.checks.parity.measure.boxes import post_processed
from pytest_npu.checks.parity.measure.scores import TaskScores
from pytest_npu.checks.parity.tensor_selection import GraphAnalysis
from pytest_npu.checks.parity.values import Array, Sample, Values, real
from pytest_npu.checks.parity_options import REFERENCES, ParityOptions, imported, is_path
from pytest_npu.errors import UsageError
from pytest_npu.model import Subgraph

_PICTURES_SHOWN = 4
_METRICS: dict[str, Callable[[ModelFacts, ClassList, Any], Metric]] = {
    "top1": lambda facts, classes, _: TopK(facts, classes, 1),
    "top5": lambda facts, classes, _: TopK(facts, classes, 5),
    "mask": lambda facts, classes, _: MeanIou(facts, classes),
    "embedding": lambda facts, classes, _: EmbeddingAgreement(facts, classes),
    "boxes": BoxF1,
    "map": MeanAveragePrecision,
}


class Task:
    """Collects each column's results. A sample with no label takes the reference's answer as one.

    The columns are ``npu``, ``reference``, and ``cpu`` if the reference is another model.
    """

    #: Set by ``prepare``.
    metric: Metric

    def __init__(self, graph: Subgraph, options: ParityOptions) -> None:
        self._graph, self._options = graph, options
        self.count = 0
        #: All that a prediction depends on besides the outputs, once the metric is prepared.
        self.reading: str | None = None
        #: ``score`` has had every sample, so ``add`` only looks at the twins.
        self.scored_apart = False
        #: Gives the model's own outputs on the host, where the reference is another model.
        self.run_on_cpu: Callable[[Sample], Values | None] = lambda sample: None
        self._columns: dict[str, list[Any]] = defaultdict(list)
        #: For samples with no label: the reference's results, and then each twin's.
        self._twins: dict[int, list[Any]] = defaultdict(list)
        self._worst: list[tuple[Any, ...]] = []
        self._labelled = False
        self._data = 0
        self._answers: set[bytes] = set()
        self._scores: TaskScores | None = None

    def prepare(self, sample: Sample, reference: Values) -> None:
        task, facts, classes = (
            imported(self._options.task),
            _facts(self._graph, sample),
            sample.classes,
        )
        if isinstance(task, str):
            self.metric = _METRICS[task](facts, classes, imported(self._options.decoder))
        else:
            self.metric = (SampleFunction if callable(task) else SetFunction)(facts, classes, task)
        self.reading = repr(self.metric.prepare(self._real(reference)))

    def read(self, values: Values) -> Prediction:
        return self.metric.read(self._real(values))

    def _real(self, values: Values) -> list[Array]:
        found = []
        for tensor in (self._graph.tensors[index] for index in self._graph.outputs):
            array = values[tensor.index]
            if self._options.task == "map" and len(tensor.scales) == 1 and array.itemsize == 1:
                # A detector has millions of scores, and doubles would take as long as the NPU.
                array = array.astype(np.float32)
                array -= tensor.zero_points[0]
                array *= tensor.scales[0]
                found.append(array)
            else:
                found.append(real(array, tensor))
        return found

    def add(self, sample: Sample, got: Values, reference: Values, twins: Sequence[Values]) -> None:
        """Take a sample whose tensors are being compared."""
        if self.reading is None:
            self.prepare(sample, reference)
        if not self.scored_apart:
            own = self.run_on_cpu(sample)
            columns = {"reference": reference, "npu": got} | ({"cpu": own} if own else {})
            self.score(sample, {name: self.read(values) for name, values in columns.items()})
        if sample.label is None and twins and self._options.max_drop is None:
            metric = self.metric
            runs = [metric.finish(self.read(values)) for values in (reference, *twins)]
            label = metric.as_label(runs[0], sample.frame)
            for number, prediction in enumerate(runs):
                self._twins[number].append(metric.compare(prediction, label, sample.frame)[0])

    def score(self, sample: Sample, columns: dict[str, Prediction]) -> None:
        """Take each column's prediction for a sample. The reference's comes first."""
        metric, frame = self.metric, sample.frame
        columns = {name: metric.finish(prediction) for name, prediction in columns.items()}
        if sample.label is None:
            label = metric.as_label(columns["reference"], frame)
        else:
            try:
                label = metric.checked(sample.label, columns["reference"], frame)
            except UsageError as error:
                file = f" in {self._options.labels}" if is_path(self._options.labels) else ""
                which = sample.name or f"sample {self.count}"
                raise UsageError(f"the label of {which}{file}: {error}") from None
            self._labelled = True
        quality = {}
        for name, prediction in columns.items():
            item, quality[name] = metric.compare(prediction, label, frame)
            self._columns[name].append(item)
        if len(self._answers) < 2:
            self._answers.add(digest(metric.as_label(columns["reference"], frame)))
        # A sum, so that the order of the samples does not matter.
        self._data += int.from_bytes(digest([sample.digest or sample.inputs, sample.label]))
        self.count += 1
        rank = quality["reference"] - quality["npu"], -quality["npu"], -self.count
        push = heapq.heappush if len(self._worst) < _PICTURES_SHOWN else heapq.heappushpop
        push(self._worst, (rank, sample, columns, label))

    def scores(self, model_id: str) -> TaskScores:
        """Sum up, once all samples are in. With no labels, the data includes the model."""
        if self._scores is None:
            metric, options = self.metric, self._options
            whole = {
                name: items for name, items in self._columns.items() if len(items) == self.count
            }
            twins = [items for items in self._twins.values() if len(items) == len(self._twins[0])]
            data = [hex(self._data), "" if self._labelled else model_id]
            self._scores = TaskScores(
                metric=metric,
                options=options,
                samples=self.count,
                columns={name: metric.total(items) for name, items in whole.items()},
                twins=[metric.total(items).value for items in twins],
                labelled=self._labelled,
                against_model=options.reference not in REFERENCES,
                reference_constant=len(self._answers) < 2,
                data_id=digest(data).hex()[:16],
                worst=[self._shown(*each) for each in sorted(self._worst, reverse=True)],
            )
            # A failure keeps its run, for blame.
            self._columns.clear()
            self._worst.clear()
        return self._scores

    def _shown(
        self, rank: tuple[Any, ...], sample: Sample, columns: dict[str, Prediction], label: Any
    ) -> dict[str, Any]:
        metric = self.metric
        shape = PictureShape.of(sample.inputs[0].shape) if sample.inputs else None
        return {
            "name": sample.name or f"sample {-rank[-1] - 1}",
            "picture": shape and thumbnail(sample.inputs[0], shape),
            "label": metric.shown_label(label, sample.frame) if self._labelled else {},
            "cpu": metric.shown(columns.get("cpu", columns["reference"])),
            "npu": metric.shown(columns["npu"]),
        }


def _facts(graph: Subgraph, sample: Sample) -> ModelFacts:
    analysis, steps = GraphAnalysis(graph), []
    for tensor in (graph.tensors[index] for index in graph.outputs):
        step = analysis.select(tensor.index, "output").step or 0
        steps.append(step * (max(tensor.scales) if tensor.is_quantized else tensor.is_float))
    picture = PictureShape.of(sample.inputs[0].shape) if sample.inputs else None
    tensors = post_processed(graph)
    if not tensors or not set(tensors) <= set(graph.outputs):
        return ModelFacts(picture, steps)
    op = graph.producer(tensors[0])
    shape = graph.tensors[op.inputs[1]].shape if op and len(op.inputs) > 1 else ()
    places = [graph.outputs.index(index) for index in tensors]
    return ModelFacts(picture, steps, places, shape[-1] if shape else 0)
