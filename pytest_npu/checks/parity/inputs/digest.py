"""Telling whether two runs were given the same data, whatever their models made of it."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.labels import BoxLabel, MaskLabel
from pytest_npu.checks.parity.inputs.files import StoredArray


def digest(value: Any) -> bytes:
    """Of a sample or a label as a user gave it."""
    found = hashlib.sha256()
    for part in _parts(value):
        found.update(len(part).to_bytes(8) + part)
    return found.digest()


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, StoredArray):
        value = value.whole()
    elif isinstance(value, BoxLabel):  # The order of a file's lines means nothing.
        value = np.array(sorted(value.rows.round(6).tolist()))
    elif isinstance(value, MaskLabel):
        value = value.pixels
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        yield from sorted(map(digest, items))
    elif isinstance(value, list | tuple):
        yield from map(digest, value)
    elif (array := np.asarray(value)).dtype.hasobject:
        try:
            yield pickle.dumps(array.tolist(), 4)
        except Exception:  # Any object may be a label, and refuse in any way.
            yield type(value).__name__.encode()
    else:
        # A class is the same whether it came from text or from an array of bytes.
        array = array.astype(float) if array.size == 1 and array.dtype.kind in "biuf" else array
        yield repr((array.dtype.str, array.squeeze().shape)).encode()
        yield array.tobytes()
