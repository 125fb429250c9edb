"""Quantizing a float model from ``GraphBuilder`` to 8 bits, by TFLite's rules for each operator.

The model runs in this process to find each tensor's range, so this is for our own models only.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

from pytest_npu.model.graph import Operator, Tensor
from pytest_npu.model.model import Model
from pytest_npu.model.tflite.build import GraphBuilder

#: A scale, and a zero point counted from the type's lowest value.
Grid = tuple[float, int]

#: Input positions of the data, weights and bias, and the weights' axis of output channels.
_WEIGHTED = {
    "CONV_2D": (0, 1, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 2, 3),
    "FULLY_CONNECTED": (0, 1, 2, 0),
    "TRANSPOSE_CONV": (2, 1, 3, 0),
}
_FIXED: dict[str, Grid] = {
    "SOFTMAX": (1 / 256, 0),
    "LOGISTIC": (1 / 256, 0),
    "TANH": (1 / 128, 128),
    "L2_NORMALIZATION": (1 / 128, 128),
    "LOG_SOFTMAX": (16 / 256, 255),
}
#: Operators that cannot rescale: all their inputs and outputs share one grid.
_SAME_GRID = {
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "MAXIMUM", "MINIMUM"),
    *("RESHAPE", "SQUEEZE", "TRANSPOSE", "PAD", "MIRROR_PAD", "SLICE", "STRIDED_SLICE", "GATHER"),
    *("CONCATENATION", "PACK", "SPLIT", "UNPACK", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}


def quantize(
    model: Model,
    samples: Iterable[Sequence[NDArray[Any]]],
    dtype: str = "int8",
    *,
    per_channel: bool = True,
    float_io: bool = False,
) -> Model:
    """Quantize to ``int8`` or ``uint8`` for the ranges met on ``samples``, each a list of inputs.

    ``per_channel`` applies to the weights of int8 convolutions. ``float_io`` keeps float inputs
    and outputs, behind QUANTIZE and DEQUANTIZE.
    """
    writer = _Writer(model, _ranges(model, samples), dtype, per_channel and dtype == "int8")
    return writer.write(float_io)


def _ranges(model: Model, samples: Iterable[Sequence[NDArray[Any]]]) -> NDArray[np.float64]:
    """The lowest and highest value of each tensor; zero is always within them."""
    graph = model.subgraphs[0]
    interpreter = Interpreter(
        model_content=model.data,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    ranges = np.zeros((len(graph.tensors), 2))
    for sample in samples:
        for index, value in zip(graph.inputs, sample, strict=True):
            interpreter.set_tensor(index, np.asarray(value, graph.tensors[index].dtype))
        interpreter.invoke()
        for index, (low, high) in enumerate(ranges):
            value = interpreter.get_tensor(index)
            ranges[index] = min(low, value.min()), max(high, value.max())
    return ranges


def _grid(low: float, high: float) -> Grid:
    # Three digits keep the file the same on hosts whose float arithmetic differs in the last bit.
    scale = float(f"{max(high - low, 1e-3) / 255:.3g}")
    return scale, min(round(-low / scale), 255)


class _Writer:
    def __init__(
        self, model: Model, ranges: NDArray[np.float64], dtype: str, per_channel: bool
    ) -> None:
        self._model, self._graph = model, model.subgraphs[0]
        self._ranges, self._dtype, self._per_channel = ranges, dtype, per_channel
        self._lowest = int(np.iinfo(dtype).min)
        self._builder = GraphBuilder()
        self._old2new: dict[int, int] = {-1: -1}
        self._old2grid: dict[int, Grid] = {}

    def write(self, float_io: bool) -> Model:
        builder, tensors = self._builder, self._graph.tensors
        for tensor in (tensors[index] for index in self._graph.inputs):
            grid = self._old2grid[tensor.index] = _grid(*self._ranges[tensor.index])
            if float_io:
                outer = builder.input(tensor.shape, name=tensor.name)
                inner = builder.tensor(tensor.shape, **self._details(grid, f"{tensor.name}_q"))
                new = builder.op("QUANTIZE", [outer], inner)
            else:
                new = builder.input(tensor.shape, **self._details(grid, tensor.name))
            self._old2new[tensor.index] = new
        for op in self._graph.operators:
            self._operator(op, float_io)
        outputs = []
        for tensor in (tensors[index] for index in self._graph.outputs):
            new = self._old2new[tensor.index]
            if float_io and tensor.index in self._old2grid:
                new = builder.op(
                    "DEQUANTIZE", [new], builder.tensor(tensor.shape, name=tensor.name)
                )
            outputs.append(new)
        return builder.build(outputs, self._model.name)

    def _details(self, grid: Grid, name: str) -> dict[str, Any]:
        scale, zero = grid
        return {
            "dtype": self._dtype,
            "scale": scale,
            "zero_point": zero + self._lowest,
            "name": name,
        }

    def _operator(self, op: Operator, float_io: bool) -> None:
        tensors = self._graph.tensors
        shared = None
        if op.name in _SAME_GRID:
            floats = [n for n in op.inputs if tensors[n].type_name == "FLOAT32"]
            grids = {self._old2grid.get(index) for index in floats}
            spans = self._ranges[floats]
            shared = (len(grids) == 1 and grids.pop()) or _grid(spans.min(), spans.max())
        known = self._weights(op) if op.name in _WEIGHTED else {}
        inputs = [known[n] if n in known else self._input(n, shared) for n in op.inputs]
        for tensor in (tensors[index] for index in op.outputs):
            details: dict[str, Any] = {"dtype": tensor.dtype, "name": tensor.name}
            if tensor.type_name == "FLOAT32":
                grid = _FIXED.get(op.name) or shared or _grid(*self._ranges[tensor.index])
                self._old2grid[tensor.index] = grid
                hidden = float_io and tensor.index in self._graph.outputs
                details = self._details(grid, f"{tensor.name}_q" if hidden else tensor.name)
            self._old2new[tensor.index] = self._builder.tensor(tensor.shape, **details)
        self._builder.op(op.name, inputs, [self._old2new[n] for n in op.outputs], **op.options)

    def _input(self, index: int, grid: Grid | None) -> int:
        tensor = self._graph.tensors[index]
        if index >= 0 and tensor.is_constant:
            if tensor.type_name != "FLOAT32":
                return self._builder.constant(tensor.array(), name=tensor.name)
            return self._constant(tensor, grid or _grid(*self._ranges[index]))
        if grid is None or grid == self._old2grid.get(index, grid):
            return self._old2new[index]
        details = self._details(grid, f"{tensor.name}_requantized_{len(self._old2new)}")
        rescaled = self._builder.tensor(tensor.shape, **details)
        return self._builder.op("QUANTIZE", [self._old2new[index]], rescaled)

    def _constant(self, tensor: Tensor, grid: Grid) -> int:
        steps = np.clip(np.round(tensor.array() / grid[0]) + grid[1], 0, 255) + self._lowest
        details = self._details(grid, tensor.name)
        return self._builder.constant(steps.astype(details.pop("dtype")), **details)

    def _weights(self, op: Operator) -> dict[int, int]:
        """The new tensors for an operator's weights and bias, by their old index."""
        data, weights_at, bias_at, axis = _WEIGHTED[op.name]
        weights = self._graph.tensors[op.inputs[weights_at]]
        scales: Any
        if self._dtype == "uint8":
            grid = _grid(*self._ranges[weights.index])
            scales, new = grid[0], self._constant(weights, grid)
        else:
            values = weights.array()
            # Runtimes before 2.16 have no per-channel dense layer.
            split = self._per_channel and op.name != "FULLY_CONNECTED"
            others = tuple(n for n in range(values.ndim) if n != axis or not split)
            scales = np.maximum(np.abs(values).max(others, keepdims=True), 1e-6) / 127
            new = self._builder.constant(
                np.round(values / scales).astype(np.int8),
                scale=scales,
                axis=axis if split else 0,
                name=weights.name,
            )
        found = {weights.index: new}
        for bias in (self._graph.tensors[n] for n in op.inputs[bias_at:] if n >= 0):
            scale = np.ravel(scales) * self._old2grid[op.inputs[data]][0]
            steps = np.round(bias.array() / scale).astype(np.int32)
            found[bias.index] = self._builder.constant(steps, scale=scale, name=bias.name)
        return found
