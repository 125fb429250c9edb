"""The host's cache of results that are slow to make. Processes share it.

A cache only saves time, so nothing here raises: a damaged entry is a miss, and a write that fails
is a warning in the log.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pytest_npu.files import cache_dir, write_atomically

MAX_ENTRIES = 2000


class CacheEntry(NamedTuple):
    """The bytes that were stored, the note that came with them, and their file."""

    data: bytes
    note: str
    path: Path


@dataclass(frozen=True)
class HostCache:
    """One folder of the cache. Beyond ``max_bytes``, the least recently used entries go."""

    name: str
    max_bytes: int

    def get(self, key: str) -> CacheEntry | None:
        with suppress(OSError, ValueError, TypeError):
            folder = cache_dir(self.name) / _digest(key)
            file, note, checksum = json.loads((folder / "entry.json").read_bytes())
            data = (folder / file).read_bytes()
            if checksum == _checksum(data, note):
                with suppress(OSError):
                    os.utime(folder)
                return CacheEntry(data, note, folder / file)
        return None

    def put(self, key: str, data: bytes, file: str = "data", note: str = "") -> Path | None:
        """Store ``data`` in a file of that name. Return its path, if it could be written."""
        try:
            folder = cache_dir(self.name) / _digest(key)
            write_atomically(folder / file, data)
            entry = json.dumps([file, note, _checksum(data, note)])
            write_atomically(folder / "entry.json", entry.encode())
            self._prune(keep=folder)
        except OSError as error:
            message = "%s/%s is not cached: %s. PYTEST_NPU_CACHE moves the cache."
            logging.getLogger(__name__).warning(message, self.name, file, error)
            return None
        return folder / file

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Hold this while making an entry, so that other processes wait for it."""
        with ExitStack() as stack:
            with suppress(OSError):
                # Lock files are never removed, so keys share a bounded set of them.
                stack.enter_context(
                    FileLock(cache_dir("locks") / f"{self.name}-{_digest(key)[:2]}")
                )
            yield

    def _prune(self, keep: Path) -> None:
        entries = []
        for entry in keep.parent.iterdir():
            with suppress(OSError):
                files = list(entry.iterdir()) if entry.is_dir() else [entry]
                size = sum(file.stat().st_size for file in files)
                entries.append((entry.stat().st_mtime, size, entry, files))
        total = 0
        for number, (_, size, entry, files) in enumerate(sorted(entries, reverse=True)):
            total += size
            if (total > self.max_bytes or number >= MAX_ENTRIES) and entry != keep:
                with suppress(OSError):
                    for file in files:
                        file.unlink()
                    entry.rmdir()


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:20]


def _checksum(data: bytes, note: str) -> int:
    return zlib.crc32(data, zlib.crc32(ascii(note).encode()))
