"""What every metric provides, and the metrics that users write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.labels import Array, ClassList
from pytest_npu.checks.accuracy.layouts import ModelFacts
from pytest_npu.checks.accuracy.preprocess import PictureFrame
from pytest_npu.errors import UsageError

#: The part of a model's outputs that a metric needs, in shapes that are the same for each sample.
Prediction = list[Array]
#: A score that is no mean is computed again without each of this many groups of samples.
GROUPS = 32


@dataclass(frozen=True, eq=False)
class SetScore:
    """The score of one column, such as the NPU's, over a whole data set."""

    value: float
    #: The score without each sample or group of samples in turn, for the jackknife.
    partial: Array
    #: Further metrics, by their keys in the result.
    others: Mapping[str, float] = field(default_factory=dict)
    by_class: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def mean(cls, scores: Sequence[float] | Array, **more: Any) -> SetScore:
        each = np.asarray(scores, float)
        with np.errstate(all="ignore"):
            return cls(float(each.mean()), (each.sum() - each) / max(len(each) - 1, 1), **more)


def group_masks(samples: int) -> Array:
    """For each group, which samples are not in it."""
    groups = min(samples, GROUPS)
    return np.asarray(np.arange(samples) % groups != np.arange(groups)[:, None])


class Metric(ABC):
    """Reads a prediction from each result, compares it with its label, and sums up the set."""

    name = ""
    #: Its scores run from 0 to 1. Otherwise a point is a hundredth of the reference's score.
    is_share = True

    def __init__(self, facts: ModelFacts, classes: ClassList) -> None:
        self.facts, self.classes = facts, classes
        #: What the scores do not prove. A dict keeps each sentence once, in order.
        self.caveats: dict[str, None] = {}
        #: A fault of the model's quantization, and its remedy.
        self.flaw: tuple[str, str] | None = None

    def prepare(self, outputs: list[Array]) -> object:
        """Learn from the reference's first outputs. Return all that ``read`` then depends on."""
        return None

    def read(self, outputs: list[Array]) -> Prediction:
        """The prediction in these dequantized outputs. It is cached, so it runs no user's code."""
        return outputs

    def finish(self, prediction: Prediction) -> Prediction:
        """Run any function of the user's on what ``read`` gave."""
        return prediction

    @abstractmethod
    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        """The reference's answer as the label of a sample that has none."""

    def checked(self, label: Any, reference: Prediction, frame: PictureFrame) -> Any:
        """A user's label in the form that ``compare`` takes, or a ``UsageError``."""
        return label

    @abstractmethod
    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        """What ``total`` needs of one sample, and how good it is, to find the worst ones."""

    def total(self, items: Sequence[Any]) -> SetScore:
        return SetScore.mean(items)

    def shown(self, prediction: Prediction) -> dict[str, Any]:
        """A prediction for a report: its ``text``, and any ``boxes`` in shares of the input."""
        return {}

    def shown_label(self, label: Any, frame: PictureFrame) -> dict[str, Any]:
        return {}

    def class_name(self, number: int) -> str:
        names = self.classes.names
        return names[number] if 0 <= number < len(names) else f"class {number}"


def _number(score: Any, what: str) -> float:
    if np.size(score) != 1 or np.asarray(score).dtype.kind not in "biuf":
        raise UsageError(f"the task's {what} must return a number, not {score!r:.60}")
    return float(np.ravel(score)[0])


class SampleFunction(Metric):
    """The mean of a user's ``function(outputs, label)``."""

    is_share = False

    def __init__(self, facts: ModelFacts, classes: ClassList, function: Callable[..., Any]) -> None:
        super().__init__(facts, classes)
        self._function = function
        self.name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "score")

    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        return prediction

    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        score = _number(self._function(prediction, label), "function")
        return score, score


class SetFunction(Metric):
    """A user's object, whose ``score(outputs, labels)`` takes a list of each for the whole set.

    If it has ``decode(outputs)``, only what that returns is kept of each sample.
    """

    is_share = False

    def __init__(self, facts: ModelFacts, classes: ClassList, scorer: Any) -> None:
        super().__init__(facts, classes)
        self._scorer = scorer
        self._decode = getattr(scorer, "decode", lambda outputs: outputs)
        self.name = str(getattr(scorer, "name", type(scorer).__name__))

    def as_label(self, prediction: Prediction, frame: PictureFrame) -> Any:
        return self._decode(prediction)

    def compare(self, prediction: Prediction, label: Any, frame: PictureFrame) -> tuple[Any, float]:
        return (self._decode(prediction), label), 0

    def total(self, items: Sequence[Any]) -> SetScore:
        def score(some: Sequence[Any]) -> float:
            return _number(self._scorer.score(*map(list, zip(*some, strict=True))), "score()")

        masks = group_masks(len(items)) if len(items) > 1 else ()
        partial = [score([items[n] for n in np.flatnonzero(mask).tolist()]) for mask in masks]
        return SetScore(score(items), np.array(partial))
