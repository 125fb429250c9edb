"""The results of a detection operator, put in one order so that their tensors can be compared."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_npu.checks.accuracy.decode import match
from pytest_npu.checks.parity.values import Array, Values
from pytest_npu.model import Subgraph, Trait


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
