"""Gating on what the model is for: its score on the NPU against its score on the reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_npu.checks.parity.inputs.files import as_array
from pytest_npu.checks.parity.measure import boxes
from pytest_npu.checks.parity.measure.tensor_stats import FACTOR
from pytest_npu.checks.parity.measurements import LimitUse, TaskMeasurement, ratio
from pytest_npu.checks.parity.values import Array, Values, real
from pytest_npu.checks.parity_options import ParityOptions
from pytest_npu.errors import UsageError
from pytest_npu.model import Subgraph

#: The label of a pixel that counts for nothing, as in PASCAL VOC and Cityscapes.
VOID = 255


def _classes(graph: Subgraph, outputs: Values) -> Array:
    """The first output as classes: it holds them, or scores along its last axis."""
    scores = next(iter(outputs.values()))
    if scores.dtype.kind != "f":
        return scores
    if scores.ndim == 0 or scores.shape[-1] == 1:
        return (scores > 0.5).astype(int)
    return np.asarray(scores.argmax(-1))


def _paired(found: Array, label: Any, what: str) -> tuple[Array, Array]:
    truth = as_array(label)
    if truth.dtype.kind not in "biuf":
        raise UsageError(f"a label must be {what}, not {label!r:.60}")
    rows = truth.size != found.size and truth.ndim and truth.size == found.size * truth.shape[-1]
    if rows and set(np.unique(truth)) <= {0, 1} and (truth.sum(-1) == 1).all():
        truth = truth.argmax(-1)
    if truth.size != found.size or (truth != np.rint(truth)).any():
        raise UsageError(
            f"a label must be {what}: expected whole numbers of shape "
            f"{list(np.squeeze(found).shape)}, given {truth.dtype} {list(truth.shape)}"
        )
    return found.ravel(), truth.ravel()


def _top1(found: Array, label: Any) -> float:
    return float(np.mean(np.equal(*_paired(found, label, "a class"))))


def _mean_iou(found: Array, label: Any) -> float:
    ours, truth = _paired(found, label, "a class for each pixel")
    ours, truth = ours[truth != VOID], truth[truth != VOID]
    masks = ((ours == name, truth == name) for name in np.union1d(ours, truth))
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in masks] or [1.0]))


def _f1(found: Array, label: Any) -> float:
    truth = as_array(label)
    truth = np.atleast_2d(truth) if truth.size else np.zeros((0, 5))
    if truth.ndim != 2 or truth.shape[1] not in (4, 5) or truth.dtype.kind not in "iuf":
        raise UsageError(
            "a label must be rows of two corners and, if wanted, a class: expected "
            f"[n, 4] or [n, 5], given {truth.dtype} {list(truth.shape)}"
        )
    total = len(found) + len(truth)
    return 2 * len(boxes.match(found, truth)) / total if total else 1.0


#: For each task: what it is called, how to read a prediction, and how to score that.
_TASKS: dict[str, tuple[str, Callable[[Subgraph, Values], Any], Callable[[Any, Any], float]]] = {
    "top1": ("top-1 accuracy", _classes, _top1),
    "boxes": ("the F1 score of the boxes", boxes.detections, _f1),
    "mask": ("mean IoU", _classes, _mean_iou),
}


class Task:
    """Mean scores over a stream. A sample with no label takes the reference's answer as one."""

    def __init__(self, graph: Subgraph, options: ParityOptions) -> None:
        assert options.task is not None
        self._graph, self._options = graph, options
        if isinstance(options.task, str):
            self.name, self._read, self._score = _TASKS[options.task]
        else:
            self.name = getattr(options.task, "__name__", "<lambda>").replace("<lambda>", "score")
            self._read, self._score = (lambda _, outputs: list(outputs.values())), options.task
        self._count = self._twin_runs = 0
        self._npu = self._reference = self._noise = 0.0
        self._first: list[Array] = []
        #: Whether the reference's answer ever changes.
        self._varied = False

    def add(self, got: Values, reference: Values, twins: Sequence[Values], label: Any) -> None:
        theirs, ours, *others = map(self._predict, (reference, got, *twins))
        truth = theirs if label is None else label
        score = self._number(theirs, truth)
        if label is not None and self._options.task == "top1":
            self._check_classes(reference, label)
        answer = theirs if isinstance(theirs, list) else [theirs]
        self._first = self._first or answer
        self._varied = self._varied or not all(map(np.array_equal, answer, self._first))
        self._count += 1
        self._twin_runs += len(twins)
        self._reference += score
        self._npu += self._number(ours, truth)
        self._noise += sum(abs(self._number(twin, truth) - score) / len(others) for twin in others)

    def measurement(self) -> TaskMeasurement:
        least = self._options.min_score
        zero = isinstance(self._options.task, str) and self._reference == 0
        below = least is not None and self.figures()["reference"] < least
        return TaskMeasurement(self.name, self._limit_use(), zero, below, not self._varied)

    def _check_classes(self, reference: Values, label: Any) -> None:
        scores, given = reference[self._graph.outputs[0]], np.asarray(label)
        classes = scores.shape[-1] if scores.ndim else 0
        has_scores = real(scores, self._graph.tensors[self._graph.outputs[0]]).dtype.kind == "f"
        if has_scores and classes > 1 and not ((given >= 0) & (given < classes)).all():
            raise UsageError(f"a label must be a class from 0 to {classes - 1}, not {label!s:.60}")

    def _predict(self, values: Values) -> Any:
        graph = self._graph
        return self._read(graph, {n: real(values[n], graph.tensors[n]) for n in graph.outputs})

    def _number(self, prediction: Any, truth: Any) -> float:
        score = self._score(prediction, truth)
        if np.size(score) != 1 or np.asarray(score).dtype.kind not in "biuf":
            raise UsageError(f"the task's function must return a number, not {score!r:.60}")
        return float(np.ravel(score)[0])

    def figures(self) -> dict[str, float]:
        count = max(self._count, 1)
        allowed = self._options.max_drop
        if allowed is None:
            # One point, one unlucky sample, and the close calls that the twins also miss.
            unit = 1 if isinstance(self._options.task, str) else abs(self._reference) / count
            # That sample is never the whole score, or a dead NPU would be within it.
            unlucky = min(unit / count, abs(self._reference) / count / 2)
            allowed = unit * 0.01 + unlucky + FACTOR * self._noise / count
        npu, reference = self._npu / count, self._reference / count
        return {"npu": npu, "reference": reference, "drop": reference - npu, "max_drop": allowed}

    def _limit_use(self) -> LimitUse:
        npu, reference, drop, allowed = self.figures().values()
        text = f"{self.name} is {npu:.4g} on the NPU and {reference:.4g} on the reference"
        least = self._options.min_score
        if not math.isfinite(drop):
            return LimitUse(math.inf, text)
        if least is not None and npu < least:
            return LimitUse(math.inf, f"{text}; min_score is {least:g}")
        text += f", a drop of {drop:.3g}; max_drop is {allowed:.3g}"
        guessed = self._options.max_drop is None and not self._twin_runs
        return LimitUse(ratio(max(drop - 1e-9, 0), allowed), text, guessed=guessed)
