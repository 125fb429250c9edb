"""A user's data as a stream of samples, checked against what the model takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.inputs import files
from pytest_npu.checks.parity.inputs.files import StoredArray
from pytest_npu.checks.parity.inputs.generate import quantizer_range
from pytest_npu.checks.parity.values import (
    Array,
    Sample,
    adapt,
    check_size,
    describe_tensor,
    stored,
    unrounded,
)
from pytest_npu.checks.parity_options import ParityOptions
from pytest_npu.errors import UsageError
from pytest_npu.model import Subgraph, Tensor

Row = tuple[Array, ...]
_END = object()
#: Pillow's number for it, since only pictures should import Pillow.
_BILINEAR = 2


@dataclass(frozen=True)
class Slot:
    """An input or output: the source's tensor, the shipped file's, and the latter's shape now."""

    source: Tensor
    shipped: Tensor
    shape: tuple[int, ...]
    graph: Subgraph
    is_input: bool

    def _fitting(self, shape: tuple[int, ...]) -> Tensor | None:
        for tensor in (self.shipped, self.source):
            wanted = tensor.shape_signature
            if len(shape) == len(wanted) and all(map(lambda a, b: b in (a, -1), shape, wanted)):
                return tensor
        return self.shipped if shape == self.shape or not (self.is_input or self.shape) else None

    def _completed(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The shape with the dimensions of length 1 that were left out, if it then fits."""
        bare = [[length for length in each if length != 1] for each in (shape, self.shape)]
        options = (shape, (1, *shape), *([self.shape] if bare[0] == bare[1] else []))
        return next(filter(self._fitting, options), None)

    def is_stack(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape holds several samples along its first axis."""
        return bool(shape) and shape != self.shape and self._completed(shape[1:]) is not None

    def take(self, value: Any) -> Array:
        """One sample's array, as the source's tensor stores it."""
        if self.is_input:
            check_size(self.shipped, tuple(getattr(value, "shape", self.shape)))
        array = self._picture(value) if hasattr(value, "getbands") else files.as_array(value)
        if (shape := self._completed(array.shape)) is not None:
            array = array.reshape(shape)
        tensor = self._fitting(array.shape)
        if tensor is not None and array.dtype.kind == "f":
            if self.is_input and not np.isfinite(array).all():
                raise UsageError(f"input {tensor.name!r} is given NaN or infinity")
            if tensor.is_quantized or tensor.is_float:
                convert = stored if self.is_input else unrounded
                return adapt(convert(array, tensor), tensor, self.source, rounded=self.is_input)
        for tensor in (self.shipped, self.source) if tensor else ():  # noqa: B020
            if array.dtype == tensor.dtype or _same_numbers(array, tensor, value):
                return adapt(array.astype(tensor.dtype or array.dtype), tensor, self.source)
        wanted = describe_tensor(self.shipped, self.shipped.shape_signature)
        raise UsageError(
            f"{'input' if self.is_input else 'output'} {self.shipped.name!r}: expected {wanted}"
            f"{' or floats to quantize' if self.shipped.is_quantized else ''}, "
            f"given {array.dtype} {list(array.shape)}"
        )

    def _picture(self, image: Any) -> Array:
        """Stretch a picture over the input, and its pixels over the input's range."""
        tensor, shape = self.shipped, self.shape
        bounds = quantizer_range(self.graph, self.source)
        planar = len(shape) == 4 and shape[-1] not in (1, 3) and shape[1] in (1, 3)
        if len(shape) != 4 or not (planar or shape[-1] in (1, 3)):
            wanted = describe_tensor(tensor, shape)
            raise UsageError(f"input {tensor.name!r} is {wanted}, not a picture: give preprocess")
        height, width, colours = (*shape[2:], shape[1]) if planar else shape[1:]
        image = files.eight_bit(image).convert("RGB" if colours == 3 else "L")
        image = image.resize((width, height), _BILINEAR)
        pixels = np.asarray(image).reshape(1, height, width, colours)
        pixels = pixels.transpose(0, 3, 1, 2) if planar else pixels
        if tensor.dtype == np.uint8:
            return pixels
        if bounds is None:
            raise UsageError(
                f"the model does not say how pixels map to its input {tensor.name!r}: give "
                "preprocess, a function from a PIL image to an array"
            )
        return np.asarray(bounds[0] + pixels / 255 * (bounds[1] - bounds[0]))


def _same_numbers(array: Array, tensor: Tensor, value: Any) -> bool:
    """Python's integers and counts have no type of their own; pixels and steps do."""
    if tensor.dtype is None:
        return array.dtype.kind in "SUO"
    typed = isinstance(value, np.ndarray | np.generic | StoredArray)
    counts = tensor.dtype.kind == "i" and tensor.dtype.itemsize >= 4 and not tensor.is_quantized
    if array.dtype.kind not in "iu" or (typed and not counts):
        return False
    return np.array_equal(array.astype(tensor.dtype), array)


class Reader:
    """Reads rows of arrays, one for each slot, from any of the forms that users have."""

    def __init__(
        self,
        slots: Sequence[Slot],
        namings: Sequence[Sequence[str]],
        preprocess: Callable[[Any], Any] | None = None,
        unread: list[str] | None = None,
    ) -> None:
        """``unread`` gets the names of what may be samples in a folder, but cannot be read."""
        self._unread = [] if unread is None else unread
        self._slots, self._namings, self._preprocess = slots, namings, preprocess
        self._what = "inputs" if all(slot.is_input for slot in slots) else "expected"

    def rows(self, data: Any) -> Iterator[tuple[str, Row]]:
        if _is_path(data):
            if data == "":  # As from an unset variable; Path would take it for the working folder.
                raise UsageError(f"{self._what} is an empty path")
            yield from self._files(Path(data))
        elif (columns := self._columns(data)) is not None:
            yield from (("", row) for row in self._split(columns))
        else:
            for item in data:
                if _is_path(item) and self._is_file(item):
                    yield from self._files(Path(item))
                elif self._preprocess:
                    yield "", self._row(self._preprocess(item))
                else:
                    yield "", self._row(item)

    def _is_file(self, item: str | os.PathLike[str]) -> bool:
        known = Path(item).suffix.lower() in files.IMAGES + files.ARRAYS
        return known or not self._preprocess

    def _files(self, path: Path) -> Iterator[tuple[str, Row]]:
        paths, unread = files.files_in(path) if path.is_dir() else ([path], [])
        self._unread += unread
        for file in paths:
            name = file.relative_to(path).as_posix() if file != path else file.name
            if file.suffix.lower() in files.IMAGES:
                image = files.open_image(file)
                yield name, self._row(self._preprocess(image) if self._preprocess else image)
            elif file.suffix.lower() in files.ARRAYS:
                yield from ((name, row) for _, row in self.rows(files.open_arrays(file)))
            else:
                found = "is not a .npy, a .npz, a picture or a folder"
                raise UsageError(f"{self._what} {file} {found if file.exists() else 'is missing'}")

    def _columns(self, data: Any) -> list[Any] | None:
        """An array for each slot, if that is what ``data`` is, rather than a series of samples."""
        if isinstance(data, Mapping):
            return files.pick(data, self._namings, self._what)
        if isinstance(data, np.ndarray | StoredArray) or not isinstance(data, Iterable):
            return [data]
        several = isinstance(data, list | tuple) and len(data) == len(self._slots) > 1
        if several and not self._preprocess and not any(map(_is_row, data)):
            return list(data)
        return None

    def _split(self, columns: list[Any]) -> Iterator[Row]:
        shapes: list[tuple[int, ...]] = [getattr(column, "shape", ()) for column in columns]
        if self._preprocess and all(shapes):
            stacked = True
        else:
            stacked = len(columns) == len(self._slots)
            stacked = stacked and all(map(Slot.is_stack, self._slots, shapes))
        if stacked and len({shape[0] for shape in shapes}) > 1:
            counts = [shape[0] for shape in shapes]
            raise UsageError(f"{self._what}: expected equal numbers of samples, given {counts}")
        for row in zip(*columns, strict=True) if stacked else [tuple(columns)]:
            item = row[0] if len(row) == 1 else row
            yield self._row(self._preprocess(item) if self._preprocess else item)

    def _row(self, item: Any) -> Row:
        slots = self._slots
        if isinstance(item, Mapping):
            item = files.pick(item, self._namings, self._what)
        elif not isinstance(item, list | tuple):
            item = [item]
        elif len(slots) == 1 and not any(isinstance(part, np.ndarray) for part in item):
            item = [item]  # Nested lists of numbers.
        if len(item) != len(slots):
            wanted = ", ".join(describe_tensor(slot.shipped) for slot in slots)
            raise UsageError(
                f"{self._what}: expected {len(slots)} arrays in a sample ({wanted}), "
                f"given {len(item)}".replace("1 arrays", "1 array", len(slots) == 1)
            )
        return tuple(map(Slot.take, slots, item))


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple | Mapping | str | os.PathLike)


def given_samples(
    entry: EntryPoint,
    shapes: Sequence[tuple[int, ...]],
    inputs: Any,
    options: ParityOptions,
    unread: list[str],
) -> Iterator[Sample]:
    pairs = zip(entry.inputs, shapes, strict=True)
    slots = [Slot(*pair, shape, entry.graph, True) for pair, shape in pairs]
    namings = [*entry.names("inputs"), ["x"], ["inputs"], ["images"]]
    rows = islice(Reader(slots, namings, options.preprocess, unread).rows(inputs), options.samples)
    for number, (name, row) in enumerate(rows):
        yield Sample(row, entry.graph.index, fresh=number == 0, name=name)


def annotated(
    samples: Iterable[Sample], entry: EntryPoint, options: ParityOptions
) -> Iterator[Sample]:
    """Give each sample its label and its stored outputs."""
    whole = options.samples is None
    if (labels := options.labels) is not None:
        labels = files.read_labels(Path(labels)) if _is_path(labels) else labels
        if isinstance(labels, Mapping):
            samples = (replace(sample, label=_label_of(sample, labels)) for sample in samples)
        else:
            pairs = _zipped(samples, labels, "labels", whole)
            samples = (replace(sample, label=label) for sample, label in pairs)
    if options.expected is not None:
        slots = [Slot(*pair, pair[1].shape, entry.graph, False) for pair in entry.outputs]
        rows = Reader(slots, entry.names("outputs")).rows(options.expected)
        samples = (
            replace(sample, expected=dict(zip(entry.graph.outputs, row, strict=True)))
            for sample, (_, row) in _zipped(samples, rows, "stored outputs", whole)
        )
    return iter(samples)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _label_of(sample: Sample, labels: Mapping[str, Any]) -> Any:
    if not sample.name:
        raise UsageError("labels is a dict by file name, but these inputs are not files")
    for key in (sample.name, Path(sample.name).name, Path(sample.name).parent.name):
        if key in labels:
            return labels[key]
    raise UsageError(f"labels has no entry for the file {sample.name!r} or for its folder")


def _zipped(
    samples: Iterable[Sample], others: Iterable[Any], what: str, whole: bool
) -> Iterator[tuple[Sample, Any]]:
    rest, count = iter(others), 0
    for count, sample in enumerate(samples, 1):
        if (other := next(rest, _END)) is _END:
            raise UsageError(f"expected {what} for {count} or more samples, given {count - 1}")
        yield sample, other
    if whole and next(rest, _END) is not _END:
        given = len(others) if isinstance(others, Sized) else "more"
        raise UsageError(f"expected {what} for {count} samples, given {given}")
