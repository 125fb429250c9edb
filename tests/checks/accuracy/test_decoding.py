"""Pictures into inputs, and outputs into boxes."""

import numpy as np
import pytest
from PIL import Image

from pytest_npu.checks.accuracy import decode
from pytest_npu.checks.accuracy.detection import MeanAveragePrecision
from pytest_npu.checks.accuracy.labels import ClassList
from pytest_npu.checks.accuracy.layouts import ModelFacts
from pytest_npu.checks.accuracy.preprocess import PictureFrame, PictureShape, fit
from pytest_npu.errors import UsageError

SHAPE = PictureShape(64, 64, 3, False)
THREE = ClassList(["a", "b", "c"])
#: Left, top, right, bottom, score and class.
BOX = [0.25, 0.5, 0.75, 0.75, 0.8, 2]
CELLS = 64 + 16 + 4


def anchors(count, *, objectness=False, unit=1, masks=0, keypoints=0):
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform(0.05, 0.95, (count, 4)), np.zeros((count, 3))
    boxes[7], scores[7] = (0.5, 0.625, 0.5, 0.25), (0.1, 0, 1 if objectness else 0.8)
    sure = [np.full((count, 1), 0.8)] * objectness
    points = [np.column_stack([boxes[:, :2] * unit, rng.random(count)])] * keypoints
    return np.hstack([boxes * unit, *sure, scores, rng.normal(size=(count, masks)), *points])[None]


def v8(**how):
    return anchors(CELLS, **how).transpose(0, 2, 1)


def listed(unit=1, extra=0):
    rows = np.zeros((1, 300, 6 + extra))
    rows[0, 0, :6] = np.multiply(BOX, [unit] * 4 + [1, 1])
    return rows


def boxes(outputs, classes, facts=ModelFacts(SHAPE)):  # noqa: B008
    metric = MeanAveragePrecision(facts, classes, None)
    metric.prepare(outputs)
    prediction = metric.finish(metric.read(outputs))
    return np.insert(metric.as_label(prediction, PictureFrame())[:, :5], 4, prediction[0][:, 4], 1)


PROTOS = np.zeros((1, 16, 16, 8))
LAYOUTS = {
    "v8": [v8()],
    "v8 in pixels": [v8(unit=64)],
    "v8 with masks": [PROTOS, v8(masks=8)],
    "v8 with masks, channels first": [v8(masks=8), PROTOS.transpose(0, 3, 1, 2)],
    "v8 with keypoints": [v8(keypoints=5)],
    "v8 with keypoints in pixels": [v8(keypoints=17, unit=64)],
    "v5": [anchors(3 * CELLS, objectness=True)],
    "v5 in pixels with masks": [anchors(3 * CELLS, objectness=True, unit=64, masks=8), PROTOS],
    "end to end": [listed()],
    "end to end in pixels with masks": [listed(64, 8), PROTOS],
}


@pytest.mark.parametrize("classes", [THREE, ClassList()], ids=["named", "unnamed"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_box(name, classes):
    assert boxes(LAYOUTS[name], classes) == pytest.approx(np.array([BOX]), abs=1e-6)


def test_the_class_count_tells_an_objectness_from_a_class():
    for objectness in (False, True):
        outputs = [anchors(100, objectness=objectness)]
        assert boxes(outputs, THREE) == pytest.approx(np.array([BOX]), abs=1e-6)
        with pytest.raises(UsageError, match="may be an objectness or not"):
            boxes(outputs, ClassList())


def test_the_detection_operator_gives_y_first_and_a_count():
    corners = np.array([[[0.5, 0.25, 0.75, 0.75], [0, 0, 1, 1]]])
    outputs = [np.array([[0.8, 0.9]]), corners, np.array([1.0]), np.array([[2.0, 1]])]
    facts = ModelFacts(SHAPE, operator=[1, 3, 0, 2], operator_scores=4)
    assert boxes(outputs, THREE, facts) == pytest.approx(np.array([BOX]))
    with pytest.raises(UsageError, match="it has 3 classes, and the labels have 2"):
        boxes(outputs, ClassList(["a", "b"]), facts)


@pytest.mark.parametrize(
    ("outputs", "classes", "why"),
    [
        (
            [np.zeros((1, 896, 1)), np.zeros((1, 896, 16)), np.zeros((1, 896, 4))],
            THREE,
            "one table",
        ),
        ([np.zeros((1, 8, 8, 24))], THREE, r"\[1, 8, 8, 24\]: expected one table"),
        ([v8()], ClassList(["a", "b"]), "it has 3 classes, and the labels have 2"),
        ([v8() * 9 - 4], THREE, "scores are not from 0 to 1"),
    ],
)
def test_a_layout_that_cannot_be_told_says_how_to_pass_a_decoder(outputs, classes, why):
    with pytest.raises(UsageError, match=f"{why}.*decoder='module:function'"):
        boxes(outputs, classes)


def test_suppression_in_blocks_is_the_plain_greedy_one():
    rng = np.random.default_rng(1)
    corners = rng.random((900, 2)) / 4
    rows = np.column_stack(
        [corners, corners + 0.3, np.linspace(1, 0.1, 900), rng.integers(0, 3, 900)]
    )
    kept = rows[:1]
    for row in rows[1:, None]:
        if not ((decode.iou(row, kept) > 0.7) & (kept[:, 5] == row[0, 5])).any():
            kept = np.vstack([kept, row])
    assert 20 < len(kept) < 300
    assert decode._suppressed(rows, 0.7).tolist() == kept.tolist()


@pytest.mark.parametrize("how", ["letterbox", "center-crop", "stretch"])
@pytest.mark.parametrize("size", [(200, 100), (90, 150)])
def test_boxes_and_masks_map_back_to_the_picture(how, size):
    mask = np.zeros(size[::-1], np.uint8)
    mask[size[1] * 2 // 5 : size[1] * 3 // 5, size[0] * 2 // 5 : size[0] // 2] = 1
    pixels, frame = fit(Image.fromarray(mask * 255), SHAPE, how, 0.875 if "crop" in how else 1)
    seen = pixels[..., 0] > 127
    down, across = np.nonzero(seen)
    box = np.array([across.min(), down.min(), across.max() + 1, down.max() + 1]) / 64
    assert frame.to_picture(box) == pytest.approx([0.4, 0.4, 0.5, 0.6], abs=0.02)
    back, covered = frame.mask_to_picture(seen, mask.shape)
    assert (back & mask).sum() / (back | mask).sum() > 0.75
    assert covered.all() == (how != "center-crop")
    assert (pixels[0, 0, 0] == 114) == (how == "letterbox")
