"""Parity needs only an ``Executor``: here a numpy function stands for the NPU."""

import numpy as np
import pytest

from fixtures.executor import FakeExecutor
from fixtures.parity import subject_of
from pytest_npu.checks.parity import compare
from pytest_npu.model.tflite.build import GraphBuilder

WEIGHTS = np.random.default_rng(0).normal(size=(20, 32)).astype(np.float32)


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda x: x @ WEIGHTS.T, "passed"),
        (lambda x: x @ WEIGHTS.T * 1.1, "failed"),
        (lambda x: x @ WEIGHTS[::-1].T, "failed"),
        (lambda x: np.zeros((1, 20), np.float32), "failed"),
    ],
)
def test_a_dense_layer_in_numpy(tmp_path, function, status):
    graph = GraphBuilder()
    model = graph.build(graph.dense(graph.input([1, 32]), WEIGHTS))
    executor = FakeExecutor(model, function)
    result = compare(subject_of(executor, tmp_path, lambda copy: FakeExecutor(copy, function)))
    assert (result.status, result.caveats) == (status, [])
    assert executor.invocations >= result.samples == 16
