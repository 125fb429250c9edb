"""The usual figures of an output, and the limits that a user sets on them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from pytest_npu.checks.parity.measurements import LimitUse, ratio
from pytest_npu.checks.parity.tensor_selection import SelectedTensor
from pytest_npu.checks.parity.values import Array, numbers, real
from pytest_npu.checks.parity_options import Tolerance
from pytest_npu.text import percent

#: Scales are single floats, so a limit of exactly so many steps needs this much room.
_SLACK = 1 + 1e-6


class Metrics:
    """The worst value of each figure over a stream of samples, on real numbers."""

    def __init__(self, selected: SelectedTensor, tolerance: Tolerance) -> None:
        self._selected, self._tolerance = selected, tolerance
        self.max_error = 0.0
        self.cosine = 1.0
        self.snr_db = math.inf
        #: The least ``atol`` that passes beside the given ``rtol``.
        self._atol = 0.0
        self._rows = self._agreed = 0
        self._reshaped = False

    def add(self, got: Array, reference: Array) -> None:
        if got.shape != reference.shape:
            self._reshaped = True
            return
        ours, theirs = (
            numbers(real(array, self._selected.tensor)).astype(np.float64, copy=False)
            for array in (got, reference)
        )
        if self._tolerance.top_k and ours.ndim and ours.size:
            self._rank(ours, theirs, self._tolerance.top_k)
        finite = np.isfinite(ours) & np.isfinite(theirs)
        ours, theirs = ours[finite], theirs[finite]
        error = np.abs(ours - theirs)
        if not error.any():
            return
        self.max_error = max(self.max_error, float(error.max()))
        beyond = error - (self._tolerance.rtol or 0) * _SLACK * np.abs(theirs)
        self._atol = max(self._atol, float(beyond.max()))
        power, noise, other = (float(np.square(array).sum()) for array in (theirs, error, ours))
        product = float((ours * theirs).sum())
        self.cosine = min(self.cosine, product / (math.sqrt(power * other) or math.inf))
        self.snr_db = min(self.snr_db, 10 * math.log10(max(power, 1e-300) / max(noise, 1e-300)))

    def _rank(self, ours: Array, theirs: Array, k: int) -> None:
        best = np.argsort(-ours, axis=-1, kind="stable")[..., :k]
        agreed = np.take_along_axis(theirs, best, -1).max(-1) == theirs.max(-1)
        self._rows += agreed.size
        self._agreed += int(agreed.sum())

    @property
    def max_steps(self) -> float | None:
        tensor, step = self._selected.tensor, self._selected.step
        if step is None:
            return None
        return round(self.max_error / (max(tensor.scales) if tensor.is_quantized else step), 3)

    def explicit(self) -> LimitUse:
        """The user's limit that is most nearly, or most badly, broken."""
        return max(self._uses(), key=lambda use: use.ratio)

    def _uses(self) -> Iterator[LimitUse]:
        limits = self._tolerance
        if self._reshaped:
            yield LimitUse(math.inf, "has another shape than the reference")
        if limits.max_steps is not None and (steps := self.max_steps) is not None:
            text = f"is off by up to {steps:g} steps; max_steps is {limits.max_steps:g}"
            yield LimitUse(ratio(steps, limits.max_steps), text)
        if limits.atol is not None or limits.rtol is not None:
            atol, rtol = limits.atol or 0, limits.rtol or 0
            text = f"is off by up to {self.max_error:.4g}; atol is {atol:g} and rtol {rtol:g}"
            yield LimitUse(ratio(self._atol, atol * _SLACK), text)
        if limits.min_cosine is not None:
            text = f"has a cosine of {self.cosine:.6f}; min_cosine is {limits.min_cosine:g}"
            yield LimitUse(ratio(1 - self.cosine, 1 - limits.min_cosine), text)
        if limits.min_snr_db is not None:
            text = f"has an SNR of {self.snr_db:.1f} dB; min_snr_db is {limits.min_snr_db:g}"
            yield LimitUse(10 ** min((limits.min_snr_db - self.snr_db) / 20, 100), text)
        if limits.top_k is not None:
            least = 1.0 if limits.min_agreement is None else limits.min_agreement
            share = self._agreed / self._rows if self._rows else 0.0
            text = (
                f"has the reference's best class among its best {limits.top_k} in "
                f"{percent(share)} of {self._rows} rankings; {percent(least)} is required"
            )
            yield LimitUse(ratio(1 - share, 1 - least), text)

    def would_pass(self) -> str:
        """The tightest limits that these samples meet."""
        limits = []
        if (steps := self.max_steps) is not None:
            limits.append(f"max_steps={math.ceil(steps)}")
        limits.append(f"atol={self.max_error * 1.006:.3g}")
        limits.append(f"min_cosine={math.floor(self.cosine * 1e4) / 1e4:g}")
        if abs(self.snr_db) < 1000:
            limits.append(f"min_snr_db={math.floor(self.snr_db * 10) / 10:g}")
        if self._rows:
            share = math.floor(1000 * self._agreed / self._rows) / 1000
            limits.append(f"top_k={self._tolerance.top_k} with min_agreement={share:g}")
        return ", or ".join(limits)
