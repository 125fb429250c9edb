"""How to build a model of each operator, and the values that its parameters take.

The first value of each parameter is the simplest. Names and values become case ids, which users
keep in their files: a new operator disturbs none, but any change to a recipe redraws its cases.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.probe import random_weights

Shape = tuple[int, ...]
Span = tuple[float, float]

PER_CHANNEL = "int8 per-channel"
_BOTH = ("int8", "uint8")
_WEIGHTED = (PER_CHANNEL, "int8", "uint8")

#: Ranges of inputs, for zero points in the middle, off it, and at the end as after a ReLU.
_SIGNED: tuple[Span, ...] = ((-4, 4), (-2, 7), (-5, 2))
_SPANS: tuple[Span, ...] = (*_SIGNED, (0, 6))


class Draft(GraphBuilder):
    """Builds a case's float model, and records the range of each input."""

    def __init__(self, operator: str, dtype: str, random: np.random.RandomState) -> None:
        super().__init__()
        self.operator, self.dtype, self.random = operator, dtype, random
        self.spans: list[Span] = []

    def source(self, shape: Shape, spans: Sequence[Span] = _SPANS) -> int:
        self.spans.append(spans[self.random.randint(len(spans))])
        return self.input(shape, name=f"input_{len(self.spans) - 1}")

    def image(self, size: Shape, channels: int, spans: Sequence[Span] = _SPANS) -> int:
        return self.source((1, *size, channels), spans)

    def twin(self, shape: Shape) -> int:
        """An input with the range of the first, for operators that cannot rescale."""
        return self.source(shape, self.spans[:1])

    def layer(self, *shape: int, depthwise: bool = False) -> tuple[Any, Any]:
        """Weights whose size differs from channel to channel, as trained ones do, and a bias."""
        fan_in = math.prod(shape[1:3]) if depthwise else 0
        gains = self.random.uniform(0.4, 1, shape[-1 if depthwise else 0])
        weights = random_weights(self.random, *shape, fan_in=fan_in)
        weights = weights * gains if depthwise else (weights.T * gains).T
        # The bias cancels the input's mean, or a ReLU would hide whole channels from the check.
        sums = weights.sum((0, 1, 2)) if depthwise else weights.reshape(len(gains), -1).sum(1)
        return weights, self.random.uniform(0.2, 1.5, len(gains)) - sums * np.mean(self.spans[0])

    def apply(
        self, inputs: Sequence[Any], shape: Sequence[int] | None = None, **options: Any
    ) -> int:
        """The case's operator; an input that is not a tensor becomes a constant."""
        tensors = [n if isinstance(n, int) else self.constant(n) for n in inputs]
        return self.op(self.operator, tensors, shape=shape, **options)


@dataclass(frozen=True)
class Recipe:
    """How to build one operator's cases, and for which parameter values and number types."""

    #: Takes a ``Draft`` and one value of each parameter, and returns the model's outputs.
    build: Callable[..., int | list[int]]
    parameters: dict[str, tuple[Any, ...]]
    variants: tuple[str, ...]


RECIPES: dict[str, Recipe] = {}

#: Channel counts on and off the multiples of 16 that NPUs work in.
_CHANNELS = (16, 32, 3, 17, 40)
#: A square, an oblong with even sides, and a spectrogram.
_SIZES = ((9, 9), (12, 16), (25, 10))
_MAPS: dict[str, Any] = {"size": _SIZES[:2], "c": _CHANNELS[:4]}
_PADDINGS = ("SAME", "VALID")
_ACTIVATIONS = ("NONE", "RELU", "RELU6")
_WINDOWS: dict[str, Any] = {
    "size": _SIZES,
    "c": _CHANNELS,
    "k": ((3, 3), (1, 1), (5, 5), (1, 3), (4, 2)),
    "stride": (1, 2, 3),
    "dilation": (1, 2),
    "pad": _PADDINGS,
    "act": _ACTIVATIONS,
}


def _recipe(
    operators: str, variants: tuple[str, ...] = _BOTH, **parameters: tuple[Any, ...]
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        RECIPES.update(dict.fromkeys(operators.split(), Recipe(build, parameters, variants)))
        return build

    return register


@_recipe("CONV_2D", _WEIGHTED, **_WINDOWS, out=(16, 48, 8, 21))
def _conv(
    d: Draft, size: Shape, c: int, k: Shape, out: int, pad: str, act: str, **steps: Any
) -> int:
    return d.conv(d.image(size, c), *d.layer(out, *k, c), padding=pad, activation=act, **steps)


@_recipe("DEPTHWISE_CONV_2D", _WEIGHTED, **_WINDOWS, times=(1, 2))
def _depthwise(
    d: Draft, size: Shape, c: int, k: Shape, times: int, pad: str, act: str, **steps: Any
) -> int:
    image, layer = d.image(size, c), d.layer(1, *k, c * times, depthwise=True)
    return d.conv(image, *layer, depthwise=True, padding=pad, activation=act, **steps)


@_recipe(
    "TRANSPOSE_CONV",
    _WEIGHTED,
    size=((4, 4), (5, 7)),
    c=(16, 3, 17),
    k=(3, 2, 4),
    stride=(2, 1),
    pad=_PADDINGS,
    out=(16, 5),
)
def _transpose_conv(d: Draft, size: Shape, c: int, k: int, stride: int, pad: str, out: int) -> int:
    shape = [1, *(side * stride + (k - stride if pad == "VALID" else 0) for side in size), out]
    image, (weights, bias) = d.image(size, c), d.layer(out, k, k, c)
    inputs = [d.constant(shape), d.constant(weights), image, d.constant(bias)]
    return d.op(d.operator, inputs, d.tensor(shape), padding=pad, stride_h=stride, stride_w=stride)


@_recipe(
    "FULLY_CONNECTED",
    rows=(1, 4),
    c=(64, 16, 10, 250, 1024),
    out=(16, 64, 10, 35),
    act=_ACTIVATIONS,
)
def _dense(d: Draft, rows: int, c: int, out: int, act: str) -> int:
    return d.dense(d.source((rows, c)), *d.layer(out, c), activation=act)


@_recipe("BATCH_MATMUL", ("int8",), batch=(1, 3), c=(16, 21), out=(16, 7), adjoint=(0, 1))
def _matmul(d: Draft, batch: int, c: int, out: int, adjoint: int) -> int:
    left = d.source((batch, 8, c))
    right = d.source((batch, out, c) if adjoint else (batch, c, out))
    return d.apply([left, right], (batch, 8, out), adj_y=bool(adjoint))


@_recipe(
    "AVERAGE_POOL_2D MAX_POOL_2D",
    size=_SIZES,
    c=_CHANNELS,
    k=(2, 3, 7),
    stride=(2, 1, 3),
    pad=_PADDINGS,
)
def _pool(d: Draft, size: Shape, c: int, k: int, stride: int, pad: str) -> int:
    return d.pool(d.operator, d.image(size, c), k, stride=stride, padding=pad)


@_recipe("ADD SUB MUL", **_MAPS, other=("map", "channels", "constant"), act=_ACTIVATIONS[:2])
def _arithmetic(d: Draft, size: Shape, c: int, other: str, act: str) -> int:
    first = d.image(size, c, _SIGNED)
    if other == "constant":
        second = d.constant(d.random.uniform(-1, 1, c))
    else:
        second = d.image(size if other == "map" else (1, 1), c)
    return d.apply([first, second], fused_activation_function=act)


@_recipe("SQUARED_DIFFERENCE", ("int8",), **_MAPS)
@_recipe("MAXIMUM MINIMUM", **_MAPS)
def _pairwise(d: Draft, size: Shape, c: int) -> int:
    first = d.image(size, c)
    return d.apply([first, d.twin(d.shape(first))])


@_recipe("ABS", ("int8",), **_MAPS)
@_recipe("RELU RELU6 LOGISTIC TANH HARD_SWISH", **_MAPS)
@_recipe("LEAKY_RELU", **_MAPS, alpha=(0.1, 0.3))
def _activation(d: Draft, size: Shape, c: int, **options: Any) -> int:
    return d.apply([d.image(size, c, _SIGNED)], **options)


# Vela 5.2 stops with an internal error on a uint8 PRELU.
@_recipe("PRELU", ("int8",), **_MAPS)
def _prelu(d: Draft, size: Shape, c: int) -> int:
    return d.apply([d.image(size, c, _SIGNED), d.random.uniform(0.05, 0.5, (1, 1, c))])


@_recipe("SOFTMAX", rows=(1, 12), c=(16, 2, 10, 35), beta=(1.0, 2.0))
@_recipe("L2_NORMALIZATION", rows=(1, 12), c=(16, 10, 64))
def _normalization(d: Draft, rows: int, c: int, **options: Any) -> int:
    return d.apply([d.source((rows, c), _SIGNED)], **options)


@_recipe("MEAN REDUCE_MAX", **_MAPS, axes=((1, 2), (1,), (3,)), keep=(1, 0))
def _reduce(d: Draft, size: Shape, c: int, axes: Shape, keep: int) -> int:
    image = d.image(size, c)
    shape = np.zeros(d.shape(image)).sum(axes, keepdims=bool(keep)).shape
    return d.apply([image, list(axes)], shape, keep_dims=bool(keep))


@_recipe("ARG_MAX", **_MAPS)
def _arg_max(d: Draft, size: Shape, c: int) -> int:
    inputs = [d.image(size, c), d.constant(3)]
    return d.op(d.operator, inputs, d.tensor((1, *size), "int32"), output_type="INT32")


@_recipe("PAD", **_MAPS, sides=("channels", "around", "after"))
@_recipe("MIRROR_PAD", size=_SIZES[:1], c=(16, 3), sides=("around",), mode=("REFLECT", "SYMMETRIC"))
def _pad(d: Draft, size: Shape, c: int, sides: str, **options: Any) -> int:
    edge = {"channels": [0, 0], "around": [2, 2], "after": [0, 1]}[sides]
    padding = [[0, 0], edge, edge, [0, 16 - c % 16 if sides == "channels" else 0]]
    shape = np.add((1, *size, c), np.sum(padding, axis=1)).tolist()
    return d.apply([d.image(size, c), padding], shape, **options)


@_recipe(
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    **_MAPS,
    times=(2, 3),
    grid=("edge", "half", "corner"),
)
def _resize(d: Draft, size: Shape, c: int, times: int, grid: str) -> int:
    sides = [(side - 1) * times + 1 if grid == "corner" else side * times for side in size]
    options = {"align_corners": grid == "corner", "half_pixel_centers": grid == "half"}
    return d.apply([d.image(size, c), sides], (1, *sides, c), **options)


@_recipe("CONCATENATION", **_MAPS, axis=(3, 1), parts=(2, 3))
def _concatenation(d: Draft, size: Shape, c: int, axis: int, parts: int) -> int:
    first = d.image(size, c)
    return d.concatenate([first, *(d.twin(d.shape(first)) for _ in range(parts - 1))], axis)


@_recipe("SPLIT", size=_SIZES[1:2], c=(64, 16, 12), axis=(3, 2), parts=(2, 4))
def _split(d: Draft, size: Shape, c: int, axis: int, parts: int) -> list[int]:
    image = d.image(size, c)
    shape = [n // parts if at == axis else n for at, n in enumerate(d.shape(image))]
    outputs = [d.tensor(shape) for _ in range(parts)]
    d.op(d.operator, [d.constant(axis), image], outputs, num_splits=parts)
    return outputs


@_recipe("RESHAPE", **_MAPS, rank=(2, 3))
def _reshape(d: Draft, size: Shape, c: int, rank: int) -> int:
    cells = math.prod(size)
    return d.reshape(d.image(size, c), (1, cells * c) if rank == 2 else (1, cells, c))


@_recipe("TRANSPOSE", **_MAPS, order=((0, 2, 1, 3), (0, 3, 1, 2)))
def _transpose(d: Draft, size: Shape, c: int, order: Shape) -> int:
    image = d.image(size, c)
    return d.apply([image, list(order)], [d.shape(image)[axis] for axis in order])


@_recipe("SLICE", **_MAPS, axis=(3, 1))
@_recipe("STRIDED_SLICE", **_MAPS, axis=(1, 3), stride=(1, 2))
def _slice(d: Draft, size: Shape, c: int, axis: int, stride: int = 1) -> int:
    image = d.image(size, c)
    end = list(d.shape(image))
    begin, strides, shape = [0] * 4, [1] * 4, list(end)
    begin[axis], strides[axis], shape[axis] = 1, stride, len(range(1, end[axis], stride))
    return d.apply([image, begin, *([shape] if d.operator == "SLICE" else [end, strides])], shape)


@_recipe("SPACE_TO_DEPTH DEPTH_TO_SPACE", size=_SIZES[1:2], c=(16, 3), block=(2, 4))
def _blocks(d: Draft, size: Shape, c: int, block: int) -> int:
    wide, deep = (1, *size, c), (1, size[0] // block, size[1] // block, c * block * block)
    before, after = (wide, deep) if d.operator == "SPACE_TO_DEPTH" else (deep, wide)
    return d.apply([d.source(before)], after, block_size=block)


@_recipe("QUANTIZE", size=_SIZES[:1], c=(16, 3), to=_BOTH, scale=(0.05, 0.02))
def _requantize(d: Draft, size: Shape, c: int, to: str, scale: float) -> int:
    """The one model that has no float form."""
    shape, lowest = (1, *size, c), {"int8": -128, "uint8": 0}
    source = d.input(shape, d.dtype, scale=0.03, zero_point=lowest[d.dtype] + 100)
    return d.op(d.operator, [source], d.tensor(shape, to, scale=scale, zero_point=lowest[to] + 140))
