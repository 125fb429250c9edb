"""Models as the schema's mutable objects (``ModelT`` and its parts), and back to bytes."""

from __future__ import annotations

import copy
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from pytest_npu.errors import ModelError
from pytest_npu.model.model import MAX_MODEL_BYTES, Model
from pytest_npu.model.tflite.flatbuffer import Damaged
from pytest_npu.model.tflite.reader import collector_paused
from pytest_npu.text import printable

#: Kernels and NPU drivers read constants in place, and the schema promises them this.
ALIGNMENT = 16


@dataclass(frozen=True)
class _AlignedBuffer:
    """Packs like a ``BufferT``, whose generated code ignores the schema's alignment."""

    data: bytes

    def Pack(self, builder: Any) -> Any:
        if self.data:
            builder.Prep(ALIGNMENT, len(self.data))
            vector = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        if self.data:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


@contextmanager
def editing(model: Model) -> Iterator[None]:
    """Turn damage in a part of the file that loading did not read into a ``ModelError``."""
    try:
        with collector_paused():
            yield
    except ModelError:
        raise
    except (Damaged, struct.error, TypeError, ValueError, IndexError) as error:
        raise ModelError(printable(f"model {model.name} is damaged: {error}")) from error


def unpack(model: Model) -> Any:
    """The whole model as a ``ModelT``. Its arrays are read-only: replace one to change it."""
    with editing(model):
        root = schema.ModelT.InitFromPackedBuf(model.data)
    for buffer in root.buffers or ():
        if buffer.offset > 1:
            buffer.data = np.frombuffer(model.data, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    for graph, packed in zip(model.subgraphs, root.subgraphs, strict=True):
        for op, entry in zip(graph.operators, packed.operators or (), strict=True):
            inline_options(entry, op.custom_options)
    return root


def inline_options(operator: Any, options: bytes) -> None:
    """Bring in custom options kept after the flatbuffer, whose offset a new file would break."""
    if operator.largeCustomOptionsOffset > 1:
        operator.customOptions = np.frombuffer(options, np.uint8)
    operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0


def pack(root: Any, name: str | None = None) -> Model:
    """The model that a ``ModelT`` describes. A buffer's data may be any array, or bytes."""
    stored = [b"" if buffer.data is None else buffer.data for buffer in root.buffers or ()]
    size = sum(getattr(data, "nbytes", None) or len(data) for data in stored)
    if size > MAX_MODEL_BYTES:
        raise ModelError(f"a model with {size:,} bytes of constants is beyond the limit")
    root = copy.copy(root)
    root.buffers = [
        _AlignedBuffer(data.tobytes() if isinstance(data, np.ndarray) else bytes(data))
        for data in stored
    ]
    builder = flatbuffers.Builder(size + (1 << 16))
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return Model.load(builder.Output(), name)
