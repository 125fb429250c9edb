"""Twins: copies of a model that are as right as it is, but round differently.

Moving a bias by less than half a step of its operator's result moves the point at which that
result rounds up, and leaves saturated values alone. That is all that tells two correct kernels
apart. The distance between a twin and the reference is thus the error that rounding explains.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_npu.checks.parity.inputs.generate import quantizer_range
from pytest_npu.checks.parity.values import Array, Sample, is_float, is_quantized, stored
from pytest_npu.model import Model, Operator, Subgraph, Tensor

#: The precision of half floats, in which accelerators may compute a float model.
FLOAT_STEP = 2.0**-10
#: The share of values that a twin rounds the other way, at each operator and at each input.
SHARE = 1 / 8

#: Input positions of (data, weights, bias).
_BIASED = {
    "CONV_2D": (0, 1, 2),
    "CONV_3D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}


def twin_model(model: Model, number: int) -> Model:
    """Twin ``number``. Only its bytes differ: the constants of its parsed graph are stale."""
    rng = np.random.default_rng([1, number])
    if any(t.data and t.data.obj is not model.data for g in model.subgraphs for t in g.tensors):
        # An edited model's constants may still point into the bytes that it was made from.
        model = Model.load(model.data, model.name)
    data = bytearray(model.data)
    start = _address(memoryview(model.data))
    changes: list[tuple[int, Array]] = []
    # Equal constants share their bytes, so a bias of one zero may be the axis of a split too.
    fixed: set[int] = set()
    for graph in model.subgraphs:
        for op in graph.operators:
            own = [(_address(tensor.data), values) for tensor, values in _nudged(graph, op, rng)]
            read = (graph.tensors[index].data for index in op.inputs if index >= 0)
            fixed |= {_address(view) for view in read if view} - {address for address, _ in own}
            changes += own
    for address, values in changes:
        if address not in fixed:
            data[address - start : address - start + values.nbytes] = values.tobytes()
    return replace(model, data=bytes(data), path=None)


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def _plain(tensor: Tensor) -> bool:
    size = tensor.size * tensor.dtype.itemsize if tensor.dtype else -1
    return tensor.is_constant and not tensor.is_sparse and len(tensor.data) == size


def _nudged(graph: Subgraph, op: Operator, rng: np.random.Generator) -> list[tuple[Tensor, Array]]:
    if not graph.macs(op) or not op.outputs:
        return []
    result = graph.tensors[op.outputs[0]]
    if is_float(result):
        constants = [graph.tensors[index] for index in op.inputs if index >= 0]
        return [
            (tensor, _jitter(tensor.array(), rng))
            for tensor in constants
            if tensor.type_name == "FLOAT32" and _plain(tensor)
        ]
    positions = [n for n in _BIASED.get(op.name, ()) if n < len(op.inputs) and op.inputs[n] >= 0]
    if len(positions) < 3:
        return []
    data, weights, bias = (graph.tensors[op.inputs[position]] for position in positions)
    usable = all(map(is_quantized, (data, weights, result))) and "INT" in bias.type_name
    if not usable or not _plain(bias) or len(weights.scales) not in (1, bias.size):
        return []
    unit = data.scales[0] * np.maximum(weights.scales, 1e-30)
    nudge = SHARE * result.scales[0] / unit * rng.choice([-1, 1], bias.size)
    # A pruned channel has a tiny scale, and its bias has no room to move that far.
    nudge = np.where(np.abs(nudge) + np.abs(bias.array().ravel()) < 2**30, nudge, 0)
    return [(bias, (bias.array().ravel() + np.rint(nudge)).astype(bias.dtype))]


def _jitter(values: Array, rng: np.random.Generator) -> Array:
    factor = 1 + FLOAT_STEP * (rng.random(values.shape, np.float32) - 0.5)
    return np.asarray(values * factor, values.dtype)


def twin_sample(model: Model, sample: Sample, rng: np.random.Generator) -> Sample:
    """The sample with some of its values one step off. This covers operators with no bias."""
    graph = model.subgraphs[sample.subgraph]
    pairs = zip(sample.inputs, graph.inputs, strict=True)
    inputs = tuple(_dither(array, graph, graph.tensors[index], rng) for array, index in pairs)
    return replace(sample, inputs=inputs)


def _dither(array: Array, graph: Subgraph, tensor: Tensor, rng: np.random.Generator) -> Array:
    if is_float(tensor) and not (bounds := quantizer_range(graph, tensor)):
        return _jitter(array, rng)
    if not is_float(tensor) and not is_quantized(tensor):
        return array
    draw = rng.integers(0, round(2 / SHARE), array.shape, np.uint8)
    steps = (draw == 0).astype(np.int8) - (draw == 1)
    if is_float(tensor) and bounds:
        return stored(array + steps * ((bounds[1] - bounds[0]) / 255), tensor)
    limits = np.iinfo(array.dtype)
    wide = array.astype(np.int32 if array.itemsize <= 2 else np.int64)
    return np.asarray(np.clip(wide + steps, limits.min, limits.max), array.dtype)
