"""A disk image as Yocto leaves it: perhaps compressed, behind a link, beside a block map."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import hashlib
import json
import lzma
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytest_npu.board.lab.bmap import BlockMap
from pytest_npu.board.lab.disk import DiskContents, scan
from pytest_npu.errors import LabError, UsageError
from pytest_npu.files import MIB, cache_dir, read_bytes, write_atomically

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

#: Suffix: the magic bytes, and the module that reads them.
_FORMATS: dict[str, tuple[tuple[bytes, ...], Any]] = {
    # pzstd starts with a skippable frame.
    ".zst": ((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), zstd),
    ".gz": ((b"\x1f\x8b\x08",), gzip),
    ".bz2": ((b"BZh",), bz2),
    ".xz": ((b"\xfd7zXZ\0",), lzma),
}
_CACHE_VERSION = 2
_MAX_BOOTLOADER = 64 * MIB
#: An unpacked image may be in use for this long after it was last asked for.
_KEEP_SECONDS = 3 * 3600


@dataclass(frozen=True)
class Image:
    """A checked disk image. Its links are resolved once, so a new build cannot swap the file."""

    name: str
    path: Path
    bmap: Path | None
    bootloader: Path | None
    contents: DiskContents
    #: Stands for the unpacked image and the bootloader together.
    digest: str

    @classmethod
    def open(
        cls, given: Path, bootloader: Path | None = None, say: Callable[[str], None] = print
    ) -> Image:
        """Check both files, or raise ``UsageError``. An unchanged image is read only once."""
        given = _existing(_image_of(given) if given.suffix == ".bmap" else given, "image")
        loader = b""
        if bootloader:
            loader = read_bytes(_existing(bootloader, "bootloader"), "bootloader", _MAX_BOOTLOADER)
            if not loader:
                raise UsageError(f"bootloader {bootloader} is empty")
        path = given.resolve()
        bmap = _map_of(path) or _map_of(given)
        contents = _cached_contents(path, bmap, say)
        digest = hashlib.sha256(contents.sha256.encode() + loader).hexdigest()
        return cls(given.name, path, bmap, bootloader and bootloader.resolve(), contents, digest)

    def for_bmaptool(self) -> Path:
        """The image with a suffix that matches its compression, since tools go by the suffix."""
        named = self.path.suffix if self.path.suffix in _FORMATS else None
        return self.path if named == _format(self.path) else self._unpacked()

    def raw(self) -> Path:
        return self._unpacked() if _format(self.path) else self.for_bmaptool()

    def written(self, start: int, end: int) -> tuple[list[tuple[int, int]], str]:
        """The spans between two offsets that every flasher writes, and the SHA-256 of them."""
        mapped = BlockMap(self.bmap).spans if self.bmap else [(start, end)]
        spans = [(max(a, start), min(b, end)) for a, b in mapped if a < end and b > start]
        digest = hashlib.sha256()
        with self.raw().open("rb") as file:
            for first, last in spans:
                file.seek(first)
                for offset in range(first, last, MIB):
                    digest.update(file.read(min(MIB, last - offset)))
        return spans, digest.hexdigest()

    def _unpacked(self) -> Path:
        cache = cache_dir("unpacked")
        path = cache / f"{self.contents.sha256[:16]}.wic"
        with FileLock(cache / "lock"):
            for other in cache.glob("*.wic"):
                if other != path and time.time() - other.stat().st_mtime > _KEEP_SECONDS:
                    other.unlink()
            if not path.exists():
                self._unpack(cache / "partial").replace(path)
            path.touch()
        return path

    def _unpack(self, partial: Path) -> Path:
        digest = hashlib.sha256()
        try:
            with partial.open("wb") as file:
                for chunk in _chunks(self.path):
                    digest.update(chunk)
                    if chunk == bytes(len(chunk)):
                        file.seek(len(chunk), os.SEEK_CUR)
                    else:
                        file.write(chunk)
                file.truncate()
            if digest.hexdigest() != self.contents.sha256:
                raise UsageError(f"image {self.path} changed after it was checked")
        except BaseException as error:
            free = shutil.disk_usage(partial.parent).free // MIB
            partial.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise LabError(
                    f"cannot unpack {self.name} in {partial.parent} ({free} MiB free): "
                    f"{error.strerror}. PYTEST_NPU_CACHE names another folder."
                ) from None
            raise
        return partial


def _existing(path: Path, what: str) -> Path:
    if os.path.isfile(path):
        return path
    if os.path.exists(path):
        raise UsageError(f"{what} {path} is not a file")
    if os.path.islink(path):
        raise UsageError(f"{what} {path} is a link to {os.readlink(path)}, which does not exist")
    raise UsageError(f"{what} {path} does not exist")


def _image_of(bmap: Path) -> Path:
    for suffix in ("", *_FORMATS):
        if (path := bmap.with_name(bmap.stem + suffix)).exists():
            return path
    raise UsageError(f"{bmap} is a block map, and no image lies beside it")


def _map_of(image: Path) -> Path | None:
    names = [image.name, *([image.stem] if image.suffix in _FORMATS else [])]
    maps = (image.with_name(f"{name}.bmap") for name in names)
    return next((path.resolve() for path in maps if path.is_file()), None)


def _format(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(8)
    return next((name for name, (magic, _) in _FORMATS.items() if head.startswith(magic)), None)


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        suffix = _format(path)
        with _FORMATS[suffix][1].open(path) if suffix else path.open("rb") as file:
            while chunk := file.read(MIB):
                yield chunk
    except EOFError:
        raise UsageError(f"image {path} is truncated: its compressed data ends early") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if strerror := getattr(error, "strerror", None):
            raise UsageError(f"cannot read image {path}: {strerror}") from None
        raise UsageError(f"image {path} is damaged: {error}") from None


def _cached_contents(path: Path, bmap: Path | None, say: Callable[[str], None]) -> DiskContents:
    """Check an image once: that takes a while, and every xdist worker needs the result."""
    stats = [file.stat() for file in (path, bmap) if file]
    key = [_CACHE_VERSION, *([s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in stats)]
    note = cache_dir("images") / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.json"
    with FileLock(note.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(note.read_bytes())
            if stored["key"] == key:
                return DiskContents(**stored["contents"])
        say(f"checking {path.name}")
        contents = _checked(path, bmap, say)
        write_atomically(note, json.dumps({"key": key, "contents": asdict(contents)}).encode())
    return contents


def _checked(path: Path, bmap: Path | None, say: Callable[[str], None]) -> DiskContents:
    def chunks() -> Iterator[bytes]:
        for number, chunk in enumerate(_chunks(path), 1):
            if number % 1024 == 0:
                say(f"checking {path.name}: {number // 1024} GiB read")
            yield chunk

    block_map = BlockMap(bmap) if bmap else None
    contents = scan(block_map.watch(chunks()) if block_map else chunks())
    if not contents.end:
        problem = "has no partition table" if contents.size else "is empty"
        raise UsageError(
            f"image {path} {problem}; give a whole disk image (.wic), plain or as "
            f"{', '.join(_FORMATS)}"
        )
    if contents.size < contents.end:
        raise UsageError(
            f"image {path} is truncated: it has {contents.size} bytes, and its partitions "
            f"end at {contents.end}"
        )
    if block_map:
        block_map.judge(path, contents.size)
    return contents
