"""The parts of a model. Every index in them was checked when the file was read."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_npu.errors import ModelError
from pytest_npu.model.macs import count_macs

_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name.lower())
    for names in (
        ("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
        ("FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128", "BOOL"),
    )
    for name in names
}


@dataclass(frozen=True, eq=False)
class Tensor:
    index: int
    name: str
    shape: tuple[int, ...]
    #: ``shape``, with -1 for each dimension that may be resized.
    shape_signature: tuple[int, ...]
    type_name: str
    #: Empty when not quantized; one for each channel along ``quantized_dimension``, or just one.
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    quantized_dimension: int
    is_variable: bool
    is_sparse: bool
    #: The stored value: a view into the model's file, empty unless the tensor is constant.
    data: memoryview = field(repr=False)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """None for the types that numpy lacks: strings, resources, packed integers."""
        return _DTYPES.get(self.type_name)

    @property
    def is_constant(self) -> bool:
        return len(self.data) > 0 and not self.is_variable

    @property
    def size(self) -> int:
        """The number of elements; an unknown dimension counts as 1."""
        return math.prod(1 if length < 0 else length for length in self.shape)

    def array(self) -> NDArray[Any]:
        """The value of a constant, read-only and not copied."""
        dtype = self.dtype
        if not self.data or self.is_sparse or dtype is None:
            raise ModelError(f"tensor {self.name!r} ({self.type_name}) holds no plain array")
        if not 0 < self.size * dtype.itemsize <= len(self.data) or min(self.shape, default=0) < 0:
            raise ModelError(
                f"tensor {self.name!r} holds {len(self.data)} bytes, "
                f"which does not fit {self.type_name} {list(self.shape)}"
            )
        return np.frombuffer(self.data, dtype, self.size).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Operator:
    subgraph: int
    index: int
    #: A builtin's name, such as ``CONV_2D``, or the code of a custom operator.
    name: str
    is_custom: bool
    #: Tensor indices; -1 stands for an optional tensor that is absent.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    #: By their names in the schema. Enumerations are its integers (``padding`` 0 is SAME).
    options: dict[str, Any]
    custom_options: bytes = field(repr=False)
    #: The subgraphs that it runs.
    calls: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """An entry point: its subgraph, and that subgraph's tensor index for each name."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class Subgraph:
    index: int
    name: str
    tensors: tuple[Tensor, ...] = field(repr=False)
    operators: tuple[Operator, ...] = field(repr=False)
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @cached_property
    def _tensor2producer(self) -> dict[int, Operator]:
        return {tensor: op for op in self.operators for tensor in op.outputs if tensor >= 0}

    @cached_property
    def _tensor2consumers(self) -> dict[int, tuple[Operator, ...]]:
        found: dict[int, list[Operator]] = {}
        for op in self.operators:
            for tensor in set(op.inputs) - {-1}:
                found.setdefault(tensor, []).append(op)
        return {tensor: tuple(ops) for tensor, ops in found.items()}

    def producer(self, tensor: int) -> Operator | None:
        """The operator that writes the tensor of that index; the last one, if several do."""
        return self._tensor2producer.get(tensor)

    def completed_by(self, op: Operator) -> tuple[int, ...]:
        """The outputs that are whole once ``op`` has run.

        Several of Vela's nodes may list one output, of which each writes a part.
        """
        return tuple(n for n in op.outputs if (last := self.producer(n)) and last.index == op.index)

    def consumers(self, tensor: int) -> tuple[Operator, ...]:
        """The operators that read the tensor of that index, each once and in order."""
        return self._tensor2consumers.get(tensor, ())

    def between(self, inputs: Iterable[int], outputs: Iterable[int]) -> list[int]:
        """Sorted indices of the operators met walking back from ``outputs`` to ``inputs``."""
        boundary = set(inputs)
        pending = list(outputs)
        met: set[int] = set()
        while pending:
            tensor = pending.pop()
            op = None if tensor in boundary else self.producer(tensor)
            if op is not None and op.index not in met:
                met.add(op.index)
                pending.extend(op.inputs)
        return sorted(met)

    def inputs_of(self, operators: Iterable[int]) -> list[int]:
        """The tensors that these operators read, and that other operators or the user write."""
        ops = [self.operators[index] for index in operators]
        written = {tensor for op in ops for tensor in op.outputs}
        read = dict.fromkeys(t for op in ops for t in op.inputs if t >= 0 and t not in written)
        given = set(self.inputs)
        return [tensor for tensor in read if self.producer(tensor) or tensor in given]

    def macs(self, op: Operator | int) -> int:
        """Multiply-accumulates in one run of an operator, at the shapes in the file."""
        return count_macs(op if isinstance(op, Operator) else self.operators[op], self.tensors)
