"""Ultralytics' data sets: ``data.yaml``, and a text file of objects for each picture."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from pytest_npu.checks.accuracy.labels import BoxLabel, ClassList, line_error
from pytest_npu.errors import UsageError
from pytest_npu.files import MIB, read_text

#: Labelling tools let a box stick out of its picture by this share.
_OVERHANG = 0.05
_MAX_CLASSES = 100_000


@dataclass(frozen=True)
class DataYaml:
    """The validation split of a ``data.yaml``."""

    #: Folders of pictures, and single pictures.
    sources: list[Path]
    classes: ClassList


class _Loader(yaml.BaseLoader):
    """Every value is text, so that a class called ``no`` stays one. No key may come twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name!r:.60} comes twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_data_yaml(path: Path) -> DataYaml:
    try:
        data = yaml.load(read_text(path, "data set", 16 * MIB), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        raise UsageError(f"data set {path}{line}: {' '.join(str(cause).split())}") from None
    try:
        if not isinstance(data, dict) or not data.get("val"):
            raise ValueError("it has no 'val', which names the pictures to score on")
        splits = data["val"] if isinstance(data["val"], list) else [data["val"]]
        found = [_locate(str(split), path.parent, str(data.get("path", ""))) for split in splits]
        classes = ClassList(_names(data), keypoint_values=_keypoint_values(data))
    except ValueError as error:
        raise UsageError(f"data set {path}: {error}") from None
    return DataYaml([source for each in found for source in _listed(each)], classes)


def _locate(split: str, folder: Path, root: str) -> Path:
    """``path`` often names the machine that trained, and Roboflow writes a ``../`` too many."""
    split, root = (os.path.expanduser(text.replace("\\", "/")) for text in (split, root))
    tried = [folder / root / split, folder / split, folder / split.removeprefix("../")]
    if found := next(filter(os.path.exists, tried), None):
        return Path(os.path.abspath(found))
    raise ValueError(f"val is {split!r}, but {tried[0]} does not exist")


def _listed(source: Path) -> list[Path]:
    """The pictures that a text file lists. Any other source stands for itself."""
    if source.suffix.lower() != ".txt":
        return [source]
    found = []
    for number, line in enumerate(read_text(source, "picture list", 64 * MIB).split("\n"), 1):
        if name := line.strip().replace("\\", "/"):
            if not os.path.isfile(picture := source.parent / name):
                raise UsageError(f"picture list {source}, line {number}: {name!r:.200} is missing")
            found.append(Path(os.path.abspath(picture)))
    return found


def _names(data: dict[str, Any]) -> list[str]:
    names, stated = data.get("names"), str(data.get("nc", ""))
    if isinstance(names, dict):
        if set(names) != {str(number) for number in range(len(names))}:
            raise ValueError(f"names must be numbered from 0 to {len(names) - 1}, with no gap")
        names = [names[str(number)] for number in range(len(names))]
    if not names and stated.isdecimal() and int(stated) <= _MAX_CLASSES:
        names = [str(number) for number in range(int(stated))]
    if not names or not isinstance(names, list) or not all(isinstance(n, str) for n in names):
        raise ValueError("names must be a list of the classes")
    if stated not in ("", str(len(names))):
        raise ValueError(f"nc is {stated:.20}, but there are {len(names)} names")
    return names


def _keypoint_values(data: dict[str, Any]) -> int:
    shape = data.get("kpt_shape") or ["0", "0"]
    if not isinstance(shape, list) or len(shape) != 2 or not all(str(n).isdecimal() for n in shape):
        raise ValueError(f"kpt_shape must be two whole numbers, not {shape!r:.60}")
    return int(shape[0]) * int(shape[1])


def label_folder(folder: Path) -> Path:
    """Where the labels of a folder's pictures are: its last ``images`` becomes ``labels``."""
    parts = list(folder.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def read_objects(path: Path | None, classes: ClassList) -> BoxLabel:
    """A box for each line of a label file. A picture with no file has no object."""
    rows = []
    if path is not None:
        for number, line in enumerate(read_text(path, "labels", 16 * MIB).split("\n"), 1):
            try:
                rows += [_object(words, classes)] if (words := line.split()) else []
            except ValueError as error:
                raise line_error(path, number, str(error)) from None
    return BoxLabel(np.array(rows, float).reshape(-1, 6), where=f"labels {path}")


def _object(words: list[str], classes: ClassList) -> list[float]:
    kind, *values = map(_number, words)
    most = len(classes.names) or _MAX_CLASSES
    if not (kind.is_integer() and 0 <= kind < most):
        span = f"from 0 to {most - 1}" if classes.names else "from 0"
        raise ValueError(f"the class must be a whole number {span}, not {words[0]:.40}")
    is_box = len(values) in (4, 4 + classes.keypoint_values) or _has_keypoints(values)
    if not is_box and (len(values) < 6 or len(values) % 2):
        raise ValueError(
            "expected a class and then a box (centre x, centre y, width, height) or a polygon's "
            f"points, but {len(values)} numbers follow the class"
        )
    values = values[:4] if is_box else values
    if wrong := [value for value in values if not -_OVERHANG <= value <= 1 + _OVERHANG]:
        raise ValueError(f"{wrong[0]:g} is not a share of the picture, from 0 to 1")
    if not is_box:
        xs, ys = values[::2], values[1::2]
        return [min(xs), min(ys), max(xs), max(ys), kind, 0]
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError("a box's width and height cannot be negative")
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, kind, 0]


def _has_keypoints(values: list[float]) -> bool:
    """Whether x, y and a visibility of 0, 1 or 2 follow a box, in a way that no polygon can."""
    flags = set(values[6::3])
    fits = len(values) > 4 and len(values) % 3 == 1 and flags <= {0, 1, 2}
    return fits and (2 in flags or len(values) % 2 == 1)


def _number(word: str) -> float:
    try:
        if math.isfinite(value := float(word)):
            return value
    except ValueError:
        pass
    hint = "; use spaces between numbers, and a decimal point" * any(c in word for c in ",;")
    raise ValueError(f"{word!r:.40} is not a number{hint}")
