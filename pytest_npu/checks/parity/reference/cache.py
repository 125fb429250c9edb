"""Reference results on disk, so that a repeat, or another board, does not wait for them again."""

from __future__ import annotations

import contextlib
import io
import os
import zlib
from pathlib import Path

import numpy as np

from pytest_npu.checks.parity.values import Values
from pytest_npu.files import MIB, cache_dir, write_atomically

#: Part of every key. Raise it when the layout changes, or the way that twins are made.
VERSION = 4
MAX_BYTES = 1024 * MIB
MAX_ENTRIES = 2000

#: By run (the reference, then each twin), then by sample.
Runs = list[list[Values]]


def _path(key: str) -> Path:
    return cache_dir("references") / f"v{VERSION}-{key[:40]}.npz"


def _checksum(data: bytes) -> bytes:
    """It follows the archive, whose own checksums leave out the headers."""
    return zlib.crc32(data).to_bytes(4)


def recall(key: str) -> Runs | None:
    """An entry, unless it is absent or damaged."""
    try:
        data = _path(key).read_bytes()
    except OSError:
        return None
    data, checksum = data[:-4], data[-4:]
    if not data or checksum != _checksum(data):
        return None
    with np.load(io.BytesIO(data)) as archive:
        stacks = {int(name): archive[name] for name in archive}
    runs, samples = next(iter(stacks.values())).shape[:2]
    with contextlib.suppress(OSError):
        os.utime(_path(key))
    return [
        [{index: stack[run, n, ...] for index, stack in stacks.items()} for n in range(samples)]
        for run in range(runs)
    ]


def remember(key: str, runs: Runs) -> None:
    """Best effort: a full disk, or shapes that vary, only cost time later."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        stacks = {
            str(index): np.array([[values[index] for values in run] for run in runs])
            for index in runs[0][0]
        }
        plain = stacks and not any(stack.dtype.hasobject for stack in stacks.values())
        if plain and sum(stack.nbytes for stack in stacks.values()) <= MAX_BYTES // 8:
            data = io.BytesIO()
            np.savez(data, **stacks)  # type: ignore[arg-type]
            write_atomically(_path(key), data.getvalue() + _checksum(data.getvalue()))
            _prune(_path(key).parent)


def _prune(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.glob("*.npz")]
    entries.sort(key=lambda entry: -entry[0].st_mtime)
    total = 0
    for number, (status, path) in enumerate(entries):
        total += status.st_size
        if total > MAX_BYTES or number >= MAX_ENTRIES:
            path.unlink(missing_ok=True)
