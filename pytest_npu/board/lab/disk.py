"""What a disk image holds, read in one pass since a compressed one cannot be rewound."""

from __future__ import annotations

import hashlib
import heapq
import re
import struct
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

SECTOR = 512
#: The file in a root that says which image was flashed.
STAMP = ".pytest-npu-image"
#: Every superblock below lies within this many bytes of its partition's start.
HEAD = 2048
#: Name, the magic's offset and bytes, and the spans that mkfs sets and nothing changes after.
#: For ext4 those are the UUID, the directory hash seed and the time of creation.
_FILESYSTEMS = (
    ("ext4", 1080, b"\x53\xef", ((1128, 16), (1260, 16), (1288, 4))),
    ("erofs", 1024, b"\xe2\xe1\xf5\xe0", ((1072, 16), (1024, 48))),
    ("f2fs", 1024, b"\x10\x20\xf5\xf2", ((1132, 16),)),
    ("squashfs", 0, b"hsqs", ((0, 96),)),
)
_EXTENDED, _GPT = (0x05, 0x0F, 0x85), 0xEE
_BANNER = re.compile(rb"Linux version \d+\.\d+\S* \([ -~]{1,400}\) #\d[ -~]{0,120}(?=\n\0)")
_BANNER_ROOM = 1024
_MAX_PARTITIONS = 256


@dataclass(frozen=True)
class DiskContents:
    """What identifies a disk image, and where its file systems are."""

    size: int
    sha256: str
    #: Where the first partition starts and the last one ends; 0 without a partition table.
    start: int
    end: int
    #: The start and size of each file system's partition.
    filesystems: dict[str, list[int]]
    #: The ``/proc/version`` of each kernel that is stored uncompressed.
    kernels: list[str]
    #: The image holds the stamp file's name, as a copy of a flashed board's disk does.
    stamped: bool


def filesystem(head: bytes) -> str | None:
    """Identify the file system that starts with ``head``. Each run of mkfs gives another id."""
    for name, offset, magic, spans in _FILESYSTEMS:
        if len(head) >= HEAD and head.startswith(magic, offset):
            parts = [head[start : start + size] for start, size in spans]
            label = f" {uuid.UUID(bytes=parts[0])}" if len(parts[0]) == 16 else ""
            return f"{name}{label} ({hashlib.sha256(b''.join(parts)).hexdigest()[:12]})"
    return None


def never_written(head: bytes) -> bool:
    """Whether this file system is still as mkfs left it: immutable, or never mounted writable."""
    kind = (filesystem(head) or "").partition(" ")[0]
    # Those are ext4's time of the last mount and its count of mounts.
    return kind in ("erofs", "squashfs") or (
        kind == "ext4" and not any(head[1068:1072] + head[1076:1078])
    )


def scan(chunks: Iterable[bytes]) -> DiskContents:
    stream = _Stream(iter(chunks))
    partitions, filesystems = [], {}
    for start, size in _partitions(stream):
        partitions.append((start, start + size))
        if found := filesystem(stream.read(start, HEAD)):
            filesystems[found] = [start, size]
    while stream.advance():
        pass
    return DiskContents(
        stream.size,
        stream.digest.hexdigest(),
        min((start for start, _ in partitions), default=0),
        max((end for _, end in partitions), default=0),
        filesystems,
        sorted(stream.kernels),
        stream.stamped,
    )


class _Stream:
    """Reads at rising offsets, and looks at every byte on the way."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._window = b""
        self.size = 0
        self.digest = hashlib.sha256()
        self.kernels: set[str] = set()
        self.stamped = False

    def advance(self, keep: int = 0) -> bool:
        chunk = next(self._chunks, b"")
        self._window = self._window[-max(keep, _BANNER_ROOM) :] + chunk
        self.size += len(chunk)
        self.digest.update(chunk)
        self.kernels.update(found.decode() for found in _BANNER.findall(self._window))
        self.stamped = self.stamped or STAMP.encode() in self._window
        return bool(chunk)

    def read(self, offset: int, size: int) -> bytes:
        """Short where the image ends."""
        while self.size < offset + size and self.advance(keep=self.size - offset):
            pass
        index = offset - (self.size - len(self._window))
        return self._window[index : index + size] if index >= 0 else b""


def _partitions(stream: _Stream) -> Iterator[tuple[int, int]]:
    """The start and size of each partition, in the order of their starts."""
    entries = _dos_entries(stream.read(0, SECTOR))
    if any(kind == _GPT for kind, _, _ in entries):
        yield from sorted(_gpt_entries(stream))
        return
    pending = sorted((start, size, kind) for kind, start, size in entries)
    extended = 0
    for _ in range(_MAX_PARTITIONS):
        if not pending:
            return
        start, size, kind = heapq.heappop(pending)
        if kind in _EXTENDED:
            extended = extended or start
            for inner, offset, length in _dos_entries(stream.read(start, SECTOR)):
                # A logical partition counts from its own table, and the next table from the first.
                base = extended if inner in _EXTENDED else start
                heapq.heappush(pending, (base + offset, length, inner))
        yield start, size


def _dos_entries(sector: bytes) -> list[tuple[int, int, int]]:
    if sector[510:] != b"\x55\xaa":
        return []
    entries = struct.iter_unpack("<4xB3xII", sector[446:510])
    return [(kind, lba * SECTOR, size * SECTOR) for kind, lba, size in entries if kind and size]


def _gpt_entries(stream: _Stream) -> Iterator[tuple[int, int]]:
    header = stream.read(SECTOR, SECTOR)
    if len(header) < SECTOR or not header.startswith(b"EFI PART"):
        return
    table, number, step = struct.unpack_from("<QII", header, 72)
    for index in range(min(number, _MAX_PARTITIONS)):
        entry = stream.read(table * SECTOR + index * step, 48)
        if len(entry) == 48 and any(entry[:16]):
            first, last = struct.unpack_from("<QQ", entry, 32)
            yield first * SECTOR, (last + 1 - first) * SECTOR
