"""From a detector's outputs to boxes: rows of left, top, right, bottom, score and class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_npu.checks.accuracy.labels import Array
from pytest_npu.checks.accuracy.layouts import LEADING, ModelFacts, OutputLayout, as_table

MAX_BOXES = 300
#: Boxes match in the F1 score from this overlap.
MIN_IOU = 0.5
_MAX_CANDIDATES = 30_000
_BLOCK = 192


@dataclass(frozen=True)
class Thresholds:
    """The least score of a box, and the overlap at which a better box of its class removes it."""

    score: float
    overlap: float


#: Ultralytics' settings for validation, and boxes as an application would show them.
FOR_MAP, CONFIDENT = Thresholds(0.001, 0.7), Thresholds(0.25, MIN_IOU)


def iou(first: Array, second: Array) -> Array:
    """Intersection over union of every pair of boxes, each given by two opposite corners."""
    a, b = first.T[:4, :, None], second.T[:4, None, :]
    across, down = (np.minimum(a[n + 2], b[n + 2]) - np.maximum(a[n], b[n]) for n in (0, 1))
    shared = np.maximum(across, 0) * np.maximum(down, 0)
    areas = [np.maximum(box[2] - box[0], 0) * np.maximum(box[3] - box[1], 0) for box in (a, b)]
    return np.asarray(shared / np.maximum(areas[0] + areas[1] - shared, 1e-30))


def match(found: Array, truth: Array) -> dict[int, int]:
    """Rows of ``found`` by the row of ``truth`` that each matches, best overlaps first.

    If ``truth`` has a fifth column, that is a class in both, and must be the same.
    """
    overlap = np.nan_to_num(iou(found, truth))
    if truth.shape[1] > 4:
        overlap *= found[:, None, 4] == truth[None, :, 4]
    pairs: dict[int, int] = {}
    while overlap.size and overlap.max() >= MIN_IOU:
        row, column = np.unravel_index(overlap.argmax(), overlap.shape)
        pairs[int(column)] = int(row)
        overlap[row, :] = overlap[:, column] = 0
    return pairs


@np.errstate(all="ignore")
def decode(
    outputs: Sequence[Array], layout: OutputLayout, facts: ModelFacts, limits: Thresholds
) -> Array:
    """The boxes in the model's own units, the best first."""
    if layout.family == "operator":
        corners, classes, scores, count = (outputs[place] for place in facts.operator)
        corners = corners.reshape(-1, 4)[:, [1, 0, 3, 2]]
        rows = np.column_stack([corners, scores.ravel(), classes.ravel()])
        return best(rows[: int(np.clip(np.nan_to_num(count.ravel()[0]), 0, len(rows)))], limits)
    table = as_table(outputs[layout.output])
    if layout.family == "end-to-end":
        return best(np.column_stack([table[:, :5], np.rint(table[:, 5])]), limits)
    table, first = table.T if layout.transposed else table, LEADING[layout.family]
    if layout.family == "yolov5":
        table = table[table[:, 4] >= limits.score]
    each = table[:, first : first + (layout.classes or 0)]
    scores = each.max(1) * (table[:, 4] if layout.family == "yolov5" else 1)
    likely = scores >= limits.score
    centre, half = table[likely, :2], table[likely, 2:4] / 2
    rows = np.column_stack([centre - half, centre + half, scores[likely], each[likely].argmax(1)])
    return _suppressed(best(rows, limits, _MAX_CANDIDATES).astype(np.float32), limits.overlap)


def best(rows: Array, limits: Thresholds, most: int = MAX_BOXES) -> Array:
    rows = rows[(rows[:, 4] >= limits.score) & np.isfinite(rows).all(1)]
    return rows[np.argsort(-rows[:, 4], kind="stable")[:most]]


def _suppressed(rows: Array, overlap: float) -> Array:
    """Greedy non-maximum suppression by class. It works in blocks, to stop at ``MAX_BOXES``."""

    def clashes(first: Array, second: Array) -> Array:
        return np.asarray((iou(first, second) > overlap) & (first[:, None, 5] == second[:, 5]))

    kept = rows[:0]
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        block = block[~clashes(block, kept).any(1)] if len(kept) else block
        beats, alive = np.triu(clashes(block, block), 1), np.ones(len(block), bool)
        for row in np.flatnonzero(beats.any(1)):
            if alive[row]:
                alive[beats[row]] = False
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= MAX_BOXES:
            break
    return kept[:MAX_BOXES]
