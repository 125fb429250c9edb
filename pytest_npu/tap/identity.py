"""Knowing a model by what the runtime shows a delegate, since a program may load it from memory."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from pytest_npu.model import Model, Subgraph


class Fingerprint(NamedTuple):
    """What ``identify`` in ``tap.c`` computes for one subgraph."""

    #: A checksum of the operators, their wiring, the quantization and the constants.
    content: int
    #: A checksum of the shape that the first operator reads, which a program may have resized.
    shapes: int


def fingerprint(model: Model) -> tuple[Fingerprint, ...]:
    """The fingerprint of each subgraph, in the file's order."""
    return tuple(map(_of_subgraph, model.subgraphs))


def _of_subgraph(graph: Subgraph) -> Fingerprint:
    # Importing the schema is slow.
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    content = shapes = 0
    for op in graph.operators:
        name = "CUSTOM" if op.is_custom else op.name
        code = int(getattr(BuiltinOperator, name, name.removeprefix("BUILTIN_")))
        content = zlib.crc32(struct.pack("<i", code), content)
        for indices in (op.inputs, op.outputs):
            content = zlib.crc32(_list(indices), content)
            for tensor in (graph.tensors[index] for index in indices if index >= 0):
                # The runtime shows a scale here only if it is the whole tensor's.
                whole = len(tensor.scales) == 1
                scale, zero = (tensor.scales[0], tensor.zero_points[0]) if whole else (0, 0)
                content = zlib.crc32(struct.pack("<fI", scale, zero & 0xFFFFFFFF), content)
                if tensor.is_constant:
                    content = zlib.crc32(tensor.data, content)
                elif op.index == 0 and not shapes:
                    shapes = zlib.crc32(_list(tensor.shape))
        if op.is_custom:
            content = zlib.crc32(op.custom_options, content)
    return Fingerprint(content, shapes)


def _list(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values) + 1}i", len(values), *values)
