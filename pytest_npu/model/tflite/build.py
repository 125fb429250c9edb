"""Building a model of one subgraph, without TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike

from pytest_npu.errors import UsageError
from pytest_npu.model.model import Model
from pytest_npu.model.tflite.objects import pack
from pytest_npu.model.tflite.reader import snake_case
from pytest_npu.text import suggest

#: Operators whose options are not named after them.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    "L2_NORMALIZATION": "L2Norm",
}
_ENUMERATIONS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "output_type": schema.TensorType,
    "mode": schema.MirrorPadMode,
}
#: The version that TensorFlow's converter gives an int8 operator; delegates may go by it.
_INT8_VERSIONS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "PAD"), 2),
    **dict.fromkeys(("CONCATENATION", "SOFTMAX", "LOGISTIC", "TANH", "RELU", "RELU6"), 2),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE", "SLICE"), 2),
    **dict.fromkeys(("STRIDED_SLICE", "SPLIT", "MAXIMUM", "MINIMUM", "DEQUANTIZE"), 2),
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "TRANSPOSE_CONV": 3,
    "FULLY_CONNECTED": 4,
}


class GraphBuilder:
    """Collects tensors and operators in the order that they run. A tensor is its index.

    The layer methods take float weights; ``model.quantize`` makes an 8-bit model of the result.
    """

    def __init__(self) -> None:
        self._graph = schema.SubGraphT()
        self._graph.name = "main"
        self._graph.tensors, self._graph.operators, self._graph.inputs = [], [], []
        self._buffers = [schema.BufferT()]
        self._codes: dict[tuple[str, bool, int], int] = {}

    def tensor(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike = 0,
        axis: int = 0,
        name: str | None = None,
    ) -> int:
        """A tensor for an operator to write. Several scales are per channel, along ``axis``."""
        tensor = schema.TensorT()
        index = len(self._graph.tensors)
        tensor.name = f"tensor_{index}" if name is None else name
        tensor.shape = [1 if length < 0 else int(length) for length in shape]
        if min(shape, default=0) < 0:
            tensor.shapeSignature = list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if scale is not None:
            scales = np.ravel(scale).astype(np.float32)
            quantization = tensor.quantization = schema.QuantizationParametersT()
            quantization.scale, quantization.quantizedDimension = scales, axis
            quantization.zeroPoint = np.broadcast_to(zero_point, scales.shape).astype(np.int64)
        self._graph.tensors.append(tensor)
        return index

    def input(self, shape: Sequence[int], dtype: DTypeLike = "float32", **details: Any) -> int:
        """The model's next input; ``details`` are those of ``tensor``."""
        index = self.tensor(shape, dtype, **details)
        self._graph.inputs.append(index)
        return index

    def constant(self, value: ArrayLike, **details: Any) -> int:
        """A constant. Python numbers and doubles become int32 or float32."""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        elif array.dtype == np.int64 and not isinstance(value, np.ndarray):
            array = array.astype(np.int32)
        index = self.tensor(array.shape, array.dtype, **details)
        self._graph.tensors[index].buffer = len(self._buffers)
        self._buffers.append(schema.BufferT())
        self._buffers[-1].data = array.tobytes()
        return index

    def shape(self, tensor: int) -> tuple[int, ...]:
        return tuple(self._graph.tensors[tensor].shape)

    def like(self, tensor: int, shape: Sequence[int] | None = None, name: str | None = None) -> int:
        """A new tensor with the type and quantization of another."""
        index = self.tensor(self.shape(tensor) if shape is None else shape, name=name)
        old, new = self._graph.tensors[tensor], self._graph.tensors[index]
        new.type, new.quantization = old.type, old.quantization
        return index

    def op(
        self,
        kind: str,
        inputs: Sequence[int],
        outputs: int | Sequence[int] | None = None,
        *,
        shape: Sequence[int] | None = None,
        name: str | None = None,
        custom: bytes | None = None,
        **options: Any,
    ) -> int:
        """Add an operator, and return its first output.

        Without ``outputs`` it writes a new tensor like its first input, but for ``shape`` and
        ``name``. ``options`` have the schema's names, and enumerations may be spelled out
        (``padding="SAME"``). ``custom`` makes it a custom operator with those options.
        """
        if custom is None and not hasattr(schema.BuiltinOperator, kind):
            raise UsageError(
                f"unknown operator {kind!r}.{suggest(kind, vars(schema.BuiltinOperator))}"
            )
        if outputs is None:
            outputs = self.like(
                inputs[0], shape, name or f"{kind.lower()}_{len(self._graph.operators)}"
            )
        op = schema.OperatorT()
        op.inputs, op.outputs = list(inputs), [outputs] if isinstance(outputs, int) else [*outputs]
        if custom is None:
            _set_options(op, kind, options)
        else:
            op.customOptions = np.frombuffer(custom, np.uint8)
        data = inputs[2:3] if kind == "TRANSPOSE_CONV" else inputs
        int8 = any(self._graph.tensors[n].type == schema.TensorType.INT8 for n in data if n >= 0)
        code = (kind, custom is not None, _INT8_VERSIONS.get(kind, 1) if int8 else 1)
        op.opcodeIndex = self._codes.setdefault(code, len(self._codes))
        self._graph.operators.append(op)
        return int(op.outputs[0]) if op.outputs else -1

    def conv(
        self,
        source: int,
        weights: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        depthwise: bool = False,
        stride: int = 1,
        dilation: int = 1,
        padding: str = "SAME",
        activation: str = "NONE",
        name: str | None = None,
    ) -> int:
        """Weights are [out, height, width, in], or [1, height, width, out] if ``depthwise``."""
        layout = np.shape(weights)
        channels = layout[3 if depthwise else 0]
        reach = [(length - 1) * dilation + 1 for length in layout[1:3]]
        extra = {"depth_multiplier": channels // self.shape(source)[3]} if depthwise else {}
        return self.op(
            "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D",
            [source, *self._weights(weights, bias, channels)],
            shape=(*self._windows(source, reach, stride, padding), channels),
            name=name,
            padding=padding,
            stride_h=stride,
            stride_w=stride,
            dilation_h_factor=dilation,
            dilation_w_factor=dilation,
            fused_activation_function=activation,
            **extra,
        )

    def dense(
        self,
        source: int,
        weights: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        activation: str = "NONE",
        name: str | None = None,
    ) -> int:
        """Weights are [out, in]; the source is read as rows of ``in`` values."""
        units, depth = np.shape(weights)
        return self.op(
            "FULLY_CONNECTED",
            [source, *self._weights(weights, bias, units)],
            shape=(math.prod(self.shape(source)) // depth, units),
            name=name,
            fused_activation_function=activation,
        )

    def pool(
        self,
        kind: str,
        source: int,
        size: int,
        *,
        stride: int | None = None,
        padding: str = "VALID",
        name: str | None = None,
    ) -> int:
        """``MAX_POOL_2D`` or ``AVERAGE_POOL_2D``; the stride is the size unless given."""
        stride = stride or size
        return self.op(
            kind,
            [source],
            shape=(*self._windows(source, (size, size), stride, padding), self.shape(source)[3]),
            name=name,
            padding=padding,
            stride_h=stride,
            stride_w=stride,
            filter_height=size,
            filter_width=size,
        )

    def reshape(self, source: int, shape: Sequence[int], name: str | None = None) -> int:
        inputs = [source, self.constant(list(shape))]
        return self.op("RESHAPE", inputs, shape=shape, name=name, new_shape=list(shape))

    def concatenate(self, sources: Sequence[int], axis: int, name: str | None = None) -> int:
        shape = list(self.shape(sources[0]))
        shape[axis] = sum(self.shape(source)[axis] for source in sources)
        return self.op("CONCATENATION", sources, shape=shape, name=name, axis=axis)

    def build(self, outputs: int | Sequence[int], name: str = "built.tflite") -> Model:
        """The model so far, with these outputs."""
        self._graph.outputs = [outputs] if isinstance(outputs, int) else list(outputs)
        root = schema.ModelT()
        root.version, root.description = 3, "Built by pytest-npu"
        root.subgraphs, root.buffers = [self._graph], self._buffers
        root.operatorCodes = [_operator_code(*code) for code in self._codes]
        return pack(root, name)

    def _weights(self, weights: ArrayLike, bias: ArrayLike | None, channels: int) -> list[int]:
        return [self.constant(weights), self.constant(np.zeros(channels) if bias is None else bias)]

    def _windows(self, source: int, reach: Sequence[int], stride: int, padding: str) -> list[int]:
        """Batch, height and width of the result of sliding a window over an image."""
        batch, *sides = self.shape(source)[:3]
        if padding == "VALID":
            sides = [side - length + 1 for side, length in zip(sides, reach, strict=True)]
        return [batch, *(-(-side // stride) for side in sides)]


def _operator_code(kind: str, is_custom: bool, version: int) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else kind)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.customCode, code.version = kind if is_custom else None, version
    return code


@cache
def _options_name(kind: str) -> str | None:
    wanted = f"{_OPTIONS.get(kind, kind)}Options".replace("_", "").lower()
    return next((name for name in vars(schema.BuiltinOptions) if name.lower() == wanted), None)


def _set_options(op: Any, kind: str, options: dict[str, Any]) -> None:
    fields = {}
    if table := _options_name(kind):
        op.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        op.builtinOptions = getattr(schema, f"{table}T")()
        fields = {snake_case(field): field for field in vars(op.builtinOptions)}
    for key, value in options.items():
        if key not in fields:
            raise UsageError(f"{kind} has no option {key!r}.{suggest(key, fields)}")
        if isinstance(value, str) and key in _ENUMERATIONS:
            value = getattr(_ENUMERATIONS[key], value)
        setattr(op.builtinOptions, fields[key], value)
