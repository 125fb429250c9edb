"""COCO's mean average precision by pycocotools, a picture at a time.

Its own ``evaluate`` wants every box in memory, so this module has the private names that its steps
read. A test holds the result to that of a whole evaluation.
"""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.decode import iou
from pytest_npu.checks.accuracy.labels import Array
from pytest_npu.checks.accuracy.metric import SetScore, group_masks
from pytest_npu.errors import UsageError

#: One detection. ``hit`` and ``ignored`` have a bit for each of COCO's ten IoU thresholds.
_DETECTION = np.dtype([("score", "f4"), ("class", "i4"), ("hit", "u2"), ("ignored", "u2")])
_BITS = 1 << np.arange(10, dtype=np.uint16)
#: COCO counts so many boxes of one class in one picture.
_PER_CLASS = 100
_ANY_AREA = (0, np.inf)

#: A picture's detections, and the classes of its objects. As bytes they take far less room.
Matches = tuple[bytes, bytes]


class CocoEvaluator:
    """Matches each picture's boxes as it comes, so that only a few bytes of each are kept."""

    def __init__(self) -> None:
        try:
            from pycocotools.cocoeval import COCOeval
        except ImportError:
            raise UsageError(
                "task='map' needs pycocotools: pip install 'pytest-npu[datasets]'"
            ) from None
        self._eval = COCOeval(iouType="bbox")
        self._eval.params.areaRng, self._eval.params.areaRngLbl = [_ANY_AREA], ["all"]

    def match(self, found: Array, truth: Array) -> Matches:
        """``found`` has corners, score and class, the best first. ``truth`` is a label's rows."""
        if len(found) > _PER_CLASS:
            same = found[:, None, 5] == found[:, 5]
            found = found[np.tril(same).sum(1) <= _PER_CLASS]
        table = np.zeros(len(found), _DETECTION)
        table["score"], table["class"] = found[:, 4], found[:, 5]
        # Any other box is a miss at every threshold, and pycocotools is slow to say so.
        near = iou(found, truth) >= np.where(truth[:, 5], 1e-12, 0.49)
        near &= found[:, None, 5] == truth[:, 4]
        rows, run = np.flatnonzero(near.any(1)), self._eval
        for kind in set(table["class"][rows].tolist()):
            places = rows[table["class"][rows] == kind]
            run._gts = {(0, kind): _entries(truth[truth[:, 4] == kind], 5, "iscrowd", "ignore")}
            run._dts = {(0, kind): _entries(found[places], 4, "score")}
            run.ious = {(0, kind): run.computeIoU(0, kind)}
            result = run.evaluateImg(0, kind, _ANY_AREA, _PER_CLASS)
            table["hit"][places] = _BITS @ ((result["dtMatches"] > 0) & ~result["dtIgnore"])
            table["ignored"][places] = _BITS @ result["dtIgnore"]
        return table.tobytes(), truth[truth[:, 5] == 0, 4].astype(np.int32).tobytes()

    def total(self, pictures: Sequence[Matches]) -> SetScore:
        """mAP50-95 over the classes that have an object. It is 0 if there is none."""
        found, found_in = _joined([each for each, _ in pictures], _DETECTION)
        objects, objects_in = _joined([each for _, each in pictures], np.dtype(np.int32))
        masks = group_masks(len(pictures))
        by_class, at_50, partial = {}, [], []
        for kind in np.unique(objects).tolist():
            rows = np.flatnonzero(found["class"] == kind)
            rows = rows[np.argsort(-found["score"][rows], kind="stable")]
            # Misses after the last hit change no figure.
            rows = rows[: np.flatnonzero(found["hit"][rows]).max(initial=-1) + 1]
            precision = self._precision(found[rows], int((objects == kind).sum()))
            by_class[kind] = float(precision.mean())
            at_50.append(float(precision[0].mean()))
            counts = masks[:, objects_in[objects == kind]].sum(1)
            partial.append(
                [
                    _area(found[rows[m[found_in[rows]]]], n)
                    for m, n in zip(masks, counts, strict=True)
                ]
            )
        if not by_class:
            return SetScore(0.0, np.zeros(len(masks)), {"map50": 0.0})
        means = np.nansum(partial, 0) / np.maximum(np.isfinite(partial).sum(0), 1)
        value = float(np.mean(list(by_class.values())))
        return SetScore(value, means, {"map50": float(np.mean(at_50))}, by_class)

    def _precision(self, found: Array, objects: int) -> Array:
        """By IoU threshold and recall, for one class whose pictures are passed off as one."""
        run, curves = copy.copy(self._eval), []
        run.params = run._paramsEval = params = copy.copy(run.params)
        params.imgIds, params.catIds, params.maxDets = [0], [0], [len(found)]
        # One threshold at a time takes a tenth of the memory.
        params.iouThrs = params.iouThrs[:1]
        for bit in _BITS:
            hits, ignored = (found[name][None] & bit > 0 for name in ("hit", "ignored"))
            result = {"dtScores": found["score"], "dtMatches": hits, "dtIgnore": ignored}
            run.evalImgs = [result | {"gtIgnore": np.zeros(objects)}]
            with contextlib.redirect_stdout(io.StringIO()):
                run.accumulate()
            curves.append(run.eval["precision"].ravel())
        return np.array(curves)


def _entries(rows: Array, column: int, *keys: str) -> list[dict[str, Any]]:
    """Boxes as pycocotools takes them, with one more column under each of ``keys``."""
    return [
        {"id": number, "area": 1, "bbox": [*row[:2], row[2] - row[0], row[3] - row[1]]}
        | dict.fromkeys(keys, row[column])
        for number, row in enumerate(rows.tolist(), 1)
    ]


def _joined(parts: Sequence[bytes], dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The rows of all pictures, and the picture of each row."""
    lengths = [len(part) // dtype.itemsize for part in parts]
    places = np.repeat(np.arange(len(parts), dtype=np.int32), lengths)
    return np.frombuffer(b"".join(parts), dtype), places


def _area(found: Array, objects: int) -> float:
    """One class's average precision, quickly, for the jackknife: the area under its curves."""
    if not objects:
        return np.nan
    places = np.flatnonzero(found["hit"] | found["ignored"])
    hits, ignored = (_BITS[:, None] & found[name][places] > 0 for name in ("hit", "ignored"))
    precision = hits.cumsum(1) / np.maximum(places + 1 - ignored.cumsum(1), 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    return float((envelope * hits).sum() / objects / len(_BITS))
