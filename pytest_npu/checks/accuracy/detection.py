"""A detector's metrics: mAP, and the F1 score of its confident boxes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy import decode
from pytest_npu.checks.accuracy.average_precision import CocoEvaluator
from pytest_npu.checks.accuracy.labels import Array, BoxLabel, ClassList, label_array
from pytest_npu.checks.accuracy.layouts import ModelFacts, OutputLayout, as_table, find_layout
from pytest_npu.checks.accuracy.metric import Metric, Prediction, SetScore
from pytest_npu.checks.accuracy.preprocess import PictureFrame, same_proportions
from pytest_npu.errors import UsageError

Decoder = Callable[[list[Array]], Any]
#: Coordinates that stay below this are shares of the input, and not its pixels.
_MAX_SHARE = 4
#: A quantization step from which scores of 0 to 1 have too few values to rank boxes.
_COARSE_STEP = 0.05
_BOXES_SHOWN = 20


class _Detection(Metric):
    """Predictions are boxes in the model's units. Labels become rows as in ``BoxLabel``."""

    _limits = decode.FOR_MAP
    _lenient = False

    def __init__(self, facts: ModelFacts, classes: ClassList, decoder: Decoder | None) -> None:
        super().__init__(facts, classes)
        self._decoder = decoder
        self._layout: OutputLayout | None = None
        #: The model's number for each class of the labels.
        self._numbers: Sequence[int] = range(len(classes.names))
        #: What to divide a box by, to get shares of the input. The reference's results settle it.
        self._unit: Array | None = None

    def prepare(self, outputs: list[Array]) -> object:
        if self._decoder:
            return None
        self._layout = layout = find_layout(
            outputs, self.facts, self.classes, lenient=self._lenient
        )
        self._numbers = self.classes.numberings().get(layout.classes or 0, self._numbers)
        if layout.family in ("yolov5", "yolov8"):
            table = as_table(outputs[layout.output])
            self._settle_unit((table.T if layout.transposed else table)[:, :2])
        step = self.facts.steps[layout.output] if self.facts.steps else 0
        if layout.family != "operator" and step > _COARSE_STEP:
            self.flaw = (
                f"boxes and scores share one quantization scale, whose step of {step:.3g} is too "
                "coarse for scores from 0 to 1",
                "export the model with normalized boxes, or with boxes and scores as two outputs",
            )
        return layout, self._limits

    def _settle_unit(self, coordinates: Array) -> None:
        if self._unit is None and coordinates.size:
            in_pixels = np.abs(coordinates).max() > _MAX_SHARE
            self._unit = np.array(self._input_size() * 2 if in_pixels else (1, 1, 1, 1))

    def _input_size(self) -> tuple[int, int]:
        picture = self.facts.picture
        return (picture.width, picture.height) if picture else (1, 1)

    def read(self, outputs: list[Array]) -> Prediction:
        if self._layout is None:
            return outputs
        rows = decode.decode(outputs, self._layout, self.facts, self._limits)
        table = np.zeros((decode.MAX_BOXES, 6), np.float32)
        table[: len(rows)] = rows
        return [table]

    def finish(self, prediction: Prediction) -> Prediction:
        if self._decoder is None:
            return [prediction[0][prediction[0][:, 4] > 0]]
        rows = label_array(given := self._decoder(prediction))
        if rows.dtype.kind not in "iuf" or (rows.size and rows.shape[1:] != (6,)):
            raise UsageError(
                "the decoder must return rows of left, top, right, bottom, score and class, not "
                + (f"an array of {list(rows.shape)}" if rows.ndim else f"{given!r:.60}")
            )
        return [decode.best(rows.reshape(-1, 6).astype(np.float32), self._limits)]

    def _on_input(self, prediction: Prediction) -> Array:
        rows = prediction[0].astype(float)
        self._settle_unit(rows[:, :4])
        rows[:, :4] /= 1 if self._unit is None else self._unit
        return rows

    def _on_picture(self, prediction: Prediction, frame: PictureFrame) -> Array:
        rows = self._on_input(prediction)
        rows[:, :4] = frame.to_picture(rows[:, :4]) if frame.size else rows[:, :4]
        return rows

    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        rows = self._on_picture(prediction, frame)
        rows = rows[(rows[:, 4] >= decode.CONFIDENT.score) & (rows[:, 2:4] > rows[:, :2]).all(1)]
        return np.column_stack([rows[:, [0, 1, 2, 3, 5]], np.zeros(len(rows))])

    def checked(self, label: Any, reference: Prediction, frame: PictureFrame) -> Any:
        if not isinstance(label, BoxLabel):
            rows = _rows(label, (5,))
            label = BoxLabel(np.column_stack([rows, np.zeros(len(rows))]), None)
        size = label.size or frame.size or self._input_size()
        if frame.size and size != (1, 1) and not same_proportions(size, frame.size):
            sizes = (f"{width:g}x{height:g}" for width, height in (size, frame.size))
            raise UsageError("{} is for {} pixels, not {}".format(label.where, *sizes))
        rows = label.rows / (*size, *size, 1, 1)
        known = self._layout.classes if self._layout else None
        if self.classes.names:
            rows[:, 4] = [self._numbers[int(kind)] for kind in rows[:, 4]]
        if known and (rows[:, 4] >= known).any():
            kind = rows[:, 4].max()
            raise UsageError(f"{label.where} has class {kind:g}, but the model has only {known}")
        if not known and 0 < len(self._numbers) <= reference[0][:, 5].max(initial=0):
            raise UsageError(
                f"the model finds class {reference[0][:, 5].max():g}, but the labels have only "
                f"{len(self._numbers)}; a decoder can number them from 0, in the labels' order"
            )
        return rows

    def class_name(self, number: int) -> str:
        known = number in self._numbers
        return self.classes.names[self._numbers.index(number)] if known else f"class {number}"

    def shown(self, prediction: Prediction) -> dict[str, Any]:
        rows = self._on_input(prediction)
        rows = rows[rows[:, 4] >= decode.CONFIDENT.score]
        return self._drawn(rows[:, :4], rows[:, 5], [f" {score:.2f}" for score in rows[:, 4]])

    def shown_label(self, label: Any, frame: PictureFrame) -> dict[str, Any]:
        return self._drawn(frame.to_input(label[:, :4]), label[:, 4], [""] * len(label))

    def _drawn(self, corners: Array, kinds: Array, scores: list[str]) -> dict[str, Any]:
        names = [self.class_name(int(kind)) for kind in kinds]
        boxes = zip(np.clip(corners, 0, 1).round(4).tolist(), names, scores, strict=True)
        tally = ", ".join(f"{n} {name}" for name, n in Counter(names).most_common(6))
        drawn = [{"corners": box, "text": name + score} for box, name, score in boxes]
        return {"text": tally or "nothing", "boxes": drawn[:_BOXES_SHOWN]}


def _rows(label: Any, widths: tuple[int, ...]) -> Array:
    rows = label_array(label)
    rows = np.atleast_2d(rows) if rows.size else np.zeros((0, 5))
    if rows.ndim != 2 or rows.shape[1] not in widths or rows.dtype.kind not in "iuf":
        shapes = " or ".join(f"[n, {width}]" for width in widths)
        raise UsageError(
            f"a label must be rows of two corners and{', if wanted,' * (4 in widths)} a class: "
            f"expected {shapes}, given {rows.dtype} {list(rows.shape)}"
        )
    return rows.astype(float)


def f1(found: Array, truth: Array) -> float:
    """Of rows of two corners and a class. The truth may leave the class out."""
    total = len(found) + len(truth)
    return 2 * len(decode.match(found, truth)) / total if total else 1.0


class MeanAveragePrecision(_Detection):
    """COCO's mAP50-95, with mAP50 beside it."""

    name = "mAP50-95"

    def __init__(self, facts: ModelFacts, classes: ClassList, decoder: Decoder | None) -> None:
        super().__init__(facts, classes, decoder)
        self._coco = CocoEvaluator()

    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        rows = self._on_picture(prediction, frame)
        confident = rows[rows[:, 4] >= decode.CONFIDENT.score][:_BOXES_SHOWN]
        return self._coco.match(rows, label), f1(confident[:, [0, 1, 2, 3, 5]], label)

    def total(self, items: Sequence[Any]) -> SetScore:
        return self._coco.total(items)


class BoxF1(_Detection):
    """The mean F1 score of each picture's confident boxes."""

    name = "the F1 score of the boxes"
    _limits = decode.CONFIDENT
    _lenient = True

    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        return prediction[0][:, [0, 1, 2, 3, 5]]

    def checked(self, label: Any, reference: Prediction, frame: PictureFrame) -> Any:
        """A data set's label keeps its six columns. An array is in the model's own coordinates."""
        if isinstance(label, BoxLabel):
            return super().checked(label, reference, frame)
        rows = _rows(label, (4, 5))
        if self._layout and self._layout.family == "operator":  # It gives y before x.
            rows[:, :4] = rows[:, [1, 0, 3, 2]]
        return rows

    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        rows = prediction[0]
        if label.shape[1] == 6:
            rows, label = self._on_picture(prediction, frame), label[label[:, 5] == 0]
        score = f1(rows[:, [0, 1, 2, 3, 5]], label)
        return score, score

    def shown_label(self, label: Any, frame: PictureFrame) -> dict[str, Any]:
        return super().shown_label(label, frame) if label.shape[1] == 6 else {}
