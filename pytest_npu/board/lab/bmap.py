"""A block map is checked against its image, since a stale one makes a flasher skip live data."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from pytest_npu.errors import UsageError
from pytest_npu.files import MIB, read_bytes


class BlockMap:
    """A ``.bmap`` file: the ranges of an image that hold data, with their checksums."""

    def __init__(self, path: Path) -> None:
        self._path = path
        data = read_bytes(path, "block map", 64 * MIB)
        try:
            root = ElementTree.fromstring(data)
            self._size = int(root.findtext("ImageSize", ""))
            self._algorithm = root.findtext("ChecksumType", "sha1").strip()
            hashlib.new(self._algorithm)
            block = int(root.findtext("BlockSize", ""))
            self._ranges = []
            for element in root.iterfind("BlockMap/Range"):
                first, _, last = (element.text or "").partition("-")
                end = min((int(last or first) + 1) * block, self._size)
                checksum = element.get("chksum") or element.get("sha1")
                self._ranges.append((int(first) * block, end, checksum))
        except (ElementTree.ParseError, ValueError) as error:
            raise UsageError(f"block map {path} cannot be read: {error}") from None
        self._mismatch: int | None = None

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(start, end) for start, end, _ in self._ranges]

    def watch(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass the image through, and note the first range that differs."""
        pending, digest, offset = deque(self._ranges), hashlib.new(self._algorithm), 0
        for chunk in chunks:
            limit = offset + len(chunk)
            while pending and pending[0][0] < limit:
                start, end, checksum = pending[0]
                digest.update(memoryview(chunk)[max(start - offset, 0) : end - offset])
                if end > limit:
                    break
                if checksum and checksum != digest.hexdigest() and self._mismatch is None:
                    self._mismatch = start
                pending.popleft()
                digest = hashlib.new(self._algorithm)
            offset = limit
            yield chunk

    def judge(self, image: Path, size: int) -> None:
        if size != self._size:
            problem = f"it is for {self._size} bytes, and the image has {size}"
        elif self._mismatch is not None:
            problem = f"the checksum of the range at byte {self._mismatch} differs"
        else:
            return
        raise UsageError(
            f"block map {self._path} does not fit image {image}: {problem}. One of the two is "
            "damaged or from another build; copy both again, or remove the block map."
        )
