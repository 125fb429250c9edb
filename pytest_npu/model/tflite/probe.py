"""The built-in model that asks whether an NPU works."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pytest_npu.model.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.quantize import quantize

_IMAGE = (1, 16, 16, 16)


def random_weights(
    random: np.random.RandomState, *shape: int, fan_in: int = 0
) -> NDArray[np.float64]:
    """Weights that keep a signal's variance. ``fan_in`` defaults to all but the first axis."""
    return random.normal(0, math.sqrt(2 / (fan_in or math.prod(shape[1:]))), shape)


@cache
def probe_model() -> Model:
    """Five int8 operators that every NPU takes: 4-D, undilated, with channels in sixteens.

    Its output is a whole feature map that follows the input, so a dead NPU cannot match it.
    """
    # Unlike the newer generators, RandomState gives the same numbers in every numpy release.
    random = np.random.RandomState(0)
    graph = GraphBuilder()
    image = graph.input(_IMAGE, name="image")
    stem = graph.conv(image, random_weights(random, 16, 3, 3, 16), activation="RELU")
    spread = graph.conv(stem, random_weights(random, 1, 3, 3, 16, fan_in=9), depthwise=True)
    pooled = graph.pool("MAX_POOL_2D", graph.op("ADD", [stem, spread]), 2)
    features = graph.conv(pooled, random_weights(random, 16, 1, 1, 16), name="features")
    samples = [[random.uniform(-1, 1, _IMAGE)] for _ in range(4)]
    samples += [[np.full(_IMAGE, level)] for level in (-1.0, 1.0)]
    return quantize(graph.build(features, "npu_probe_int8.tflite"), samples)
