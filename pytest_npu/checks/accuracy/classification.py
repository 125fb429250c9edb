"""Top-1 and top-5 accuracy, and the mean IoU of a class for each pixel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.labels import Array, ClassList, MaskLabel, label_array
from pytest_npu.checks.accuracy.layouts import ModelFacts
from pytest_npu.checks.accuracy.metric import Metric, Prediction, SetScore, group_masks
from pytest_npu.checks.accuracy.preprocess import PictureFrame, same_proportions
from pytest_npu.errors import UsageError

#: The label of a pixel that counts for nothing, as in PASCAL VOC and Cityscapes.
VOID = 255


def _class_count(scores: Array) -> int | None:
    """A lone score stands for two classes. An output that holds classes does not tell."""
    return None if scores.dtype.kind != "f" else max(scores.shape[-1] if scores.ndim else 1, 2)


def _best(scores: Array, most: int) -> Array:
    """The best classes along a new last axis, from classes or from scores along the last."""
    if scores.dtype.kind != "f":
        return scores[..., None]
    if scores.ndim == 0 or scores.shape[-1] == 1:
        return np.atleast_1d(scores > 0.5).astype(np.int32)
    if most == 1:
        return np.asarray(scores.argmax(-1))[..., None]
    return np.argsort(-scores, axis=-1, kind="stable")[..., :most].astype(np.int32)


def _whole_numbers(label: Any, found: Array, what: str) -> Array:
    """A label as one class for each of ``found``. It may be one-hot."""
    truth = label_array(label)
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
    return truth.reshape(found.shape).astype(np.int64)


class TopK(Metric):
    """The share of samples whose label is among the best ``k`` classes of the first output."""

    def __init__(self, facts: ModelFacts, classes: ClassList, k: int) -> None:
        super().__init__(facts, classes)
        self._k, self.name = k, f"top-{k} accuracy"
        self._count: int | None = None
        #: The other figure to give, if the model has scores for more than five classes.
        self._also = 0

    def prepare(self, outputs: list[Array]) -> object:
        self._count = count = _class_count(outputs[0])
        self._also = {1: 5, 5: 1}[self._k] if (count or 0) > 5 else 0
        if self._k == 5 and not self._also:
            raise UsageError(
                "task='top5' needs scores for more than 5 classes, but the first output is "
                f"{list(outputs[0].shape)}{'' if count else ' and holds classes'}"
            )
        if count and (named := len(self.classes.names)) not in (0, count):
            text = f"the model has {count} classes and the labels name {named}"
            self.caveats[f"{text}, so their numbers may be shifted, as by a background"] = None
        return "best five"

    def read(self, outputs: list[Array]) -> Prediction:
        return [_best(outputs[0], 5)]

    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        return prediction[0][..., 0]

    def checked(self, label: Any, reference: Prediction, frame: PictureFrame) -> Any:
        truth = _whole_numbers(label, reference[0][..., 0], "a class")
        if self._count and not ((truth >= 0) & (truth < self._count)).all():
            last = self._count - 1
            raise UsageError(f"a label must be a class from 0 to {last}, not {label!s:.60}")
        return truth

    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        hits = prediction[0].reshape(label.size, -1) == label.reshape(-1, 1)
        score, also = (int(hits[:, :k].sum()) / label.size for k in (self._k, self._also))
        return (score, also, label.item() if label.size == 1 else -1), score

    def total(self, items: Sequence[Any]) -> SetScore:
        scores, also, labels = np.array(items, float).T
        by_class = {int(n): float(scores[labels == n].mean()) for n in np.unique(labels) if n >= 0}
        others = {f"top{self._also}": float(also.mean())} if self._also else {}
        return SetScore.mean(scores, others=others, by_class=by_class)

    def shown(self, prediction: Prediction) -> dict[str, Any]:
        return self.shown_label(prediction[0].reshape(-1, prediction[0].shape[-1])[0, : self._k])

    def shown_label(self, label: Any, frame: PictureFrame | None = None) -> dict[str, Any]:
        return {"text": ", ".join(self.class_name(int(n)) for n in label.ravel()[:5])}


class MeanIou(Metric):
    """Each class's intersection over union, in the pixels of the whole set, averaged by class."""

    name = "mean IoU"
    _count: int | None = None
    _channels_first = False

    def prepare(self, outputs: list[Array]) -> object:
        scores, picture = outputs[0], self.facts.picture
        if picture and scores.ndim == 4 and scores.dtype.kind == "f":
            # The two axes that have the input's proportions are the picture's.
            first, last = (
                abs(down * picture.width - across * picture.height) < max(picture.width, across)
                for down, across in (scores.shape[2:], scores.shape[1:3])
            )
            self._channels_first = last < first or (first == last and picture.channels_first)
        self._count = _class_count(self._channels_last(scores))
        return "class of each pixel", self._channels_first

    def _channels_last(self, scores: Array) -> Array:
        return np.moveaxis(scores, 1, -1) if self._channels_first else scores

    def read(self, outputs: list[Array]) -> Prediction:
        classes = _best(self._channels_last(outputs[0]), 1)[..., 0]
        small = classes.size and 0 <= classes.min() <= classes.max() <= VOID
        return [classes.astype(np.uint8) if small else classes]

    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        return prediction[0]

    def checked(self, label: Any, reference: Prediction, frame: PictureFrame) -> Any:
        if not isinstance(label, MaskLabel):
            shape = label_array(label).shape
            if frame.size is None or shape != frame.size[::-1] or shape == reference[0].shape[-2:]:
                return _whole_numbers(label, reference[0], "a class for each pixel")
            label = MaskLabel(label_array(label).astype(np.int64), "a label")
        pixels, (height, width) = label.pixels, label.pixels.shape
        if np.squeeze(reference[0]).ndim != 2:
            shape = reference[0].shape
            raise UsageError(f"{label.where} is a mask, but the model's classes are {list(shape)}")
        if frame.size and not same_proportions((width, height), frame.size):
            across, down = frame.size
            raise UsageError(f"{label.where} is {width}x{height}, and its picture {across}x{down}")
        counted = pixels[pixels != VOID]
        if self._count == 2 and not counted.any():  # Black and white, with no void.
            return MaskLabel((pixels == VOID).astype(np.uint8), label.where)
        if self._count and counted.size and counted.max() >= self._count:
            raise UsageError(
                f"{label.where} has a pixel of class {counted.max()}, but the model's classes are "
                f"0 to {self._count - 1}"
            )
        return label

    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        if isinstance(label, MaskLabel):
            truth = label.pixels
            ours, counted = frame.mask_to_picture(np.squeeze(prediction[0]), truth.shape)
            counted &= truth != VOID
        else:
            ours, truth, counted = prediction[0].ravel(), label.ravel(), label.ravel() != VOID
        ours, truth = ours[counted], truth[counted]
        parts = [_tally(each) for each in (ours[ours == truth], ours, truth)]
        rows = [[n, *(part.get(n, 0) for part in parts)] for n in parts[1].keys() | parts[2].keys()]
        return np.array(rows, np.int64).reshape(-1, 4), sum(parts[0].values()) / max(ours.size, 1)

    def total(self, items: Sequence[Any]) -> SetScore:
        rows, masks = np.concatenate(items), group_masks(len(items))
        sample = np.repeat(np.arange(len(items)), [len(item) for item in items])
        names, place = np.unique(rows[:, 0], return_inverse=True)
        if len(np.unique(rows[rows[:, 3] > 0, 0])) < 2:
            text = f"the masks hold fewer than two classes, since pixels of {VOID} are left out"
            self.caveats[text] = None

        def by_class(kept: Array) -> Array:
            shared, ours, theirs = (
                np.bincount(place, column * kept, len(names)) for column in rows.T[1:]
            )
            union = ours + theirs - shared
            return np.asarray(shared[union > 0] / union[union > 0])

        whole, *parts = (by_class(kept[sample]) for kept in (np.ones(len(items)), *masks))
        value, *partial = (float(each.mean()) if each.size else 0.0 for each in (whole, *parts))
        each = dict(zip(names.tolist(), whole.tolist(), strict=True))
        return SetScore(value, np.array(partial), by_class=each)

    def shown(self, prediction: Prediction) -> dict[str, Any]:
        return self.shown_label(prediction[0])

    def shown_label(self, label: Any, frame: PictureFrame | None = None) -> dict[str, Any]:
        pixels = label.pixels if isinstance(label, MaskLabel) else label
        largest = sorted(_tally(pixels[pixels != VOID]).items(), key=lambda pair: -pair[1])[:4]
        return {
            "text": ", ".join(f"{self.class_name(n)} {k / pixels.size:.0%}" for n, k in largest)
        }


def _tally(classes: Array) -> dict[int, int]:
    if classes.dtype == np.uint8:  # Far faster than sorting.
        return {name: count for name, count in enumerate(np.bincount(classes).tolist()) if count}
    names, counts = np.unique(classes, return_counts=True)
    return dict(zip(names.tolist(), counts.tolist(), strict=True))
