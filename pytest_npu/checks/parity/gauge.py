"""Measuring one tensor against its reference, and the limits that its twins give it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_npu.checks.parity.deviation import Deviation, Response, Signal
from pytest_npu.checks.parity.twins import FLOAT_STEP
from pytest_npu.checks.parity.values import Array, is_float, numbers
from pytest_npu.checks.parity.watch import Watch
from pytest_npu.text import percent

#: Raise it with any change that moves a figure, so that baselines do not compare across it.
LIMITS_VERSION = 1
#: An error may be this many times that of the twins.
FACTOR = 3.0
#: With no twins to ask, an error may be this share of the output's own change between samples.
UNCALIBRATED = 1 / 3
#: One value may be off by so many steps more than the twins explain.
_PEAK_STEPS = 3
#: Floats that follow a choice count as different beyond this share of their largest value.
_DIFFERENT = 0.05
#: The tensors that must show the NPU to follow its input.
_SHOWN = ("output", "head")
#: A constant must fail by this margin; or, over this many values, show no response.
_CLEARLY = 1.25
_MANY = 16


@dataclass(frozen=True)
class Excess:
    """One measurement beside its limit. It fails when ``ratio`` is above 1."""

    ratio: float
    text: str
    #: Rounding that builds up could have caused it.
    gradual: bool = False
    #: The limit is a default that no twin has confirmed, so going beyond it proves no fault.
    guessed: bool = False


def ratio(measured: float, limit: float) -> float:
    return measured / limit if limit > 0 else math.inf if measured > 0 else 0.0


class Gauge:
    """Everything measured on one tensor, over a stream of samples."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.error, self.noise, self.size = Deviation(), Deviation(), Deviation()
        self.signal, self._response = Signal(), Response()
        #: For decided values: the summed shares that differ, in the NPU, a twin and a constant.
        self._flips = self._twin_flips = self._constant_flips = 0.0
        self._twin_runs = self.samples = self._values = 0
        self._last: tuple[Array, Array] | None = None
        self._moved = False
        #: The NPU's last values; and how often they changed at one shape, less how often not.
        self._got: Array | None = None
        self._changes = 0
        self._reference_moves = 0
        #: What is wrong whatever the limits are.
        self.broken = ""
        #: The reference itself gave NaN.
        self.undefined = False

    @np.errstate(all="ignore")
    def add(self, got: Array, reference: Array, twins: Sequence[Array], base: Array) -> float:
        """Count a sample, and return how bad it is. ``twins`` are measured against ``base``."""
        ours, theirs = numbers(got), numbers(reference)
        centre = theirs if base is reference else numbers(base)
        decided = self.watch.kind == "decided"
        self.samples += 1
        if self._got is not None and self._got.shape == got.shape:
            self._changes += -1 if self._got.tobytes() == got.tobytes() else 1
        self._got = got
        # Stored outputs, or a float model's, stand in for a quantized tensor as floats.
        stands_in = reference.dtype.kind == "f" and not is_float(self.watch.tensor)
        if stands_in and not np.isfinite(theirs).all():
            self.undefined = True
            return 0.0
        twins = [numbers(twin) for twin in twins]
        for twin in twins:
            self._twin_runs += 1
            self._twin_flips += self._share(twin, centre) if decided else 0
            if twin.shape == centre.shape:
                self.noise.add(self._difference(twin, centre))
        flips = self._share(ours, theirs) if decided else 0
        self._flips += flips
        self._values += theirs.size
        self._follow(ours, theirs)
        if ours.shape != theirs.shape:
            if not decided:
                self.broken = f"has shape {list(got.shape)}, not {list(reference.shape)}"
            return flips if decided else math.inf
        if is_float(self.watch.tensor) and self._not_finite(ours, theirs):
            return math.inf
        if self.watch.role in _SHOWN and self.watch.kind == "rounded" and theirs.size >= _MANY:
            self._response.add(theirs, [ours, *twins])
        rms = self.error.add(self._difference(ours, theirs))
        return flips if decided else ratio(rms, FACTOR * self.noise.worst + self.step)

    def _difference(self, ours: Array, theirs: Array) -> Array:
        if not is_float(self.watch.tensor):
            return np.asarray(ours - theirs)
        return _finite(ours - theirs)

    def _share(self, ours: Array, theirs: Array) -> float:
        if ours.shape != theirs.shape:
            return 1.0
        allowed = 0.0
        if self.watch.tensor.scales or is_float(self.watch.tensor):
            allowed = _DIFFERENT * float(np.max(np.abs(_finite(theirs)), initial=0))
        return np.count_nonzero(np.abs(self._difference(ours, theirs)) > allowed) / (ours.size or 1)

    def _not_finite(self, ours: Array, theirs: Array) -> bool:
        odd = ~np.isfinite(ours) | ~np.isfinite(theirs)
        if not odd.any():
            return False
        shown = self.watch.role == "output"
        self.undefined |= shown and bool(np.isnan(theirs).any())
        if (np.isnan(ours) & (shown | ~np.isnan(theirs))).any():
            self.broken = "holds NaN" + (", as does the reference" if self.undefined else "")
        elif (odd & (ours != theirs) & ~np.isnan(theirs)).any():
            self.broken = "is infinite in other places than the reference"
        return bool(self.broken)

    def _follow(self, ours: Array, theirs: Array) -> None:
        """Track the reference's size and change, and whether the NPU's values ever change."""
        if is_float(self.watch.tensor):
            theirs = _finite(theirs)
            self.size.add(theirs)
        if self.watch.role not in _SHOWN:
            return
        self.signal.add(theirs)
        if self._last is not None:
            ours_before, theirs_before = self._last
            self._moved = self._moved or not np.array_equal(ours, ours_before, equal_nan=True)
            if self.watch.kind == "decided":
                share = self._share(theirs, theirs_before)
                # Any constant differs from at least one of two values that differ.
                self._constant_flips += share / 2
                self._reference_moves += share > 0.25
            elif theirs.shape == theirs_before.shape:
                change = float(np.max(np.abs(theirs - theirs_before), initial=0))
                self._reference_moves += change > 2 * self.step * (self.watch.kind != "exact")
        self._last = ours, theirs

    @property
    def stuck(self) -> bool:
        """The NPU gave one result throughout, where the reference mostly moved."""
        return not self._moved and self._reference_moves >= max(3, self.samples // 2)

    @property
    def lively(self) -> bool:
        """The NPU's values changed more often than not. A frozen one changes at a reset only."""
        return self._changes > 0

    @property
    def step(self) -> float:
        return self.watch.step or FLOAT_STEP * self.size.peak

    def amount(self, value: float) -> str:
        """A difference in stored units, as people count it."""
        if self.watch.step and self.watch.kind == "rounded":
            steps = value / self.watch.step
            return f"{steps:.{0 if steps >= 100 else 1}f}".removesuffix(".0") + " steps"
        return f"{value:.3g}"

    def calibrated(self) -> Excess:
        """The measurement that comes nearest to its limit, or goes furthest beyond it."""
        if self.watch.kind == "decided":
            share, limit = self._flips / max(self.samples, 1), self._flip_limit()
            text = f"differs in {percent(share)} of its values; close calls explain {limit:.0%}"
            return Excess(ratio(share, limit), text, gradual=True, guessed=not self._twin_runs)
        if self.watch.kind == "exact":
            peak = self.error.peak
            return Excess(ratio(peak, 0), f"is off by {peak:g}, and no rounding goes into it")
        if self._has_no_limit:
            return Excess(0, "has neither twins nor a change of its own to give it a limit")
        excesses = list(self._excesses(self.error))
        if (shown := self._response.share(self.step)) is not None:
            text = f"shows {shown:.0%} of the reference's change from one input to the next"
            excesses.append(Excess(2 * (1 - shown), text, gradual=True))
        return max(excesses, key=lambda excess: excess.ratio)

    @property
    def _has_no_limit(self) -> bool:
        rounded = self.watch.kind == "rounded"
        return rounded and not self._twin_runs and not self.signal.deviation().peak

    @property
    def unexplained(self) -> bool:
        """It is more than a few steps off, and nothing tells whether rounding could do that."""
        return self._has_no_limit and self.error.peak > _PEAK_STEPS * self.step

    @property
    def sensitive(self) -> bool:
        """Whether every constant output would have failed the calibrated limit."""
        if self.signal.reshaped or self._response.share(self.step) is not None:
            return True
        if self.watch.kind == "decided":
            return self._constant_flips / max(self.samples, 1) > self._flip_limit()
        constant = self.signal.deviation()
        if self.watch.kind == "exact":
            return constant.peak > 0
        return any(excess.ratio > _CLEARLY for excess in self._excesses(constant))

    def _flip_limit(self) -> float:
        twins = self._twin_flips / max(self._twin_runs, 1)
        chance = 0.02 + 1.5 / math.sqrt(max(self._values, 1))
        return min(FACTOR * twins + chance, (1 + twins) / 2 + chance / 2)

    def _excesses(self, error: Deviation) -> Iterator[Excess]:
        noise, factor, why = self.noise, FACTOR, "rounding explains"
        if not self._twin_runs:
            noise, factor, why = self.signal.deviation(), UNCALIBRATED, "the default allows"
        step = self.step

        def excess(measured: float, limit: float, where: str) -> Excess:
            text = f"is off by {self.amount(measured)} {where}; {why} {self.amount(limit)}"
            return Excess(ratio(measured, limit), text, gradual=True, guessed=not self._twin_runs)

        # Each limit leaves room for one value as far off as the twins' worst, which matters
        # where a coarse step, seldom crossed, is magnified later.
        rare = noise.peak + step
        few = 1 / math.sqrt(max(self._values, 1))
        yield excess(error.rms, factor * noise.rms + step / 2 + rare * few, "RMS")
        if self._twin_runs:
            yield excess(error.worst, factor * noise.worst + step * 2, "RMS in one sample")
            yield excess(error.peak, factor * noise.peak + step * _PEAK_STEPS, "in one value")
        noises, sizes = noise.slices(), self.size.slices()
        for axis, errors in error.slices().items():
            if axis not in noises or noises[axis].shape != errors.shape:
                continue
            steps: Array | float = step
            if self.watch.step is None and axis in sizes:
                steps = np.maximum(2 * FLOAT_STEP * sizes[axis], step / 256)
            outlier = (noise.peak + steps) * few * math.sqrt(len(errors))
            limits = factor * noises[axis] + 1.5 * steps + outlier
            worst = int(np.argmax(errors / np.maximum(limits, 1e-300)))
            where = f"channel {worst}" if axis == -1 else f"slice {worst} of axis {axis}"
            yield excess(errors[worst], limits[worst], f"RMS in {where}")


def _finite(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values, nan=0, posinf=0, neginf=0))
