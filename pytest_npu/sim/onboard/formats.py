"""What the host and the board agree on about compiled nodes."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Sequence

#: Real microcode starts the same way: a mark, and the hash of its format.
MICROCODE_HEADER = struct.Struct("<4sI")
MICROCODE_MARK = b"nMCd"
#: Follows the header in the stand-in converter's files, whose weights are a TFLite model.
STAND_IN_MARK = b"pytest-npu stand-in, format 1\0"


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
