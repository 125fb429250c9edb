"""What the host and the board agree on about compiled nodes and faults."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

#: Real microcode starts the same way: a mark, and the hash of its format.
MICROCODE_HEADER = struct.Struct("<4sI")
MICROCODE_MARK = b"nMCd"
#: Follows the header in the stand-in converter's files, whose weights are a TFLite model.
STAND_IN_MARK = b"pytest-npu stand-in, format 1\0"
#: The faults that are written ``NAME:STRENGTH:LAYER``.
GRADED = ("bias", "scale", "dead-channels", "border", "wrap", "saturated", "one-in", "dead-after")


class GradedFault(NamedTuple):
    """A fault that spoils results. ``layer`` is an operator type, a tensor's name, or empty."""

    text: str
    name: str
    strength: float
    layer: str


def graded_faults(faults: Mapping[str, Sequence[str]]) -> list[GradedFault]:
    found = [GradedFault(f"bad-op:{it}", "bad-op", 0, it) for it in faults.get("bad-op", ())]
    for name in GRADED:
        for value in faults.get(name, ()):
            strength, _, layer = value.partition(":")
            found.append(GradedFault(f"{name}:{value}", name, float(strength), layer))
    return found


def program_name(command_stream: bytes, weights: bytes, node: int, tensors: Sequence[str]) -> str:
    """Names what one of Vela's nodes stands for. ``tensors`` are the names that it lists."""
    return hashlib.sha256(
        command_stream + weights + json.dumps([node, tensors]).encode()
    ).hexdigest()


def pack_program(inputs: Sequence[int], outputs: Sequence[int], model: bytes) -> bytes:
    """A model of source operators, after the converted file's tensors that it reads and writes."""
    return json.dumps([inputs, outputs]).encode() + b"\n" + model


def unpack_program(data: bytes) -> tuple[list[int], list[int], bytes]:
    header, _, model = data.partition(b"\n")
    inputs, outputs = json.loads(header)
    return inputs, outputs, model
