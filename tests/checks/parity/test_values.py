import numpy as np

from fixtures.sketch import sketch
from pytest_npu.checks.parity.values import adapt


def test_a_tensor_that_lost_a_dimension_in_a_converted_file_gets_it_back():
    given, wanted = (sketch("y = TANH(x)").subgraphs[0].tensors[1] for _ in range(2))
    assert adapt(np.zeros(16, "int8"), given, wanted).shape == (1, 16)
    assert adapt(np.zeros(8, "int8"), given, wanted).shape == (8,)
    assert adapt(np.zeros((16, 1), "int8"), given, wanted).shape == (16, 1)
