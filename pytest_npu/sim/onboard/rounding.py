"""How a healthy simulated NPU's integer results differ from the CPU's."""

from __future__ import annotations

import hashlib
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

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


class Noise(NamedTuple):
    """Which of a tensor's unsaturated values are one step off."""

    percent: float
    only_up: bool = False
    #: The places change with the values, as real rounding does. Otherwise they are fixed.
    moving: bool = False


#: docs/simulated-boards.md compares this with a real engine.
DEFAULT_NOISE = Noise(0.3, moving=True)


class Rounding:
    """Applies noise to one tensor.

    The tensor's name and values pick the places, so they are the same on every run, and in every
    model that is cut from the same graph.
    """

    def __init__(self, noise: Noise, name: str, values: Any) -> None:
        # One value is picked from each group. The last group may reach past the tensor's end.
        groups = max(1, math.ceil(values.size * noise.percent / 100))
        starts = (np.arange(groups + 1) * (100 / noise.percent)).astype(np.intp)
        draws = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * groups), "<u2")
        self._places = starts[:-1] + (draws >> 1) % np.maximum(np.diff(starts), 1)
        self._span = int(starts[-1]) if noise.moving else 0
        # Unsigned values step down by wrapping around.
        self._steps = np.where((draws & 1) | noise.only_up, 1, -1).astype(values.dtype)
        self._other_steps = -self._steps
        limits = np.iinfo(values.dtype)
        self._low, self._high = np.array([limits.min, limits.max], values.dtype)
        self.size = values.size

    def apply(self, values: Any) -> None:
        places, steps = self._places, self._steps
        if self._span:
            mark = zlib.crc32(values)
            places = (places + (mark >> 1)) % self._span
            steps = self._other_steps if mark & 1 else steps
        inside = places < self.size
        places = places[inside]
        chosen = values.take(places)
        chosen += steps[inside] * ((chosen > self._low) & (chosen < self._high))
        values[places] = chosen
