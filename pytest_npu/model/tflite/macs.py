"""Multiply-accumulate counts, in Python integers: real models overflow 32 bits.

An operator has MACs when it sums products: convolutions, matrix products and recurrent cells.
Element-wise operators, MUL among them, count as none, which is how vendors count too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_npu.model.graph import Operator, Tensor


@dataclass(frozen=True)
class _Shapes:
    """An operator's shapes. An absent tensor has no elements, so a damaged graph counts 0."""

    op: Operator
    tensors: Sequence[Tensor]

    def _of(self, indices: tuple[int, ...], position: int) -> tuple[int, ...]:
        if position >= len(indices) or indices[position] < 0:
            return (0,)
        return tuple(1 if n < 0 else n for n in self.tensors[indices[position]].shape)

    def size(self, *positions: int) -> int:
        """Elements in these inputs together."""
        return sum(math.prod(self._of(self.op.inputs, position)) for position in positions)

    def dim(self, position: int, axis: int) -> int:
        shape = self._of(self.op.inputs, position)
        return shape[axis] if -len(shape) <= axis < len(shape) else 0

    def per(self, position: int, axis: int) -> int:
        """Elements of an input for each index along ``axis``."""
        return self.size(position) // max(self.dim(position, axis), 1)

    @property
    def output(self) -> int:
        return math.prod(self._of(self.op.outputs, 0))


def _recurrent(*weights: int) -> Callable[[_Shapes], int]:
    """Each step of each sequence uses every weight once."""
    return lambda s: s.per(0, -1) * s.size(*weights)


def _lstm(s: _Shapes) -> int:
    # The basic kernel has five inputs, and keeps all gates in one matrix.
    weights = (2,) if len(s.op.inputs) == 5 else (*range(1, 12), 16)
    return _recurrent(*weights)(s)


def _dot_general(s: _Shapes) -> int:
    axes = s.op.options.get("lhs_contracting_dimensions") or ()
    return s.output * math.prod(s.dim(0, axis) for axis in set(axes))


_BUILTIN: dict[str, Callable[[_Shapes], int]] = {
    "CONV_2D": lambda s: s.output * s.per(1, 0),
    "DEPTHWISE_CONV_2D": lambda s: s.output * s.per(1, -1),
    "CONV_3D": lambda s: s.output * s.per(1, -1),
    "FULLY_CONNECTED": lambda s: s.per(1, 0) and s.size(0) // s.per(1, 0) * s.size(1),
    "TRANSPOSE_CONV": lambda s: s.size(2) * s.per(1, -1),
    "CONV_3D_TRANSPOSE": lambda s: s.size(2) * s.per(1, -1),
    "BATCH_MATMUL": lambda s: s.output * s.dim(0, -2 if s.op.options.get("adj_x") else -1),
    "SVDF": _recurrent(1, 2),
    "RNN": _recurrent(1, 2),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _recurrent(1, 2),
    "BIDIRECTIONAL_SEQUENCE_RNN": _recurrent(1, 2, 5, 6, 10, 11),
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": _recurrent(
        *range(1, 12), 16, *range(18, 29), 33, *range(40, 48)
    ),
    "STABLEHLO_DOT_GENERAL": _dot_general,
    "STABLEHLO_CONVOLUTION": lambda s: (
        s.output * s.per(1, s.op.options.get("kernel_output_feature_dimension", -1))
    ),
}
_CUSTOM: dict[str, Callable[[_Shapes], int]] = {
    "Convolution2DTransposeBias": lambda s: s.size(0) * s.per(1, -1),
}


def count_macs(op: Operator, tensors: Sequence[Tensor]) -> int:
    formula = (_CUSTOM if op.is_custom else _BUILTIN).get(op.name)
    return formula(_Shapes(op, tensors)) if formula else 0
