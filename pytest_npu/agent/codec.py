"""Messages: a head in JSON, then the raw bytes of arrays. Reading one runs no code of its sender's.

An inference repeats the last one's head and shapes, so their JSON is made and parsed only once.
"""

from __future__ import annotations

import json
import math
import re
import struct
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, Sequence

import numpy as np

from .frames import HEADER, MARK, MAX_BODY, MESSAGE, WireError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
    Layout = tuple[Any, list[tuple[tuple[int, ...], np.dtype[Any], int]], int]

MAX_HEAD = 32 << 20
MAX_PARTS = 2_000_000
_LENGTH = struct.Struct("<I")
_START = HEADER.size + _LENGTH.size
_DTYPE = re.compile(r"[<>|](?:[biufcSU]\d{1,9}|O)")
#: The kinds of array that travel as raw bytes. Strings go one by one, as objects.
PLAIN = "biufc"
#: What reading nonsense raises.
MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
    *(RecursionError, struct.error),
)


def _check_size(text: bytes) -> None:
    # Two bytes of JSON make a list of 64, so length alone does not bound the reader's memory.
    if len(text) > MAX_HEAD or text.count(b"[") + text.count(b"{") > MAX_PARTS:
        raise ValueError(
            f"apart from tensors, a message is limited to {MAX_HEAD >> 20} MiB "
            f"and {MAX_PARTS} parts"
        )


def _describe(head: Any, specs: Sequence[tuple[np.dtype[Any], tuple[int, ...]]]) -> bytes:
    text = json.dumps([head, [(dtype.str, shape) for dtype, shape in specs]]).encode()
    text += b" " * (-len(text) % 16)  # Aligns the first array.
    _check_size(text)
    return _LENGTH.pack(len(text)) + text


_describe_again = lru_cache(64)(_describe)


def pack(channel: int, head: Any, arrays: Sequence[Array] = ()) -> bytes:
    """A whole frame. A head that will be sent again should be a tuple."""
    specs = tuple([(array.dtype, array.shape) for array in arrays])
    parts = [(_describe_again if type(head) is tuple else _describe)(head, specs)]
    parts += [array.tobytes() for array in arrays]
    size = sum(map(len, parts))
    if size > MAX_BODY:
        raise ValueError(f"{size} bytes are over the limit of {MAX_BODY >> 20} MiB for one call")
    return b"".join([HEADER.pack(MARK, MESSAGE, channel, size), *parts])


def _dtype(name: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(name):
        raise ValueError(f"{name[:20]!r} is not the type of a tensor")
    return np.dtype(name)


def _parse(text: bytes) -> Layout:
    _check_size(text)
    head, specs = json.loads(text)
    places, offset = [], _START + len(text)
    for name, shape in specs:
        dtype = _dtype(name)
        if dtype.kind not in PLAIN:
            raise ValueError(f"an array of {name!r} cannot be sent as bytes")
        if len(shape) > 32 or not all(type(n) is int and 0 <= n < 1 << 31 for n in shape):
            raise ValueError("an array has an impossible shape")
        places.append((tuple(shape), dtype, offset))
        offset += math.prod(shape) * dtype.itemsize
    return head, places, offset


_parse_again = lru_cache(64)(_parse)


def unpack(data: bytes | bytearray) -> tuple[Any, list[Array]]:
    """The head of a frame, which may be shared, and its arrays, which are views of it."""
    try:
        (length,) = _LENGTH.unpack_from(data, HEADER.size)
        parse = _parse_again if length < 2048 else _parse
        head, places, end = parse(bytes(data[_START : _START + length]))
        if end != len(data):
            raise ValueError(f"it describes {end} bytes and has {len(data)}")
        return head, [np.ndarray(shape, dtype, data, offset) for shape, dtype, offset in places]
    except MALFORMED as error:
        raise WireError(f"a message is malformed: {str(error)[:200]}") from None


def pack_value(channel: int, verb: str, value: Any) -> bytes:
    """A frame for any value that an ``Interpreter`` takes or gives."""
    arrays: list[Array] = []

    def flatten(item: Any) -> Any:
        if isinstance(item, (np.ndarray, np.number, np.bool_)):
            array = np.asarray(item)
            if array.dtype.kind in "OSU":
                return {"objects": [array.shape, flatten(array.ravel().tolist())]}
            if array.dtype.kind in PLAIN:
                arrays.append(array)
                return {"array" if isinstance(item, np.ndarray) else "scalar": len(arrays) - 1}
        if item is None or isinstance(item, (bool, int, float, str)):
            return item
        if isinstance(item, list):
            return [flatten(part) for part in item]
        if isinstance(item, (tuple, range)):
            return {"tuple": flatten(list(item))}
        if isinstance(item, dict):
            return {"dict": [[flatten(key), flatten(part)] for key, part in item.items()]}
        if isinstance(item, bytes):
            return {"bytes": flatten(np.frombuffer(item, np.uint8))}
        if isinstance(item, type) and issubclass(item, np.generic):
            return {"type": np.dtype(item).str}
        # The runtime has no use for anything else, and is left to say so in its own words.
        return {"other": None}

    return pack(channel, [verb, flatten(value)], arrays)


def items(value: object) -> list[Any]:
    """Require a list. An array would also iterate, and one of no bytes can have 2**31 rows."""
    if not isinstance(value, list):
        raise ValueError(f"expected a list, not {type(value).__name__}")
    return value


def _objects(pair: Any) -> Array:
    shape, elements = map(items, items(pair))
    array = np.empty(len(elements), object)
    for index, item in enumerate(elements):
        array[index] = item
    return array.reshape(shape)


def unpack_value(tree: Any, arrays: list[Array]) -> Any:
    """The value that ``pack_value`` was given, from the second item of the head."""
    # Each array is handed out once, or a short message could ask for any number of copies.
    unused = dict(enumerate(arrays))
    builders: dict[str, Callable[[Any], Any]] = {
        "array": lambda index: unused.pop(index).copy(),
        "scalar": lambda index: unused.pop(index)[()],
        "objects": _objects,
        "tuple": lambda parts: tuple(items(parts)),
        "dict": lambda pairs: dict(map(items, items(pairs))),
        "bytes": lambda array: np.ndarray.tobytes(array),
        "type": lambda name: _dtype(name).type,
        "other": lambda _: object(),
    }

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(part) for part in node]
        if isinstance(node, dict):
            ((tag, content),) = node.items()
            return builders[tag](build(content))
        return node

    try:
        return build(tree)
    except MALFORMED as error:
        raise WireError(f"a value is malformed: {str(error)[:200]}") from None
