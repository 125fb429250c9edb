"""Arrays and pictures on disk, read a sample at a time."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from pytest_npu.checks.accuracy.class_lists import ClassFile
from pytest_npu.checks.parity.values import Array, listed
from pytest_npu.errors import UsageError
from pytest_npu.files import LFS_MARK, LFS_POINTER, MIB

if TYPE_CHECKING:
    from PIL.Image import Image

#: What looks like a picture. Pillow reads some of these only with a plugin, or not at all.
IMAGES = tuple(
    """.apng .arw .avif .bmp .cr2 .cr3 .dcm .dib .dng .exr .gif .hdr .heic .heif .hif .j2k .jfif
    .jp2 .jpe .jpeg .jpg .jxl .nef .pam .pbm .pcx .pfm .pgm .png .pnm .ppm .psd .qoi .raw .svg
    .tga .tif .tiff .webp .yuv""".split()  # noqa: SIM905
)
#: By Pillow's mode, the values that may stand for white. The least that holds every pixel does.
_WHITES = {"I;16": (65535,), "I": (255, 65535), "F": (1, 255, 65535)}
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


def files_in(folder: Path) -> tuple[list[Path], list[str]]:
    """The pictures and arrays under a folder in the order of their paths, and the unreadable."""
    found, unread = [], []
    for path in sorted(_walk(folder, frozenset())):
        suffix = path.suffix.lower()
        if not os.path.isfile(path) or (suffix in IMAGES and not _decodable(suffix)):
            unread.append(path.relative_to(folder).as_posix())
        elif suffix in IMAGES + ARRAYS:
            found.append(path)
    if not found:
        but = f" that can be read, only {listed(unread)}" if unread else ""
        raise UsageError(f"folder {folder} holds no picture, .npy or .npz file{but}")
    return found, unread


def with_suffix(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files of these kinds under a folder, in the order of their paths."""
    return sorted(path for path in _walk(folder, frozenset()) if path.suffix.lower() in suffixes)


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Files, broken links and folders that cannot be listed. Links are followed, but not loops."""
    if (real := folder.resolve()) in above:
        return
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError:
        yield folder
        return
    for path in paths:
        yield from _walk(path, above | {real}) if os.path.isdir(path) else [path]


def _decodable(suffix: str) -> bool:
    from PIL import Image

    return suffix in Image.registered_extensions()


def open_image(path: Path) -> Image:
    from PIL import Image, ImageOps

    with _reading(path), Image.open(path) as image:
        return eight_bit(ImageOps.exif_transpose(image), str(path)).convert("RGB")


def open_mask(path: Path) -> Array:
    """A picture's pixels as they are stored, which for a palette is its indices."""
    from PIL import Image, ImageOps

    with _reading(path), Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image))


def eight_bit(image: Image, name: str = "a picture") -> Image:
    """Scale deeper pixels to 8 bits. Pillow's own conversion clips them, to white or to black."""
    from PIL import Image

    if (whites := _WHITES.get(image.mode[:4])) is None:
        return image
    pixels = np.asarray(image, np.float32)
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= whites[-1]:
        raise UsageError(
            f"{name} has pixels from {low:g} to {high:g}, so black and white are not known: "
            "save it with 8 or 16 bits, or give it as an array"
        )
    white = next(white for white in whites if high <= white)
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


def read_labels(path: Path) -> Any:
    """Labels from ``.npy``, from ``y`` or ``labels`` of a ``.npz``, or a class on each line."""
    if path.suffix.lower() in ARRAYS:
        arrays = open_arrays(path)
        if isinstance(arrays, dict):
            return pick(arrays, [["y"], ["labels"]], f"labels in {path}")[0]
        return arrays
    return ClassFile.read(path).by_position()
