"""A user's data as a stream of samples, checked against what the model takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.preprocess import (
    PictureFrame,
    PictureShape,
    framed,
    same_proportions,
)
from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.inputs import files
from pytest_npu.checks.parity.inputs.data_set import DataSet, open_data_set
from pytest_npu.checks.parity.inputs.digest import digest
from pytest_npu.checks.parity.inputs.files import StoredArray
from pytest_npu.checks.parity.inputs.generate import quantizer_range
from pytest_npu.checks.parity.inputs.pictures import PictureInput
from pytest_npu.checks.parity.values import (
    Array,
    Sample,
    adapt,
    check_size,
    describe_tensor,
    listed,
    share_clipped,
    stored,
    unrounded,
)
from pytest_npu.checks.parity_options import ParityOptions, Preprocessing, imported, is_path
from pytest_npu.errors import UsageError
from pytest_npu.files import read_bytes
from pytest_npu.model import Subgraph, Tensor
from pytest_npu.text import count, percent

Row = tuple[Array, ...]
_END = object()
#: Calibration cuts off outliers on purpose. A larger share of the values is a caveat.
_MAX_CLIPPED = 0.1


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
        array = self.stretched.take(value)[0] if _is_picture(value) else files.as_array(value)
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

    @cached_property
    def bounds(self) -> tuple[float, float] | None:
        return quantizer_range(self.graph, self.source) if self.is_input else None

    def for_pictures(self, how: Preprocessing) -> PictureInput:
        check_size(self.shipped, self.shape)
        return PictureInput(self.shipped, self.shape, self.bounds, how)

    @cached_property
    def stretched(self) -> PictureInput:
        return self.for_pictures(Preprocessing(name="stretch"))


def _is_picture(value: Any) -> bool:
    return hasattr(value, "getbands")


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
    """Reads samples, with an array for each slot, from any of the forms that users have."""

    def __init__(
        self,
        slots: Sequence[Slot],
        namings: Sequence[Sequence[str]],
        preprocess: Callable[[Any], Any] | Preprocessing | None = None,
        unread: list[str] | None = None,
        *,
        digests: bool = False,
    ) -> None:
        """``unread`` gets the names of what may be samples in a folder, but cannot be read."""
        self._unread = [] if unread is None else unread
        self._slots, self._namings, self._preprocess = slots, namings, preprocess
        self._what = "inputs" if all(slot.is_input for slot in slots) else "expected"
        self._digests = digests
        self._fitted: PictureInput | None = None
        self._samples = 0
        #: By slot, the shares of each sample's values that quantization cut off, added up.
        self._clipped = [0.0] * len(slots)

    def samples(self, data: Any) -> Iterator[Sample]:
        if is_path(data):
            if data == "":  # As from an unset variable; Path would take it for the working folder.
                raise UsageError(f"{self._what} is an empty path")
            yield from self._files(Path(data))
        elif (columns := self._columns(data)) is not None:
            yield from self._split(columns)
        else:
            for item in data:
                if is_path(item) and self._is_file(item):
                    yield from self._files(Path(item))
                else:
                    yield self._sample(item)

    def _is_file(self, item: str | os.PathLike[str]) -> bool:
        known = Path(item).suffix.lower() in files.IMAGES + files.ARRAYS
        return known or not callable(self._preprocess)

    def _files(self, path: Path) -> Iterator[Sample]:
        paths, unread = files.files_in(path) if path.is_dir() else ([path], [])
        self._unread += unread
        for file in paths:
            yield from self.file(
                file, file.relative_to(path).as_posix() if file != path else file.name
            )

    def file(self, path: Path, name: str) -> Iterator[Sample]:
        if path.suffix.lower() in files.IMAGES:
            # Its bytes, since two versions of a JPEG decoder may give other pixels.
            image = files.open_image(path)
            given = read_bytes(path, self._what, files.MAX_SAMPLE_BYTES) if self._digests else None
            yield self._sample(image, name, given)
        elif path.suffix.lower() in files.ARRAYS:
            yield from (replace(each, name=name) for each in self.samples(files.open_arrays(path)))
        else:
            found = "is not a .npy, a .npz, a picture or a folder"
            raise UsageError(f"{self._what} {path} {found if path.exists() else 'is missing'}")

    def _sample(self, item: Any, name: str = "", given: bytes | None = None) -> Sample:
        known = digest(given or item) if self._digests else b""
        frame = PictureFrame(item.size if _is_picture(item) else None)
        if isinstance(self._preprocess, Preprocessing):
            self._fitted = self._fitted or self._slots[0].for_pictures(self._preprocess)
            item, frame = self._fitted.take(item)
        elif self._preprocess:
            item, frame = self._placed(self._preprocess(item), frame)
        return Sample(self._row(item), name=name, digest=known, frame=frame)

    def _placed(self, made: Any, frame: PictureFrame) -> tuple[Any, PictureFrame]:
        """A user's function may also return the picture's edges, in the input's pixels."""
        shape = PictureShape.of(self._slots[0].shape) if len(self._slots) == 1 else None
        if shape is None or frame.size is None:
            return made, frame
        if isinstance(made, tuple) and len(made) == 2 and np.shape(made[1]) == (4,):
            left, top, right, bottom = edges = tuple(made[1])
            if not (left < right and top < bottom):
                raise UsageError(f"preprocess must give left, top, right and bottom, not {edges}")
            return made[0], framed(frame.size, edges, shape)
        assumed = not same_proportions(frame.size, (shape.width, shape.height))
        return made, replace(frame, assumed=assumed)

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

    def _split(self, columns: list[Any]) -> Iterator[Sample]:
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
            yield self._sample(row[0] if len(row) == 1 else row)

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
        row = tuple(map(Slot.take, slots, item))
        self._samples += 1
        for place, (slot, value) in enumerate(zip(slots, item, strict=True)):
            if slot.bounds and not _is_picture(value):
                value = value if isinstance(value, np.ndarray) else files.as_array(value)
                self._clipped[place] += share_clipped(value, slot.bounds)
        return row

    def caveats(self) -> Iterator[str]:
        for slot, clipped in zip(self._slots, self._clipped, strict=True):
            if slot.bounds and clipped > _MAX_CLIPPED * self._samples:
                yield (
                    f"{percent(clipped / self._samples)} of the values given to input "
                    f"{slot.shipped.name!r} were clipped to its range of {slot.bounds[0]:z.3g} to "
                    f"{slot.bounds[1]:z.3g}: scale them as in training"
                )
        if unread := self._unread:
            what = count(len(unread), "file")
            yield f"{what} among the inputs could not be read: {listed(unread)}"


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple | Mapping | str | os.PathLike)


def given_samples(
    entry: EntryPoint,
    shapes: Sequence[tuple[int, ...]],
    inputs: Any,
    options: ParityOptions,
    caveats: list[str],
) -> Iterator[Sample]:
    """The samples with their labels. ``caveats`` is complete once the last has been taken."""
    options = options.model_copy(update={"preprocess": imported(options.preprocess)})
    data = open_data_set(inputs, options)
    pairs = zip(entry.inputs, shapes, strict=True)
    slots = [Slot(*pair, shape, entry.graph, True) for pair, shape in pairs]
    namings = [*entry.names("inputs"), ["x"], ["inputs"], ["images"]]
    reader = Reader(slots, namings, options.preprocess, data.unread, digests=bool(options.task))
    found = reader.samples(inputs) if data.files is None else _labelled(reader, data)
    samples = (
        replace(sample, subgraph=entry.graph.index, fresh=number == 0, classes=data.classes)
        for number, sample in enumerate(islice(found, options.samples))
    )
    assumed = labelled = False
    for sample in annotated(samples, entry, options, data.labels):
        assumed |= sample.frame.assumed and data.by_file is not None
        labelled |= sample.label is not None
        yield sample
    caveats += data.caveats
    if labelled and options.samples and options.samples < len(data.files or ()):
        caveats.append(
            f"only the first {options.samples} of {len(data.files or ())} labelled files were "
            "scored, which may leave out whole classes"
        )
    if options.min_score is not None and not labelled:
        caveats.append("with no labels, min_score holds only the agreement with the reference")
    if assumed and options.task in ("map", "boxes", "mask"):
        caveats.append(
            "labels were placed as if preprocess stretches each picture: have it return the "
            "picture's left, top, right and bottom in the input too"
        )
    caveats += reader.caveats()


def _labelled(reader: Reader, data: DataSet) -> Iterator[Sample]:
    labels = repeat(None) if data.by_file is None else data.by_file
    for file, label in zip(data.files or (), labels, strict=False):
        yield from (replace(sample, label=label) for sample in reader.file(file.path, file.name))


def annotated(
    samples: Iterable[Sample], entry: EntryPoint, options: ParityOptions, labels: Any
) -> Iterator[Sample]:
    """Give each sample its stored outputs, and its label by position or from a dict."""
    whole = options.samples is None
    if labels is not None:
        what = f"labels in {labels}" if is_path(labels) else "labels"
        labels = files.read_labels(Path(labels)) if is_path(labels) else labels
        if isinstance(labels, Mapping):
            samples = (replace(sample, label=_label_of(sample, labels)) for sample in samples)
        else:
            pairs = _zipped(samples, labels, what, whole)
            samples = (replace(sample, label=label) for sample, label in pairs)
    if options.expected is not None:
        slots = [Slot(*pair, pair[1].shape, entry.graph, False) for pair in entry.outputs]
        rows = Reader(slots, entry.names("outputs")).samples(options.expected)
        samples = (
            replace(sample, expected=dict(zip(entry.graph.outputs, row.inputs, strict=True)))
            for sample, row in _zipped(samples, rows, "stored outputs", whole)
        )
    return iter(samples)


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
    rest, number = iter(others), 0
    for number, sample in enumerate(samples, 1):
        if (other := next(rest, _END)) is _END:
            raise UsageError(f"expected {what} for {number} or more samples, given {number - 1}")
        yield sample, other
    if whole and next(rest, _END) is not _END:
        given = len(others) if isinstance(others, Sized) else "more"
        raise UsageError(f"expected {what} for {number} samples, given {given}")
