"""Running sizes of differences. Memory does not grow with the number of samples."""

from __future__ import annotations

import math

import numpy as np

from pytest_npu.checks.parity.values import Array

#: Larger tensors are judged by channel only, since each further axis costs a pass over them.
_ALL_AXES_UP_TO = 1 << 18


class Deviation:
    """Sums of squares: in all, by sample, and by slice along each axis."""

    def __init__(self) -> None:
        self.samples = 0
        self.values = 0
        self.squares = 0.0
        #: The largest RMS of one sample, and the largest single difference.
        self.worst = 0.0
        self.peak = 0.0
        self._axis2squares: dict[int, Array] = {}

    def add(self, difference: Array) -> float:
        """Count one sample, and return its RMS."""
        if not difference.size:
            return 0.0
        squares = np.square(np.atleast_1d(difference))
        sums = _by_slice(squares)
        if self.samples:
            # An axis whose length changes from sample to sample has no slices to follow.
            sums = {
                axis: total + sums[axis]
                for axis, total in self._axis2squares.items()
                if axis in sums and sums[axis].shape == total.shape
            }
        self._axis2squares = sums
        total = float(squares.sum())
        rms = math.sqrt(total / squares.size)
        self.samples += 1
        self.values += squares.size
        self.squares += total
        self.worst = max(self.worst, rms)
        self.peak = max(self.peak, math.sqrt(squares.max()))
        return rms

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.values, 1))

    def slices(self) -> dict[int, Array]:
        """The RMS of each slice, by axis counted from the end."""
        return {
            axis: np.sqrt(total * (len(total) / self.values))
            for axis, total in self._axis2squares.items()
        }


def _by_slice(squares: Array) -> dict[int, Array]:
    axes = [axis for axis in range(-squares.ndim, 0) if squares.shape[axis] > 1]
    if squares.size > _ALL_AXES_UP_TO and squares.ndim > 3:
        axes = axes[-1:]
    letters = list(range(squares.ndim))
    return {axis: np.einsum(squares, letters, [letters[axis]]).astype(np.float64) for axis in axes}


class Signal:
    """How much a tensor's reference values change from sample to sample."""

    def __init__(self) -> None:
        self._count = 0
        self._first: Array | None = None
        self._sums: list[Array] = []
        #: Shapes changed, so no constant could stand in for them.
        self.reshaped = False

    def add(self, values: Array) -> None:
        if self._first is None:
            self._first = values
            self._sums = [np.zeros(values.shape, values.dtype) for _ in range(4)]
        if values.shape != self._first.shape:
            self.reshaped = True
            return
        shift = values - self._first
        total, squares, low, high = self._sums
        total += shift
        squares += np.square(shift)
        np.minimum(low, shift, out=low)
        np.maximum(high, shift, out=high)
        self._count += 1

    def deviation(self) -> Deviation:
        """The least error that any constant output would have had."""
        result = Deviation()
        if self._count:
            total, squares, low, high = self._sums
            variance = squares / self._count - np.square(total / self._count)
            result.add(np.sqrt(np.maximum(variance, 0)))
            result.peak = float(np.max(high - low, initial=0)) / 2
        return result


class Response:
    """How much of the reference's change from sample to sample shows in other runs: 1 for all.

    Where rounding is nearly as large as the signal, no limit on the error tells a constant from a
    sound result. This does, since over many values the rounding averages out of it.
    """

    def __init__(self) -> None:
        self._last: list[Array] = []
        #: Each change is a pair: its product with the reference's, and the reference's square.
        self._npu, self._twins = np.zeros(2), np.zeros(2)
        self._twin_moments = np.zeros((2, 2))
        self._changes = self._twin_changes = self._values = 0

    def add(self, reference: Array, runs: list[Array]) -> None:
        """``runs`` are the NPU's values and then each twin's."""
        before, self._last = self._last, [reference, *runs]
        if not before or len({array.shape for array in before + self._last}) > 1:
            return
        changes = [(now - then).ravel() for now, then in zip(self._last, before, strict=False)]
        power, npu, *twins = (float(np.einsum("i,i", change, changes[0])) for change in changes)
        self._changes += 1
        self._values += reference.size
        self._npu += (npu, power)
        for product in twins:
            self._twin_changes += 1
            self._twins += (product, power)
            self._twin_moments += np.outer((product, power), (product, power))

    def share(self, step: float) -> float | None:
        """The NPU's response as a share of the twins', if theirs is clear enough to go by."""
        product, power = self._npu
        large = self._values * (2 * step) ** 2 < power < math.inf
        if not large or self._twin_changes < 4 or not self._twins[1]:
            return None
        usual = self._twins[0] / self._twins[1]
        residual = np.array([1, -usual])
        scatter = residual @ self._twin_moments @ residual * self._changes / self._twin_changes
        # Half of the usual response must be far beyond what chance does to a sound run.
        clear = usual >= 0.5 and math.sqrt(max(scatter, 0)) / power <= usual / 16
        return float(product / power / usual) if clear else None
