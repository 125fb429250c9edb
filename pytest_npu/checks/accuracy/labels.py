"""What every format of labels is read into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_npu.errors import UsageError

Array = NDArray[Any]

#: COCO numbers its 80 classes from 1 to 90. TensorFlow's detectors keep those gaps.
_COCO_IDS = tuple(n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))


@dataclass(frozen=True, eq=False)
class BoxLabel:
    """The objects in one picture."""

    #: Left, top, right, bottom, the class's position in ``ClassList``, and 1 for a crowd.
    rows: Array
    #: The width and height that the corners are measured in: ``None`` for the picture's pixels.
    size: tuple[float, float] | None = (1, 1)
    #: Where it was read, for a message.
    where: str = "a label"


@dataclass(frozen=True, eq=False)
class MaskLabel:
    """A picture whose pixels are classes."""

    pixels: Array
    where: str


@dataclass(frozen=True)
class ClassList:
    """What a data set says of its classes. All of it may be unknown."""

    names: Sequence[str] = ()
    #: The data set's own numbers for them, if those are not their positions.
    ids: Sequence[int] = ()
    #: How many numbers follow a box for its keypoints.
    keypoint_values: int = 0

    def numberings(self) -> dict[int, Sequence[int]]:
        """By how many classes a model has, its number for each of these. The likeliest is first."""
        found: dict[int, Sequence[int]] = {}
        is_coco = len(self.names) == 80 and list(self.names[::79]) == ["person", "toothbrush"]
        if self.names:
            found[len(self.names)] = range(len(self.names))
        if ids := self.ids or (_COCO_IDS if is_coco else ()):
            if min(ids) > 0:
                found.setdefault(max(ids), [n - 1 for n in ids])
            found.setdefault(max(ids) + 1, ids)
        return found


def line_error(path: Path, line: int, cause: str) -> UsageError:
    return UsageError(f"labels {path}, line {line}: {cause}")


def label_array(label: Any) -> Array:
    try:
        return np.asarray(label)
    except (TypeError, ValueError) as error:
        raise UsageError(f"expected an array, given {label!r:.60}: {error}") from None
