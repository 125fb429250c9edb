"""Reference results on disk, so that a repeat, or another board, does not wait for them again."""

from __future__ import annotations

import contextlib
import io

import numpy as np

from pytest_npu.cache import HostCache
from pytest_npu.checks.parity.values import Values
from pytest_npu.files import MIB

#: Part of every key. Raise it when the layout changes, or the way that twins are made.
VERSION = 5
_CACHE = HostCache("references", 1024 * MIB)

#: By run (the reference, then each twin), then by sample.
Runs = list[list[Values]]


def recall(key: str) -> Runs | None:
    """An entry, unless it is absent or damaged."""
    entry = _CACHE.get(f"{VERSION} {key}")
    if entry is None:
        return None
    with np.load(io.BytesIO(entry.data)) as archive:
        stacks = {int(name): archive[name] for name in archive}
    runs, samples = next(iter(stacks.values())).shape[:2]
    return [
        [{index: stack[run, n, ...] for index, stack in stacks.items()} for n in range(samples)]
        for run in range(runs)
    ]


def remember(key: str, runs: Runs) -> None:
    """Store the runs, unless they are large or their shapes vary."""
    with contextlib.suppress(ValueError, IndexError):
        stacks = {
            str(index): np.array([[values[index] for values in run] for run in runs])
            for index in runs[0][0]
        }
        plain = stacks and not any(stack.dtype.hasobject for stack in stacks.values())
        if plain and sum(stack.nbytes for stack in stacks.values()) <= _CACHE.max_bytes // 8:
            data = io.BytesIO()
            np.savez(data, **stacks)  # type: ignore[arg-type]
            _CACHE.put(f"{VERSION} {key}", data.getvalue(), "runs.npz")
