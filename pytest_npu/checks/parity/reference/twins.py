"""The inputs of twins.

To learn how much error rounding alone can cause, the host also runs *twins*: copies of the model
that are just as correct but round slightly differently. ``ModelFormat.perturb`` makes their
weights, and this module their inputs.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_npu.checks.parity.inputs.generate import quantizer_range
from pytest_npu.checks.parity.values import Array, Sample, stored
from pytest_npu.model import Model, Subgraph, Tensor
from pytest_npu.model.format import FLIPPED_SHARE, jitter


def twin_sample(model: Model, sample: Sample, rng: np.random.Generator) -> Sample:
    """The sample with some of its values one step off. This covers operators with no bias."""
    graph = model.subgraphs[sample.subgraph]
    pairs = zip(sample.inputs, graph.inputs, strict=True)
    inputs = tuple(_dither(array, graph, graph.tensors[index], rng) for array, index in pairs)
    return replace(sample, inputs=inputs)


def _dither(array: Array, graph: Subgraph, tensor: Tensor, rng: np.random.Generator) -> Array:
    if tensor.is_float and not (bounds := quantizer_range(graph, tensor)):
        return jitter(array, rng)
    if not tensor.is_float and not tensor.is_quantized:
        return array
    draw = rng.integers(0, round(2 / FLIPPED_SHARE), array.shape, np.uint8)
    steps = (draw == 0).astype(np.int8) - (draw == 1)
    if tensor.is_float and bounds:
        steps = steps * ((array > bounds[0]) & (array < bounds[1]))
        return stored(array + steps * ((bounds[1] - bounds[0]) / 255), tensor)
    limits = np.iinfo(array.dtype)
    # A black or over-exposed area is even, so it rounds the same way throughout, also on an NPU.
    steps = steps * ((array > limits.min) & (array < limits.max))
    wide = array.astype(np.int32 if array.itemsize <= 2 else np.int64)
    return np.asarray(np.clip(wide + steps, limits.min, limits.max), array.dtype)
