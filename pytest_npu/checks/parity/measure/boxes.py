"""Detections: reading them from a model's outputs, and matching them whatever their order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_npu.checks.parity.values import Array, Values
from pytest_npu.errors import UsageError
from pytest_npu.model import Subgraph, Trait

MIN_SCORE = 0.25
MIN_IOU = 0.5
MAX_DETECTIONS = 300


def iou(first: Array, second: Array) -> Array:
    """Intersection over union of every pair of boxes, each given by two opposite corners."""
    a, b = first[:, None, :4], second[None, :, :4]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    areas = [np.maximum(box[..., 2:] - box[..., :2], 0).prod(-1) for box in (a, b)]
    return np.asarray(shared / np.maximum(areas[0] + areas[1] - shared, 1e-30))


def match(found: Array, truth: Array) -> dict[int, int]:
    """Rows of ``found`` by the row of ``truth`` that each matches, best overlaps first."""
    overlap = np.nan_to_num(iou(found, truth))
    if truth.shape[1] > 4:
        overlap *= found[:, None, 4] == truth[None, :, 4]
    pairs: dict[int, int] = {}
    while overlap.size and overlap.max() >= MIN_IOU:
        row, column = np.unravel_index(overlap.argmax(), overlap.shape)
        pairs[int(column)] = int(row)
        overlap[row, :] = overlap[:, column] = 0
    return pairs


def post_processed(graph: Subgraph) -> tuple[int, ...]:
    """The boxes, classes, scores and count of a detection operator, if there is one."""
    ops = (op for op in graph.operators if op.has(Trait.LISTS_DETECTIONS) and len(op.outputs) == 4)
    return next((op.outputs for op in ops), ())


def _table(values: Values, tensors: Sequence[int]) -> Array:
    """Rows of box, class and score. What lies past the count is undefined."""
    boxes, classes, scores, count = (values[index] for index in tensors)
    table = np.column_stack([boxes.reshape(-1, 4), classes.ravel(), scores.ravel()])
    return table[: int(np.clip(np.nan_to_num(count.ravel()[0]), 0, len(table)))]


def in_order(values: Values, tensors: Sequence[int], like: Values | None = None) -> Values:
    """Blank the rows past the count, and put matching detections in the order of ``like``."""
    if not tensors or not values.keys() >= set(tensors):
        return values
    boxes, classes, scores, _ = tensors
    rows = values[scores].size
    if values[boxes].size != 4 * rows or values[classes].size != rows:
        return values
    found = _table(values, tensors)
    table = np.zeros((rows, 6), found.dtype)
    pairs = match(found, _table(like, tensors)) if like and boxes in like else {}
    pairs = {place: row for place, row in pairs.items() if place < rows}
    rest = iter(sorted(set(range(len(found))) - set(pairs.values())))
    for place in range(rows):
        if (row := pairs[place] if place in pairs else next(rest, None)) is not None:
            table[place] = found[row]
    columns = {boxes: table[:, :4], classes: table[:, 4], scores: table[:, 5]}
    return values | {index: part.reshape(values[index].shape) for index, part in columns.items()}


def detections(graph: Subgraph, outputs: Values) -> Array:
    """Rows of two corners and a class, from outputs in real numbers."""
    if (tensors := post_processed(graph)) and outputs.keys() >= set(tensors):
        table = _table(outputs, tensors)
        return np.asarray(table[table[:, 5] >= MIN_SCORE, :5])
    raw = np.squeeze(next(iter(outputs.values())))
    if len(outputs) != 1 or raw.ndim != 2 or min(raw.shape) < 5:
        shapes = ", ".join(str(list(array.shape)) for array in outputs.values())
        raise UsageError(
            "task='boxes' reads the outputs of a detection operator, or one output with a box and "
            f"class scores for each anchor; this model gives {shapes}. Pass a function as task"
        )
    return _suppressed(raw.T if raw.shape[0] < raw.shape[1] else raw)


def _suppressed(anchors: Array) -> Array:
    """Non-maximum suppression of rows of centre, size and a score for each class."""
    scores = anchors[:, 4:].max(1)
    order = np.argsort(-scores, kind="stable")[:MAX_DETECTIONS]
    best = anchors[order[scores[order] >= MIN_SCORE]]
    centre, half = best[:, :2], best[:, 2:4] / 2
    table = np.column_stack([centre - half, centre + half, best[:, 4:].argmax(1)])
    clashes = (iou(table, table) >= MIN_IOU) & (table[:, None, 4] == table[None, :, 4])
    kept: list[int] = []
    for row in range(len(table)):
        if not clashes[row, kept].any():
            kept.append(row)
    return table[kept]
