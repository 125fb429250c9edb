"""COCO's mean average precision by pycocotools, a picture at a time."""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.labels import Array
from pytest_npu.checks.accuracy.metric import SetScore, group_masks
from pytest_npu.errors import UsageError

#: One detection. ``hit`` and ``ignored`` have a bit for each of COCO's ten IoU thresholds.
_DETECTION = np.dtype([("score", "f4"), ("class", "i4"), ("hit", "u2"), ("ignored", "u2")])
_BITS = 1 << np.arange(10, dtype=np.uint16)
#: COCO counts so many boxes of one class in one picture.
_PER_CLASS = 100

#: A picture's detections, and the classes of its objects. As bytes they take far less room.
Matches = tuple[bytes, bytes]


class CocoEvaluator:
    """Matches each picture's boxes as it comes, so that only a few bytes of each are kept."""

    def __init__(self) -> None:
        try:
            from pycocotools.coco import COCO
            from pycocotools.cocoeval import COCOeval
        except ImportError:
            raise UsageError(
                "task='map' needs pycocotools: pip install 'pytest-npu[datasets]'"
            ) from None
        self._coco, self._eval = COCO, COCOeval(iouType="bbox")
        self._eval.params.areaRng, self._eval.params.areaRngLbl = [[0, np.inf]], ["all"]

    def _data_set(self, rows: Array, fifth: str) -> Any:
        """Rows of two corners, the value named ``fifth`` and a class, as one picture's objects."""
        data = self._coco()
        boxes = [
            {"id": n, "image_id": 0, "category_id": int(kind), fifth: value, "area": 1}
            | {"bbox": [left, top, right - left, bottom - top]}
            for n, (left, top, right, bottom, value, kind) in enumerate(rows.tolist(), 1)
        ]
        data.dataset = {"images": [{"id": 0}], "annotations": boxes}
        data.createIndex()
        return data

    def match(self, found: Array, truth: Array) -> Matches:
        """``found`` has corners, score and class, the best first. ``truth`` is a label's rows."""
        if len(found) > _PER_CLASS:
            same = found[:, None, 5] == found[:, 5]
            found = found[np.tril(same).sum(1) <= _PER_CLASS]
        table = np.zeros(len(found), _DETECTION)
        table["score"], table["class"] = found[:, 4], found[:, 5]
        # A box that touches no object of its class is a miss at every threshold.
        a, b = found[:, None], truth[None]
        touch = (a[..., :2] < b[..., 2:4]).all(-1) & (b[..., :2] < a[..., 2:4]).all(-1)
        rows = np.flatnonzero((touch & (a[..., 5] == b[..., 4])).any(1))
        if rows.size:
            run = self._eval
            run.params.imgIds, run.params.maxDets = [0], [_PER_CLASS]
            run.params.catIds = sorted(set(table["class"][rows].tolist()))
            with contextlib.redirect_stdout(io.StringIO()):
                run.cocoGt = self._data_set(truth[:, [0, 1, 2, 3, 5, 4]], "iscrowd")
                run.cocoDt = self._data_set(found[rows], "score")
                run.evaluate()
            for result in run.evalImgs:
                places, ignored = rows[np.array(result["dtIds"]) - 1], result["dtIgnore"]
                table["hit"][places] = _BITS @ ((result["dtMatches"] > 0) & ~ignored)
                table["ignored"][places] = _BITS @ ignored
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
        run = self._eval
        run.params.imgIds, run.params.catIds, run.params.maxDets = [0], [0], [len(found)]
        run._paramsEval = copy.copy(run.params)  # noqa: SLF001
        hits, ignored = (_BITS[:, None] & found[name] > 0 for name in ("hit", "ignored"))
        result = {"dtScores": found["score"], "dtMatches": hits, "dtIgnore": ignored}
        run.evalImgs = [result | {"gtIgnore": np.zeros(objects)}]
        with contextlib.redirect_stdout(io.StringIO()):
            run.accumulate()
        return np.asarray(run.eval["precision"][:, :, 0, 0, 0])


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
