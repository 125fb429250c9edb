"""Checks of the replies that only the TFLite backend sends, under the rules of ``replies``."""

from __future__ import annotations

import numpy as np

from pytest_npu.agent.codec import items
from pytest_npu.runtime.transport.replies import mapping, milliseconds, of_type, require, tensor
from pytest_npu.runtime.values import Array, Details


def _indices(value: object) -> Array:
    return np.array([of_type(int, index) for index in items(value)], np.int32)


def nodes(value: object) -> Details | None:
    if value is None:
        return None
    return [
        {
            "index": n,
            "op_name": of_type(str, name),
            "inputs": _indices(ins),
            "outputs": _indices(outs),
        }
        for n, (name, ins, outs) in enumerate(items(value))
    ]


def details(value: object) -> Details:
    for found in map(mapping, items(value)):
        for key, kind in (("index", int), ("name", str), ("quantization", tuple), ("dtype", type)):
            of_type(kind, found[key])
        shape = of_type(np.ndarray, found["shape"])
        require(shape.ndim == 1 and shape.dtype.kind == "i" and len(shape) <= 64, "a shape")
    return items(value)


def allocation(value: object) -> tuple[Details, Details, int]:
    inputs, outputs, lost = items(value)
    return details(inputs), details(outputs), of_type(int, lost)


def signature(value: object, names: set[str]) -> tuple[dict[str, Array], float, int]:
    outputs, elapsed, lost = items(value)
    require(mapping(outputs).keys() == names, "the outputs of the signature")
    arrays = {name: tensor(output) for name, output in outputs.items()}
    return arrays, milliseconds(elapsed), of_type(int, lost)
