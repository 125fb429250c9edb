"""COCO's JSON file of pictures, categories and boxes."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from pytest_npu.checks.accuracy.labels import BoxLabel, ClassList, line_error
from pytest_npu.errors import UsageError
from pytest_npu.files import MIB, read_text
from pytest_npu.schema import validate

_Size = Annotated[float, Field(ge=0)]


class _Entry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Picture(_Entry):
    id: str
    file_name: str
    width: _Size | None = None
    height: _Size | None = None


class _Category(_Entry):
    id: Annotated[int, Field(ge=0, lt=1 << 15)]
    name: str = ""
    supercategory: str | None = None


class _Annotation(_Entry):
    image_id: str
    category_id: int
    bbox: tuple[float, float, _Size, _Size]
    iscrowd: bool | None = False


class _File(_Entry):
    images: list[_Picture]
    annotations: list[_Annotation]
    categories: Annotated[list[_Category], Field(min_length=1)]


@dataclass(frozen=True)
class CocoLabels:
    """The name and the objects of each picture in a COCO file."""

    names: list[str]
    labels: list[BoxLabel]
    classes: ClassList


def read_coco(path: Path) -> CocoLabels:
    where = f"labels {path}"
    try:
        data = json.loads(read_text(path, "labels", 1024 * MIB), object_hook=_without_outlines)
    except json.JSONDecodeError as error:
        raise line_error(path, error.lineno, f"not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise UsageError(f"{where}: expected COCO's images, annotations and categories")
    file = validate(_File, data, where)
    categories = _real_categories(file)
    id2position = {category.id: position for position, category in enumerate(categories)}
    id2rows: dict[str, list[list[float]]] = {picture.id: [] for picture in file.images}
    if len(id2rows) < len(file.images) or len(id2position) < len(categories):
        what = "images" if len(id2rows) < len(file.images) else "categories"
        raise UsageError(f"{where}: two {what} have the same id")
    for number, each in enumerate(file.annotations):
        if each.image_id not in id2rows:
            raise UsageError(f"{where}: annotations.{number}: no image has id {each.image_id:.40}")
        if each.category_id not in id2position:
            raise UsageError(
                f"{where}: annotations.{number}: no category has id {each.category_id}"
            )
        x, y, width, height = each.bbox
        kind, crowd = id2position[each.category_id], bool(each.iscrowd)
        id2rows[each.image_id].append([x, y, x + width, y + height, kind, crowd])
    labels = [
        BoxLabel(
            np.array(id2rows[picture.id], float).reshape(-1, 6),
            (picture.width, picture.height) if picture.width and picture.height else None,
            f"{where}: {picture.file_name!r}",
        )
        for picture in file.images
    ]
    classes = ClassList([each.name or str(each.id) for each in categories], list(id2position))
    return CocoLabels([picture.file_name for picture in file.images], labels, classes)


def _without_outlines(entry: dict[str, object]) -> dict[str, object]:
    """Outlines are most of a file, and no metric here reads them."""
    entry.pop("segmentation", None)
    return entry


def _real_categories(file: _File) -> list[_Category]:
    """In the order of their ids, less the empty parent of all that Roboflow puts first."""
    first, *rest = ordered = sorted(file.categories, key=lambda category: category.id)
    is_parent = first.id == 0 and {each.supercategory for each in rest} == {first.name}
    unused = all(each.category_id != first.id for each in file.annotations)
    return rest if is_parent and unused else ordered
