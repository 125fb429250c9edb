"""What the present faults make the simulated NPU do to the numbers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from . import abi
from .damage import DAMAGE, LayerRun
from .formats import GradedFault, graded_faults
from .rounding import DEFAULT_NOISE, Noise
from .variants import VARIANTS


class Effects:
    """The arithmetic and the damage that a set of faults asks for."""

    def __init__(self, faults: Mapping[str, Sequence[str]]) -> None:
        self._graded = graded_faults(faults)
        self.aimed = [fault for fault in self._graded if fault.layer]
        noises = [
            Noise(float(faults[name][-1]), only_up=name == "noise-up")
            for name in ("noise", "noise-up")
            if name in faults
        ]
        noises = noises or ([] if "xnnpack" in faults else [DEFAULT_NOISE])
        self.noises = [noise for noise in noises if noise.percent]
        #: For an operator type, what stands in for the CPU's arithmetic and the noise.
        self.variants = {op: it for name in faults for op, it in VARIANTS.get(name, {}).items()}

    def aimed_at(self, names: Collection[str]) -> list[GradedFault]:
        """With the name "", those that are aimed at no layer, and so at each partition."""
        return [fault for fault in self._graded if fault.layer in names]


def damage(
    faults: Sequence[GradedFault], tensor: abi.TfLiteTensor, given: abi.TfLiteTensor, number: int
) -> None:
    values = np.atleast_1d(tensor.shaped())
    result = LayerRun(values, tensor.zero_point, given.array(), given.zero_point, number)
    for fault in faults if values.size else ():
        DAMAGE[fault.name](result, fault.strength)
