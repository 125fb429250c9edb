"""What the simulated NPU does to the numbers."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from . import abi

#: Operators that only move, choose or relabel values, and so have nothing to round.
EXACT = frozenset(
    """
    ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_TO CAST CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS
    GATHER GATHER_ND MAX_POOL_2D MAXIMUM MINIMUM MIRROR_PAD PACK PAD PADV2 QUANTIZE REDUCE_MAX
    REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_V2
    SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE
    TILE TRANSPOSE UNPACK
    """.split()  # noqa: SIM905
)
_ONE_IN = 10


class Rounding:
    """Moves a tenth of a tensor's unsaturated values by one step, up or down.

    The tensor's name picks the places, so they are the same on every run, and in every model
    that is cut from the same graph.
    """

    def __init__(self, name: str, values: Any) -> None:
        groups = -(-values.size // _ONE_IN)
        draws = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * groups), "<u2")
        places = np.arange(groups) * _ONE_IN + (draws >> 1) % _ONE_IN
        inside = places < values.size
        self._places = places[inside]
        # Unsigned values step down by wrapping around.
        self._steps = np.where(draws[inside] & 1, 1, -1).astype(values.dtype)
        limits = np.iinfo(values.dtype)
        self._low, self._high = np.array([limits.min, limits.max], values.dtype)
        self.size = values.size

    def apply(self, values: Any) -> None:
        chosen = values.take(self._places)
        chosen += self._steps * ((chosen > self._low) & (chosen < self._high))
        values[self._places] = chosen


def zero_channels(tensor: abi.TfLiteTensor) -> None:
    """Make the first quarter of the channels, and at least one, read as zero."""
    values = tensor.array()
    if values.size:
        channels = (abi.read_ints(tensor.dims) or [1])[-1]
        values.reshape(-1, channels)[:, : max(1, channels // 4)] = tensor.zero_point
