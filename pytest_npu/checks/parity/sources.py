"""Arrays and pictures on disk, read a sample at a time."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from pytest_npu.checks.parity.values import Array
from pytest_npu.errors import UsageError
from pytest_npu.files import LFS_MARK, LFS_POINTER, MIB, read_text

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
ARRAYS = (".npy", ".npz")
MAX_SAMPLE_BYTES = 1024 * MIB
_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


@dataclass(frozen=True)
class StoredArray:
    """An array in a ``.npy`` file, or in one member of a ``.npz``."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        if self.fortran:
            yield from self.whole()
            return
        with _opened(self.path, self.member) as file:
            _header(file)
            for _ in range(len(self)):
                yield self._read(file, self.shape[1:])

    def whole(self) -> Array:
        with _opened(self.path, self.member) as file:
            _header(file)
            return self._read(file, self.shape)

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if not 0 <= size <= MAX_SAMPLE_BYTES:
            raise ValueError(f"a sample is larger than the limit of {MAX_SAMPLE_BYTES // MIB} MiB")
        data = bytearray(file.read(size))
        if len(data) < size:
            raise ValueError("it is truncated")
        return np.frombuffer(data, self.dtype).reshape(shape, order="F" if self.fortran else "C")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each decoder has its own kinds of error for a damaged file.
        reason = getattr(error, "strerror", None) or error
        with suppress(OSError), open(path, "rb") as file:
            if LFS_MARK.encode() in file.read(100):
                reason = f"it is {LFS_POINTER}"
        raise UsageError(f"cannot read {path}: {reason}") from None


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with _reading(path), open(path, "rb") as file:
        if member is None:
            yield file
        else:
            with zipfile.ZipFile(file) as archive, archive.open(member) as inner:
                yield inner


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any], bool]:
    shape, fortran, dtype = _HEADERS[min(np.lib.format.read_magic(file)[0], 2)](file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; save plain arrays")
    return shape, dtype, fortran


def _array(path: Path, member: str | None) -> StoredArray:
    with _opened(path, member) as file:
        return StoredArray(path, member, *_header(file))


def open_arrays(path: Path) -> StoredArray | dict[str, StoredArray]:
    if path.suffix.lower() != ".npz":
        return _array(path, None)
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name.removesuffix(".npy"): _array(path, name) for name in members}


def as_array(value: Any) -> Array:
    try:
        return value.whole() if isinstance(value, StoredArray) else np.array(value)
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(f"expected an array, given {value!r:.60}: {error}") from None


def pick(arrays: Mapping[str, Any], namings: Sequence[Sequence[str]], what: str) -> list[Any]:
    """The arrays under the first of these ways of naming them that is complete."""
    count = len(namings[0])
    for names in (*namings, [f"arr_{n}" for n in range(count)]):
        if len(names) == count and all(name in arrays for name in names):
            return [arrays[name] for name in names]
    if count == len(arrays) == 1:
        return list(arrays.values())
    raise UsageError(f"{what}: expected arrays named {list(namings[0])}, given {list(arrays)}")


def files_in(folder: Path) -> list[Path]:
    """The pictures and arrays under a folder, in the order of their paths."""
    found = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGES + ARRAYS and path.is_file()
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not found:
        raise UsageError(f"folder {folder} holds no {', '.join(IMAGES + ARRAYS)} file")
    return found


def open_image(path: Path) -> Image:
    from PIL import Image, ImageOps

    with _reading(path), Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def read_labels(path: Path) -> Any:
    """Labels from ``.npy``, from ``y`` or ``labels`` of a ``.npz``, or a class on each line."""
    if path.suffix.lower() in ARRAYS:
        arrays = open_arrays(path)
        if isinstance(arrays, dict):
            return pick(arrays, [["y"], ["labels"]], f"labels in {path}")[0]
        return arrays
    words = read_text(path, "labels", 64 * MIB).split()
    if wrong := next((word for word in words if not word.isdecimal()), None):
        raise UsageError(f"labels {path} must hold a class number on each line, not {wrong!r:.40}")
    return [int(word) for word in words]
