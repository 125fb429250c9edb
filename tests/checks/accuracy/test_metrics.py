"""Scores over a whole set, and the interval of a drop."""

import sys

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pytest_npu.checks.accuracy.allowance import Drop
from pytest_npu.checks.accuracy.average_precision import CocoEvaluator
from pytest_npu.checks.accuracy.classification import MeanIou, TopK
from pytest_npu.checks.accuracy.embedding import EmbeddingAgreement
from pytest_npu.checks.accuracy.labels import ClassList, MaskLabel
from pytest_npu.checks.accuracy.layouts import ModelFacts
from pytest_npu.checks.accuracy.metric import SetScore
from pytest_npu.checks.accuracy.preprocess import PictureFrame, PictureShape
from pytest_npu.errors import UsageError

FRAME = PictureFrame()


def total(metric, outputs, labels):
    metric.prepare([outputs[0]])
    found = [metric.read([output]) for output in outputs]
    pairs = zip(found, labels, strict=True)
    return metric.total(
        [metric.compare(p, metric.checked(y, p, FRAME), FRAME)[0] for p, y in pairs]
    )


def as_coco(pictures, fifth, place):
    data = COCO()
    rows = [(number, row) for number, each in enumerate(pictures) for row in each.tolist()]
    data.dataset = {
        "images": [{"id": number} for number in range(len(pictures))],
        "categories": [{"id": number} for number in range(5)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": int(row[9 - place]), fifth: row[place]}
            | {"bbox": [*row[:2], row[2] - row[0], row[3] - row[1]], "area": 1}
            for n, (image, row) in enumerate(rows, 1)
        ],
    }
    data.createIndex()
    return data


def test_map_a_picture_at_a_time_is_that_of_a_whole_coco_evaluation():
    rng, truths, founds = np.random.default_rng(0), [], []
    for number in range(40):
        corners = rng.random((number % 6, 2))
        kinds, crowds = rng.integers(0, 4, len(corners)), rng.random(len(corners)) < 0.2
        truths.append(np.column_stack([corners, corners + 0.2, kinds, crowds]))
        found = truths[-1].repeat(120 if number == 7 else 4, 0)
        found[:, :4] += rng.normal(0, 0.02, (len(found), 4))
        found[:, 5] = np.where(rng.random(len(found)) < 0.1, 4, found[:, 4])
        found[:, 4] = rng.integers(1, 20, len(found)) / 32
        founds.append(found[np.argsort(-found[:, 4], kind="stable")])
    whole = COCOeval(as_coco(truths, "iscrowd", 5), as_coco(founds, "score", 4), "bbox")
    whole.evaluate(), whole.accumulate(), whole.summarize()
    evaluator = CocoEvaluator()
    ours = evaluator.total(list(map(evaluator.match, founds, truths)))
    assert 0.1 < ours.value < 0.9
    assert [ours.value, ours.others["map50"]] == pytest.approx(whole.stats[:2], abs=1e-9)
    assert ours.partial.mean() == pytest.approx(ours.value, abs=0.01)


def test_map_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.cocoeval", None)
    with pytest.raises(UsageError, match=r"pip install 'pytest-npu\[datasets\]'"):
        CocoEvaluator()


def test_top_1_and_top_5():
    outputs = [np.arange(10.0)[None]] * 4
    score = total(TopK(ModelFacts(), ClassList(), 5), outputs, [9, 5, 4, 9])
    assert (score.value, score.others, score.by_class) == (0.75, {"top1": 0.5}, {4: 0, 5: 1, 9: 1})
    with pytest.raises(UsageError, match="more than 5 classes"):
        total(TopK(ModelFacts(), ClassList(), 5), [np.arange(5.0)], [0])


def test_mean_iou_is_of_the_whole_set_and_leaves_out_void_pixels():
    found = [np.array([[0, 0, 1, 1]]), np.array([[0, 0, 0, 0]])]
    score = total(MeanIou(ModelFacts(), ClassList()), found, [[0, 1, 1, 1], [0, 255, 0, 0]])
    assert score.by_class == {0: 4 / 5, 1: 2 / 3}
    assert score.value == pytest.approx((4 / 5 + 2 / 3) / 2)


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_mask_picture_of_another_size_in_black_and_white(channels_first):
    classes = np.array([[0, 0, 1, 1]] * 4)
    scores = np.eye(2)[classes][None]
    scores = scores.transpose(0, 3, 1, 2) if channels_first else scores
    metric = MeanIou(ModelFacts(PictureShape(8, 8, 3, False)), ClassList())
    mask = classes.repeat(3, 0).repeat(3, 1).astype(np.uint8)
    assert total(metric, [scores], [MaskLabel(mask * 255, "m.png")]).value == 1
    with pytest.raises(UsageError, match=r"m\.png has a pixel of class 7"):
        total(metric, [scores], [MaskLabel(mask * 7, "m.png")])


def test_embeddings_keep_their_distances_and_neighbours():
    rng, metric = np.random.default_rng(0), EmbeddingAgreement(ModelFacts(), ClassList())
    vectors = rng.normal(size=(300, 16))

    def agreement(others):
        labels = [metric.as_label(metric.read([vector]), FRAME) for vector in vectors]
        pairs = zip(others, labels, strict=True)
        return metric.total([metric.compare(metric.read([v]), y, FRAME)[0] for v, y in pairs])

    assert agreement(vectors * 3).others == {"distances": 1, "neighbours": 1}
    assert agreement(vectors + rng.normal(0, 0.02, vectors.shape)).value > 0.98
    assert agreement(vectors * (np.arange(16) < 8)).value < 0.5
    assert agreement(vectors * 0).value == 0
    assert total(metric, np.repeat(vectors[:3], 2, 0), list("aabbcd")).value == pytest.approx(4 / 6)


def drop(samples, lost, gained=0):
    reference = np.arange(samples) >= gained
    other = np.arange(samples) < samples - lost
    return Drop.between(SetScore.mean(reference), SetScore.mean(other), samples)


@pytest.mark.parametrize(
    ("samples", "lost", "gained", "passes"),
    [
        (100, 7, 0, True),
        (100, 9, 0, False),
        (100, 20, 10, True),
        (100, 21, 10, False),
        (5000, 315, 200, True),  # The 2.3 points of a healthy VX.
        (5000, 420, 200, False),
    ],
)
def test_a_drop_fails_if_surely_above_3_points_or_measured_above_10(samples, lost, gained, passes):
    found = drop(samples, lost, gained)
    assert (found.value <= found.allowed(0.01) + 1e-9) == passes
    assert passes == (found.low <= 0.03 and found.value <= 0.1 + 1e-9)


@pytest.mark.parametrize(
    ("samples", "lost", "gained"), [(30, 0.05, 0), (100, 0.06, 0.03), (900, 0.1, 0.1)]
)
def test_the_interval_covers_the_true_drop(samples, lost, gained):
    counts = np.random.default_rng(0).multinomial(samples, [lost, gained, 1 - lost - gained], 400)
    drops = [drop(samples, a, b) for a, b, _ in counts]
    assert np.mean([each.low <= lost - gained <= each.high for each in drops]) > 0.93


def test_as_many_samples_as_it_asks_for_are_enough():
    assert drop(20, 0).high > 0.05 > drop(drop(20, 0).samples_for(0.05), 0).high
    factor = -(-drop(50, 3, 2).samples_for(0.03) // 50)
    assert drop(50 * factor, 3 * factor, 2 * factor).high < 0.05
