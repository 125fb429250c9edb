"""Copies of a model that are just as correct, but round differently.

Two correct kernels differ only in the point at which a result rounds up. Moving an operator's bias
by less than half a step of its result moves that point, and leaves saturated values alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_npu.model.format import FLIPPED_SHARE, jitter
from pytest_npu.model.graph import Operator, Subgraph, Tensor
from pytest_npu.model.model import Model
from pytest_npu.model.tflite.traits import WEIGHTED_INPUTS


def perturb(model: Model, seed: int) -> Model:
    """Overwrite biases and float weights in a copy of the file's bytes."""
    rng = np.random.default_rng([1, seed])
    if any(t.data and t.data.obj is not model.data for g in model.subgraphs for t in g.tensors):
        # An edited model's constants may still point into the bytes that it was made from.
        model = Model.load(model.data, model.name)
    data = bytearray(model.data)
    start = _address(memoryview(model.data))
    changes: list[tuple[int, NDArray[Any]]] = []
    # Equal constants share their bytes: a bias of one zero may also be the axis of a SPLIT.
    must_stay: set[int] = set()
    for graph in model.subgraphs:
        for op in graph.operators:
            own = {_address(t.data): values for t, values in _new_constants(graph, op, rng)}
            read = (graph.tensors[index].data for index in op.inputs if index >= 0)
            must_stay |= {_address(view) for view in read if view} - own.keys()
            changes += own.items()
    for address, values in changes:
        if address not in must_stay:
            data[address - start : address - start + values.nbytes] = values.tobytes()
    return replace(model, data=bytes(data), path=None)


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def _is_dense(tensor: Tensor) -> bool:
    size = tensor.size * tensor.dtype.itemsize if tensor.dtype else -1
    return tensor.is_constant and not tensor.is_sparse and len(tensor.data) == size


def _new_constants(
    graph: Subgraph, op: Operator, rng: np.random.Generator
) -> list[tuple[Tensor, NDArray[Any]]]:
    if not op.macs or not op.outputs:
        return []
    result = graph.tensors[op.outputs[0]]
    if result.is_float:
        inputs = [graph.tensors[index] for index in op.inputs if index >= 0]
        floats = [t for t in inputs if t.type_name == "FLOAT32" and _is_dense(t)]
        return [(tensor, jitter(tensor.array(), rng)) for tensor in floats]
    indices = [op.inputs[n] for n in WEIGHTED_INPUTS.get(op.name, ()) if n < len(op.inputs)]
    if len(indices) < 3 or min(indices) < 0:
        return []
    data, weights, bias = (graph.tensors[index] for index in indices)
    usable = all(t.is_quantized for t in (data, weights, result)) and "INT" in bias.type_name
    if not usable or not _is_dense(bias) or len(weights.scales) not in (1, bias.size):
        return []
    unit = data.scales[0] * np.maximum(weights.scales, 1e-30)
    nudge = FLIPPED_SHARE * result.scales[0] / unit * rng.choice([-1, 1], bias.size)
    # A pruned channel has a tiny scale, and its bias has no room to move that far.
    nudge = np.where(np.abs(nudge) + np.abs(bias.array().ravel()) < 2**30, nudge, 0)
    return [(bias, (bias.array().ravel() + np.rint(nudge)).astype(bias.dtype))]
