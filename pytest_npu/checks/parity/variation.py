"""Whether a tensor follows its input. A dead NPU gives a constant, which a limit may let pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_npu.checks.parity.values import Array, numbers

#: The reference has changed between two samples if a value moves by more than this many steps,
#: or, for classes and detections, if more than this share of the values differ.
CHANGE_STEPS = 2
CHANGE_SHARE = 0.25
#: A constant would have been caught only if its error is this many times the limit.
CONSTANT_MARGIN = 1.25
#: A constant NPU counts once the reference has changed this often, and for half of the samples.
_MIN_CHANGES = 3
#: Rounding cannot make values equal that lie more than this many steps apart.
_UNIFORM_STEPS = 16


@dataclass(frozen=True)
class Variation:
    """How one tensor's values varied. The defaults describe a healthy one on good inputs."""

    #: The NPU gave one result for all samples, while the reference mostly changed.
    npu_constant: bool = False
    #: The NPU gave more than one result.
    npu_changed: bool = True
    #: The NPU repeated its last result at least as often as it changed it, as with one sample.
    npu_repeats: bool = False
    #: Within each sample the NPU's values are all equal, while the reference's are not.
    npu_uniform: bool = False
    #: The reference gave one result for all samples.
    reference_constant: bool = False
    #: Some constant result would have been within the calibrated limit.
    constant_would_pass: bool = False


def is_constant(npu_changed: bool, reference_changes: int, samples: int) -> bool:
    return not npu_changed and reference_changes >= max(_MIN_CHANGES, samples // 2)


def is_uniform(pairs: Sequence[tuple[Array, Array]], step: float) -> bool:
    """``pairs`` holds the NPU's values and the reference's, for each sample."""
    equal = not any(spread(got) for got, _ in pairs)
    return equal and any(spread(truth) > _UNIFORM_STEPS * step for _, truth in pairs)


def spread(values: Array) -> float:
    return float(np.ptp(numbers(values))) if values.size else 0.0
