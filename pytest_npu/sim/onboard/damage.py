"""What each fault that is aimed at a layer does to that layer's result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class LayerRun(NamedTuple):
    """One run of a layer. The arrays have their tensors' shapes; ``values`` is changed in place."""

    values: Any
    zero_point: int
    #: The first input that is not a constant, and its zero point.
    input: Any
    input_zero_point: int
    #: Counts the layer's runs under the present faults, from 1.
    number: int


def _store(values: Any, wanted: Any) -> None:
    if values.dtype.kind in "iu":
        limits = np.iinfo(values.dtype)
        wanted = np.clip(np.rint(wanted), limits.min, limits.max)
    values[...] = wanted


def unsaturated(values: Any) -> Any:
    limits = np.iinfo(values.dtype)
    return (values > limits.min) & (values < limits.max)


def _bad_op(result: LayerRun, _: float) -> None:
    result.values[..., : max(1, result.values.shape[-1] // 4)] = result.zero_point


def _bias(result: LayerRun, steps: float) -> None:
    values = result.values
    if values.dtype.kind == "f":
        values += steps * np.ptp(values) / 255
    else:
        # Most saturated values were far out of range, where a bias does not show.
        _store(values, values + np.float32(steps) * unsaturated(values))


def _scale(result: LayerRun, percent: float) -> None:
    zero = np.float32(result.zero_point)
    _store(result.values, (result.values - zero) * (1 + percent / 100) + zero)


def _dead_channels(result: LayerRun, channels: float) -> None:
    result.values[..., -int(channels) :] = result.zero_point


def _border(result: LayerRun, rows: float) -> None:
    values = result.values
    if values.ndim >= 3:
        last = max(0, values.shape[1] - int(rows) - 1)
        values[:, last + 1 :] = values[:, last : last + 1]


def _wrap(result: LayerRun, steps: float) -> None:
    values = result.values
    if values.dtype.kind in "iu":
        limits = np.iinfo(values.dtype)
        first = max(limits.min, limits.max - int(steps) + 1)
        over = values >= first
        values[over] = values[over].astype(np.int64) - first + limits.min


def _saturated(result: LayerRun, percent: float) -> None:
    given = result.input
    if given.dtype.kind in "iu":
        # After a ReLU the lowest value is a plain zero.
        count = np.count_nonzero(~unsaturated(given) & (given != result.input_zero_point))
        if 100 * count >= percent * given.size:
            _bad_op(result, 0)


def _one_in(result: LayerRun, period: float) -> None:
    if result.number % period == 0:
        result.values[...] = np.roll(result.values, 1)


def _dead_after(result: LayerRun, runs: float) -> None:
    if result.number > runs:
        result.values.fill(result.zero_point)


#: Each takes the fault's strength.
DAMAGE: dict[str, Callable[[LayerRun, float], None]] = {
    "bad-op": _bad_op,
    "bias": _bias,
    "scale": _scale,
    "dead-channels": _dead_channels,
    "border": _border,
    "wrap": _wrap,
    "saturated": _saturated,
    "one-in": _one_in,
    "dead-after": _dead_after,
}
