"""Other arithmetic that a healthy NPU may have. Each function reworks a CPU kernel's result."""

from __future__ import annotations

import ctypes as c
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import abi

if TYPE_CHECKING:  # Python 3.8 cannot evaluate these.
    Tensors = Sequence[abi.TfLiteTensor]
    #: Takes an operator's inputs, its output, and its options' address (``builtin_op_data.h``).
    Variant = Callable[[Tensors, abi.TfLiteTensor, int], None]

#: The range of each ``TfLiteFusedActivation`` that clamps.
_CLAMPS = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}
_NO_CLAMP = (-np.inf, np.inf)


def _options(address: int, count: int) -> list[int]:
    return list((c.c_int * count).from_address(address))


def _real(tensor: abi.TfLiteTensor) -> Any:
    return (tensor.shaped().astype(np.float64) - tensor.zero_point) * tensor.scale


def _taps(
    image: Any,
    output: abi.TfLiteTensor,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int] = (1, 1),
) -> Iterator[Any]:
    """For each place in the window, what it reads for every output pixel. Pairs are (y, x)."""
    sizes, pads, slices = output.shaped().shape[1:3], [], []
    for have, size, taps, stride, gap in zip(image.shape[1:3], sizes, window, strides, dilations):
        reach = (size - 1) * stride + 1
        lack = max(0, reach + (taps - 1) * gap - have)
        pads.append((lack // 2, lack - lack // 2))
        slices.append([slice(n * gap, n * gap + reach, stride) for n in range(taps)])
    padded = np.pad(image, [(0, 0), *pads, (0, 0)])
    return (padded[:, rows, columns] for rows, columns in itertools.product(*slices))


def _round_down(output: abi.TfLiteTensor, real: Any, activation: int = 0) -> None:
    limits = np.iinfo(output.array().dtype)
    low, high = np.rint(np.array(_CLAMPS.get(activation, _NO_CLAMP)) / output.scale)
    # A whole number must not fall a step by the error of floating point.
    steps = np.clip(np.floor(real / output.scale + 1e-6), low, high)
    output.array()[:] = np.clip(steps + output.zero_point, limits.min, limits.max).ravel()


def _add(inputs: Tensors, output: abi.TfLiteTensor, options: int) -> None:
    _round_down(output, _real(inputs[0]) + _real(inputs[1]), *_options(options, 1))


def _average_pool(inputs: Tensors, output: abi.TfLiteTensor, options: int) -> None:
    _, stride_x, stride_y, width, height, activation = _options(options, 6)
    image = _real(inputs[0])
    total, count = (
        sum(_taps(each, output, (height, width), (stride_y, stride_x)))
        for each in (image, np.ones_like(image[..., :1]))
    )
    _round_down(output, total / count, activation)


def _mean(inputs: Tensors, output: abi.TfLiteTensor, options: int) -> None:
    values = _real(inputs[0])
    _round_down(output, values.mean(tuple({int(n) % values.ndim for n in inputs[1].array()})))


def _softmax(inputs: Tensors, output: abi.TfLiteTensor, options: int) -> None:
    """The powers come from a table of 16-bit numbers, and the division rounds down."""
    values = inputs[0].shaped().astype(np.int32)
    if inputs[0].type != abi.INT16:
        beta = c.c_float.from_address(options).value
        table = np.rint(65535 * np.exp(-beta * inputs[0].scale * np.arange(256)))
        powers = table[values.max(-1, keepdims=True) - values]
        _round_down(output, powers / powers.sum(-1, keepdims=True))


def to_fp16(values: Any) -> Any:
    return values.astype(np.float16).astype(np.float32)


def _accumulate(
    products: Iterator[Any], inputs: Tensors, output: abi.TfLiteTensor, activation: int
) -> None:
    """Start from the bias, and round the sum to fp16's 11 bits after each product."""
    total = inputs[2].array() if inputs[2:] else np.float32(0)
    for product in products:
        product += total
        # Veltkamp's splitting, which is several times as fast as a cast.
        total = product * np.float32(2**13 + 1)
        total -= total - product
    output.array()[:] = np.clip(total, *_CLAMPS.get(activation, _NO_CLAMP)).ravel()


def _convolution(inputs: Tensors, output: abi.TfLiteTensor, options: int) -> None:
    _, stride_x, stride_y, activation, gap_x, gap_y = _options(options, 6)
    image, weights = inputs[0].shaped(), inputs[1].shaped()
    filters, height, width, depth = weights.shape
    groups = image.shape[-1] // depth
    taps = _taps(image, output, (height, width), (stride_y, stride_x), (gap_y, gap_x))
    by_tap = weights.reshape(groups, filters // groups, -1, depth).transpose(2, 3, 0, 1)
    products = (
        (tap[..., n::depth, None] * row).reshape(-1, filters)
        for tap, rows in zip(taps, by_tap)
        for n, row in enumerate(rows)
    )
    _accumulate(products, inputs, output, activation)


def _depthwise(inputs: Tensors, output: abi.TfLiteTensor, options: int) -> None:
    _, stride_x, stride_y, _, activation, gap_x, gap_y = _options(options, 7)
    image, weights = inputs[0].shaped(), inputs[1].shaped()
    _, height, width, filters = weights.shape
    image = image.repeat(filters // image.shape[-1], -1)
    taps = _taps(image, output, (height, width), (stride_y, stride_x), (gap_y, gap_x))
    products = (tap * row for tap, row in zip(taps, weights.reshape(-1, filters)))
    _accumulate(products, inputs, output, activation)


def _dense(inputs: Tensors, output: abi.TfLiteTensor, options: int) -> None:
    weights = inputs[1].shaped()
    columns = inputs[0].array().reshape(-1, weights.shape[1]).T
    _accumulate(map(np.outer, columns, weights.T), inputs, output, *_options(options, 1))


#: For quantized operators, by the name of the setting.
VARIANTS: dict[str, dict[str, Variant]] = {
    "round-down": {"ADD": _add, "AVERAGE_POOL_2D": _average_pool, "MEAN": _mean},
    "softmax-table": {"SOFTMAX": _softmax},
}
FP16_ACCUMULATOR: dict[str, Variant] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _dense,
}
