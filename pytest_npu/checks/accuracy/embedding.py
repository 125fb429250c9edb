"""Embeddings: whether the samples keep their distances from one another, and their neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.labels import Array, label_array
from pytest_npu.checks.accuracy.metric import Metric, Prediction, SetScore
from pytest_npu.checks.accuracy.preprocess import PictureFrame
from pytest_npu.errors import UsageError

#: A neighbour that is at most this many times as far away as the nearest is as good.
CLOSE_CALL = 1.1
_MIN_SAMPLES = 4
_BLOCK = 256


@dataclass(frozen=True, eq=False)
class _Answer:
    """The reference's embedding, in place of a label."""

    vector: Array


class EmbeddingAgreement(Metric):
    """By cosine distance in the first output. A label says which samples belong together."""

    name = "embedding agreement"

    def prepare(self, outputs: list[Array]) -> object:
        return "unit vector"

    def read(self, outputs: list[Array]) -> Prediction:
        vector = np.nan_to_num(outputs[0].astype(np.float64).ravel(), posinf=0, neginf=0)
        return [(vector / (np.linalg.norm(vector) or 1)).astype(np.float32)]

    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        return _Answer(prediction[0])

    def checked(self, label: Any, reference: Prediction, frame: PictureFrame) -> Any:
        self.name = "nearest-neighbour accuracy"
        if (identity := label_array(label)).size != 1:
            raise UsageError(f"a label must be one number or name, not {label!r:.60}")
        return str(identity.item())

    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        likeness = float(prediction[0] @ label.vector) if isinstance(label, _Answer) else 0
        return (prediction[0], label), likeness

    def total(self, items: Sequence[Any]) -> SetScore:
        if len(items) < _MIN_SAMPLES:
            raise UsageError(f"task='embedding' needs {_MIN_SAMPLES} samples, given {len(items)}")
        vectors, labels = zip(*items, strict=True)
        if not isinstance(labels[0], _Answer):
            nearest = np.concatenate([block.argmin(1) for block in _distances(vectors)])
            nearest += nearest >= np.arange(len(nearest))
            return SetScore.mean(np.array(labels)[nearest] == np.array(labels))
        blocks = map(_agreement, _distances(vectors), _distances([each.vector for each in labels]))
        distances, neighbours = map(SetScore.mean, np.concatenate(list(blocks), axis=1))
        others = {"distances": distances.value, "neighbours": neighbours.value}
        return replace(min(distances, neighbours, key=lambda score: score.value), others=others)


def _distances(vectors: Sequence[Array]) -> Iterator[Array]:
    """From each sample to every other one, for a block of samples at a time."""
    table = np.array(vectors, np.float64)
    for start in range(0, len(table), _BLOCK):
        block = np.maximum(1 - table[start : start + _BLOCK] @ table.T, 0)
        others = ~np.eye(len(block), len(table), start, bool)
        yield block[others].reshape(len(block), -1)


def _agreement(ours: Array, theirs: Array) -> Array:
    """For each sample, the correlation of its distances, and whether it kept its neighbour."""
    a, b = (each - each.mean(1, keepdims=True) for each in (ours, theirs))
    spread = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    correlation = np.clip((a * b).sum(1) / np.maximum(spread, 1e-20), 0, 1)
    chosen = theirs[np.arange(len(ours)), ours.argmin(1)]
    return np.array([correlation.round(9), chosen <= CLOSE_CALL * theirs.min(1) + 1e-6])
