"""How far one score is below another on the same samples, and how far it may be."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_npu.checks.accuracy.metric import SetScore

#: In points: a drop fails if it is surely above the first, or measured above the second.
SURE_DROP, MEASURED_DROP = 3, 10
#: A pass has a caveat unless the data rules out a drop of so many points.
RULED_OUT = 5
#: A fault that hits this many samples on average hits none in one run of 40.
_UNSEEN = 3.7


@dataclass(frozen=True)
class Drop:
    """A difference of two scores, with a 95% confidence interval from their paired results."""

    value: float
    samples: int
    #: Half of the interval that the differences between samples give.
    margin: float
    #: What a fault could cost that is too rare to have shown in so few samples.
    unseen: float

    @classmethod
    def between(cls, reference: SetScore, other: SetScore, samples: int) -> Drop:
        """By the jackknife. For a mean, that gives the paired t interval."""
        with np.errstate(all="ignore"):
            partial = reference.partial - other.partial
        partial = partial[np.isfinite(partial)]
        margin, freedom = 0.0, len(partial) - 1
        if freedom > 0:
            student = 1.96 + 2.4 / freedom + 3 / freedom**2
            margin = student * math.sqrt(freedom * partial.var())
        unseen = _UNSEEN * abs(reference.value) / samples
        return cls(reference.value - other.value, samples, margin, unseen)

    @property
    def low(self) -> float:
        return self.value - max(self.margin, self.unseen)

    @property
    def high(self) -> float:
        return self.value + math.hypot(self.margin, self.unseen)

    def allowed(self, point: float) -> float:
        """The largest drop that passes by default, with an interval as wide as this one."""
        return min(SURE_DROP * point + self.value - self.low, MEASURED_DROP * point)

    def samples_for(self, room: float) -> int:
        """About how many samples would bring ``high`` within ``room`` of the drop itself."""
        spread = self.margin**2
        factor = (spread + math.hypot(spread, 2 * room * self.unseen)) / (2 * room**2)
        needed = max(factor * self.samples, self.samples + 1)
        step = 10 ** max(int(math.log10(needed)) - 1, 1)
        return int(math.ceil(needed / step) * step)
