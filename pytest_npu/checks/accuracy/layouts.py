"""Telling how a detector's outputs are laid out, from their shapes and the CPU's first result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pytest_npu.checks.accuracy.labels import Array, ClassList
from pytest_npu.checks.accuracy.preprocess import PictureShape
from pytest_npu.errors import UsageError

Family = Literal["operator", "yolov5", "yolov8", "end-to-end"]
#: The columns before the class scores. YOLOv5 has an objectness after the box.
LEADING: dict[Family, int] = {"yolov8": 4, "yolov5": 5}
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (8, 16), (16, 32))
#: COCO's 17 points of the body, each with x, y and a confidence.
_BODY_VALUES = 51
_MAX_END_TO_END = 1000


@dataclass(frozen=True)
class ModelFacts:
    """What the metrics need to know of a model, beyond its outputs' values."""

    #: The first input, if it takes a picture.
    picture: PictureShape | None = None
    #: For each output, the real size of one quantization step, or 0.
    steps: Sequence[float] = ()
    #: The positions of a detection operator's boxes, classes, scores and count among the outputs.
    operator: Sequence[int] = ()
    #: How many scores that operator is given for each anchor, with any background.
    operator_scores: int = 0


@dataclass(frozen=True)
class OutputLayout:
    """Where a detector's boxes and scores are."""

    family: Family
    #: How many classes the model has, if its outputs show that.
    classes: int | None = None
    output: int = 0
    #: The output has a column for each anchor, and not a row.
    transposed: bool = False


def as_table(output: Array) -> Array:
    """Without the leading dimensions of length 1. A table of one row stays a table."""
    lengths = [length for length in output.shape if length != 1]
    return output.reshape([1, *lengths] if len(lengths) == 1 and output.ndim > 2 else lengths)


def find_layout(
    outputs: Sequence[Array], facts: ModelFacts, classes: ClassList, *, lenient: bool = False
) -> OutputLayout:
    """With ``lenient``, a lone table that tells nothing about itself is read as YOLOv8's."""
    counts = list(classes.numberings())
    if facts.operator:
        fitting = [n for n in (facts.operator_scores - 1, facts.operator_scores) if n in counts]
        if counts and facts.operator_scores and not fitting:
            why = f"it has {facts.operator_scores - 1} classes, and the labels have {counts[0]}"
            raise _unknown(outputs, why)
        return OutputLayout("operator", next(iter(fitting), None))
    tables = [n for n, output in enumerate(outputs) if as_table(output).ndim == 2]
    others = [as_table(output) for n, output in enumerate(outputs) if n not in tables]
    if len(tables) != 1 or [other.ndim for other in others] not in ([], [3]):
        raise _unknown(outputs, "expected one table of boxes and scores, and at most one of masks")
    (place,), masks = tables, min(others[0].shape[::2]) if others else 0
    table, step = as_table(outputs[place]), facts.steps[place] if facts.steps else 0
    cells = _cell_counts(facts.picture)
    anchors = cells | {3 * count for count in cells}
    if len(table) not in anchors and _is_end_to_end(table, masks, classes, step):
        return OutputLayout("end-to-end", None, place)
    by_count = [length in anchors for length in table.shape]
    transposed = by_count[1] if sum(by_count) == 1 else table.shape[0] < table.shape[1]
    rows = table.T if transposed else table
    columns = rows.shape[1] - masks
    columns -= 0 if masks else _keypoint_columns(rows, classes, counts)
    families: list[Family]
    if len(rows) in anchors - cells:
        families = ["yolov5"]
    elif transposed or (lenient and not counts):
        families = ["yolov8"]
    else:
        families = ["yolov8", "yolov5"]
    found = [(family, columns - LEADING[family]) for family in families]
    if min(count for _, count in found[:1]) < 1:
        raise _unknown(outputs, "there are too few values for a box and a score")
    if counts:
        read = found[0]
        found = [pair for count in counts for pair in found if pair[1] == count][:1]
        if not found:
            why = f"read as {read[0]} it has {read[1]} classes, and the labels have {counts[0]}"
            raise _unknown(outputs, why)
    if len(found) > 1:
        raise _unknown(outputs, "with no class names, the fifth value may be an objectness or not")
    ((family, count),) = found
    scores, slack = rows[:, 4 : LEADING[family] + count], step + 0.01
    wrong = scores.min() < -slack or scores.max() > 1 + slack or rows[:, 2:4].mean() < -slack
    if wrong and not lenient:
        raise _unknown(outputs, "its scores are not from 0 to 1, or its boxes are not decoded")
    return OutputLayout(family, count, place, transposed)


def _cell_counts(picture: PictureShape | None) -> set[int]:
    """How many cells the usual feature pyramids have. YOLOv5 has three anchors in each."""
    if picture is None:
        return set()
    return {
        sum(math.ceil(picture.height / n) * math.ceil(picture.width / n) for n in strides)
        for strides in _STRIDES
    }


def _is_end_to_end(table: Array, masks: int, classes: ClassList, step: float) -> bool:
    """Whether the rows are two corners, a score and a class, and then any masks or keypoints."""
    widths = (6 + masks, 6 + classes.keypoint_values, 6 + _BODY_VALUES)
    if table.shape[1] not in widths or len(table) > _MAX_END_TO_END:
        return False
    rows, slack = table[table[:, 4] > 0], step + 1e-3
    whole = np.abs(rows[:, 5] - np.rint(rows[:, 5])) <= step / 2 + 1e-3
    ordered = (rows[:, 2:4] >= rows[:, :2] - slack).all(1)
    in_range = (rows[:, 4] <= 1 + slack) & (rows[:, 5] >= -slack)
    return bool(whole.all() and in_range.all() and ordered.sum() >= 0.9 * len(rows))


def _keypoint_columns(rows: Array, classes: ClassList, counts: Sequence[int]) -> int:
    """How many of the last columns are keypoints. Their x and y follow the anchors' own."""
    width = rows.shape[1]
    for extra in (0, classes.keypoint_values, _BODY_VALUES):
        if any(width - extra - leading in counts for leading in LEADING.values()):
            return extra
    if width < 7 or len(rows) < 16:
        return 0
    with np.errstate(all="ignore"):
        follows = np.corrcoef(rows.T)[:2] > 0.8
    starts = (n for n in range(5, width - 1) if follows[0, n] and follows[1, n + 1])
    return int(width - next(starts, width))


def _unknown(outputs: Sequence[Array], why: str) -> UsageError:
    shapes = ", ".join(str(list(output.shape)) for output in outputs)
    return UsageError(
        f"cannot tell where the boxes are in this model's outputs, {shapes}: {why}. Pass a "
        "function as decoder='module:function'. It gets the dequantized outputs, and returns a row "
        "for each box: left, top, right, bottom, score, class"
    )
