"""A data set on disk: its files, and the label that belongs to each."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy import yolo
from pytest_npu.checks.accuracy.class_lists import ClassFile, folder_classes
from pytest_npu.checks.accuracy.coco import read_coco
from pytest_npu.checks.accuracy.labels import ClassList, MaskLabel
from pytest_npu.checks.accuracy.names import NameIndex, out_of_numeric_order
from pytest_npu.checks.parity.inputs import files
from pytest_npu.checks.parity.values import listed
from pytest_npu.checks.parity_options import ParityOptions, is_data_yaml, is_path
from pytest_npu.errors import UsageError
from pytest_npu.text import count

_SAMPLES = files.IMAGES + files.ARRAYS
#: A lossy format would invent classes along every edge.
_MASKS = (".png", ".bmp", ".gif", ".pgm", ".tif", ".tiff")
#: Where labelling tools put the names of the classes, among the label files.
_NAMES_FILE = "classes.txt"


@dataclass(frozen=True)
class InputFile:
    """A picture or an array on disk."""

    path: Path
    #: Its path within the folder that was given, or else its last part.
    name: str


@dataclass
class DataSet:
    """``inputs`` and ``labels``, paired by name wherever the labels have names."""

    #: ``None`` if the inputs are not all files.
    files: list[InputFile] | None = None
    #: A label for each file, or ``None`` if ``labels`` holds them.
    by_file: Iterable[Any] | None = None
    #: Labels by position or in a dict, as the user gave them or as read from a file.
    labels: Any = None
    classes: ClassList = field(default_factory=ClassList)
    caveats: list[str] = field(default_factory=list)
    #: What may be samples, but cannot be read.
    unread: list[str] = field(default_factory=list)


def open_data_set(inputs: Any, options: ParityOptions) -> DataSet:
    """Read every label now, so that a wrong one costs no time on the board. Masks come later."""
    data, labels = DataSet(), options.labels
    if is_data_yaml(inputs):
        described = yolo.read_data_yaml(Path(inputs))
        data.classes, listing = described.classes, _listing(described.sources, data.unread)
        # Ultralytics caches decoded pictures as arrays beside them.
        data.files = [file for file in listing if file.path.suffix.lower() not in files.ARRAYS]
        if labels is None and options.task in ("map", "boxes"):
            _yolo_beside(data, described.sources, f"data set {inputs}")
        elif labels is None:
            data.caveats.append("the data set's labels were not used: only map and boxes read them")
    elif (paths := _paths(inputs, options)) is not None:
        data.files = _listing(paths, data.unread)
    if is_path(labels):
        _read(data, Path(labels), options)
    elif data.files and options.task in ("top1", "top5") and _is_names(labels):
        _by_folder(data, list(labels), "labels")
    else:
        data.labels = labels
    by_position = data.labels is not None and not hasattr(data.labels, "keys")
    in_order = data.files and (by_position or options.expected is not None)
    if in_order and (pair := out_of_numeric_order(_names(data, ""))):
        data.caveats.append(
            f"{'labels' if by_position else 'stored outputs'} were paired with files in "
            f"alphabetical order, which is not their numeric order: {pair[0]!r} comes before "
            f"{pair[1]!r}. Give labels as lines of NAME CLASS, or pad the numbers with zeros"
        )
    return data


def _paths(inputs: Any, options: ParityOptions) -> list[Path] | None:
    if is_path(inputs):
        return [Path(inputs)] if inputs != "" else None
    if not isinstance(inputs, list | tuple) or not inputs or not all(map(is_path, inputs)):
        return None
    # A user's function may take text, or files of its own kind.
    known = all(Path(item).suffix.lower() in _SAMPLES for item in inputs)
    return list(map(Path, inputs)) if known or not callable(options.preprocess) else None


def _listing(paths: Sequence[Path], unread: list[str]) -> list[InputFile]:
    found = []
    for path in paths:
        if path.is_dir():
            inside, others = files.files_in(path)
            found += [InputFile(file, file.relative_to(path).as_posix()) for file in inside]
            unread += others
        elif path.suffix.lower() in _SAMPLES:
            found.append(InputFile(path, path.name))
        else:
            why = "is not a .npy, a .npz, a picture, a data.yaml or a folder"
            raise UsageError(f"inputs {path} {why if path.exists() else 'is missing'}")
    return found


def _names(data: DataSet, where: str) -> list[str]:
    """The files' paths within the folder that holds them all."""
    if not data.files:
        raise UsageError(f"{where} go by the names of files, but these inputs are not files")
    paths = [os.path.abspath(file.path) for file in data.files]
    root = os.path.commonpath(list({os.path.dirname(path) for path in paths}))
    return [path[len(root) :].lstrip("/") for path in paths]


def _is_names(labels: Any) -> bool:
    return isinstance(labels, list | tuple) and {type(name) for name in labels} == {str}


def _read(data: DataSet, path: Path, options: ParityOptions) -> None:
    where = f"labels {path}"
    if path.is_dir():
        _from_folder(data, path, options)
    elif path.suffix.lower() == ".json":
        coco = read_coco(path)
        data.classes = coco.classes
        data.by_file = [coco.labels[n] for n in _every(data, coco.names, where)]
    elif path.suffix.lower() in files.ARRAYS:
        data.labels = files.read_labels(path)
    elif is_data_yaml(path):
        raise UsageError(f"{where} names pictures too, so give it as the inputs")
    else:
        _from_text(data, ClassFile.read(path), where)
    has_boxes = path.suffix.lower() == ".json" or (path.is_dir() and options.task != "mask")
    if has_boxes and options.task not in ("map", "boxes"):
        raise UsageError(f"{where} are read for task='map' or 'boxes', and masks for task='mask'")


def _from_text(data: DataSet, text: ClassFile, where: str) -> None:
    """Its lines name the input files, or the folders that those are in, or else nothing."""
    lines, inputs = list(text.lines.values()), data.files or ()
    words = [word for line in lines for word in line.split()]
    numbers = all(word.isdecimal() for word in words)
    has_arrays = any(file.path.suffix.lower() in files.ARRAYS for file in inputs)
    if not inputs or (numbers and (has_arrays or len(words) == len(inputs))):
        data.labels = text.by_position()
    elif first := text.first_naming([file.path.name for file in inputs]):
        names, classes = text.by_name(first)
        data.by_file = [classes[n] for n in _every(data, names, where)]
    # Folders called 0 to 9 have a list of ten numbers, of which none comes twice.
    elif text.names_a_folder(_in_folders(data, where)) and not (
        numbers and len(set(words)) < len(words)
    ):
        _by_folder(data, text.class_names(), where)
    else:
        data.labels = text.by_position()


def _in_folders(data: DataSet, where: str) -> list[str]:
    """The files' names, with at least the folder that each is in."""
    pairs = zip(_names(data, where), data.files or (), strict=True)
    return [n if "/" in n else f"{file.path.absolute().parent.name}/{n}" for n, file in pairs]


def _by_folder(data: DataSet, names: list[str], where: str) -> None:
    located = _in_folders(data, where)
    data.by_file, data.classes = folder_classes(located, names, where), ClassList(names)
    pairs = zip(located, data.by_file, strict=True)
    if lost := sorted({name.rpartition("/")[0] for name, kind in pairs if kind is None}):
        raise UsageError(f"{where}: no class is named like the folder {listed(lost)}")


def _paired(data: DataSet, names: Sequence[str], where: str) -> list[int | None]:
    """For each file, the position of its name. Names that are left over are a caveat."""
    found = NameIndex(names, (*_SAMPLES, ".txt"), where).pair(_names(data, where))
    if left := sorted(set(range(len(names))).difference(found)):
        _note_unused(data, [names[n] for n in left])
    return found


def _note_unused(data: DataSet, names: Sequence[str]) -> None:
    what = count(len(names), "labelled picture")
    data.caveats.append(f"the inputs lack {what}, which the score leaves out: {listed(names)}")


def _every(data: DataSet, names: Sequence[str], where: str) -> list[int]:
    found = _paired(data, names, where)
    if lost := [name for name, n in zip(_names(data, where), found, strict=True) if n is None]:
        raise UsageError(f"{where}: there is no entry for {listed(lost)}")
    return [n for n in found if n is not None]


def _from_folder(data: DataSet, folder: Path, options: ParityOptions) -> None:
    where, masks = f"labels {folder}", options.task == "mask"
    paths = files.with_suffix(folder, _MASKS if masks else (".txt",))
    if (names_file := folder / _NAMES_FILE) in paths:
        paths.remove(names_file)
        data.classes = ClassList(ClassFile.read(names_file).class_names())
    if not paths:
        raise UsageError(f"{where} holds no {'mask pictures (.png)' if masks else '.txt files'}")
    names = [path.relative_to(folder).as_posix() for path in paths]
    if masks:
        data.by_file = _masks([paths[n] for n in _every(data, names, where)])
    else:
        _objects(
            data, [None if n is None else paths[n] for n in _paired(data, names, where)], where
        )


def _yolo_beside(data: DataSet, sources: Sequence[Path], where: str) -> None:
    """Find label files as Ultralytics does, and those in the same folders that no picture has."""
    pictures = [file.path for file in data.files or ()]
    folders = {folder: yolo.label_folder(folder) for folder in {path.parent for path in pictures}}
    wanted = [folders[path.parent] / f"{path.stem}.txt" for path in pictures]
    _objects(data, [path if os.path.lexists(path) else None for path in wanted], where)
    taken = set(wanted)
    for folder in (yolo.label_folder(source) for source in sources if source.is_dir()):
        left = [p for p in files.with_suffix(folder, (".txt",)) if p not in taken]
        if names := [p.relative_to(folder).as_posix() for p in left if p.name != _NAMES_FILE]:
            _note_unused(data, names)


def _objects(data: DataSet, paths: Sequence[Path | None], where: str) -> None:
    if (without := paths.count(None)) == len(paths):
        raise UsageError(
            f"{where}: no picture has a label file, such as labels/NAME.txt for images/NAME.jpg"
        )
    if without > len(paths) / 2:
        text = (
            f"{without} of {len(paths)} pictures have no label file, and count as having no object"
        )
        data.caveats.append(text)
    data.by_file = [yolo.read_objects(path, data.classes) for path in paths]


def _masks(paths: Sequence[Path]) -> Iterator[MaskLabel]:
    for path in paths:
        pixels = files.open_mask(path)
        if pixels.ndim == 3:
            if pixels.shape[2] > 2 and np.ptp(pixels[..., :3], axis=-1).any():
                raise UsageError(
                    f"labels {path} has colours, whose classes are not known: save it with a "
                    "palette, or with each pixel's class as its grey value"
                )
            pixels = pixels[..., 0]
        yield MaskLabel(
            pixels.astype(np.uint8) if pixels.dtype == bool else pixels, f"labels {path}"
        )
