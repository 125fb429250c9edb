"""The tests that suites.py times. SIZE scales them, and they write what they saw to NOTES."""

import json
import os
import re
import time
from pathlib import Path

import pytest

SIZE = int(os.environ.get("SIZE", 1))
DIGITS = Path(__file__).parent.parent / "fixtures" / "models" / "digits_int8.tflite"


def note(**figures):
    Path(os.environ["NOTES"]).write_text(json.dumps(figures))


def peak_kib(pid="self"):
    """Nothing for a process that has ended."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) if found else 0


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return children + [member for child in children for member in descendants(child)]


def test_nothing():
    assert SIZE


@pytest.mark.parametrize("number", range(SIZE if SIZE <= 2000 else 0))
def test_one_of_many(npu_interpreter, number):
    import numpy as np

    npu = npu_interpreter(DIGITS)
    (tensor,) = npu.get_input_details()
    assert npu.run(np.zeros(tensor["shape"], tensor["dtype"]))[0].size == 10
    if number == SIZE - 1:
        # A simulated board's processes are this one's descendants.
        note(board_kib=sum(map(peak_kib, descendants(os.getpid()))))


def test_samples(npu_interpreter):
    import numpy as np

    npu = npu_interpreter(DIGITS)
    (tensor,) = npu.get_input_details()
    images = np.load(DIGITS.with_name("digits_samples.npz"))["x"]
    start = time.perf_counter()
    npu.assert_parity(images[n % len(images)].reshape(tensor["shape"]) for n in range(SIZE))
    note(seconds=time.perf_counter() - start, host_kib=peak_kib())


def test_operators(npu_interpreter):
    import numpy as np

    from pytest_npu.model.tflite.build import GraphBuilder

    graph = GraphBuilder()
    first = last = graph.input((1, 16), "int8", scale=0.1)
    for _ in range(SIZE):
        last = graph.op("ADD", [last, first])
    # As many operators in all at either size, so that both pay for the same garbage collections.
    files = [graph.build(last).data + b"%8d" % copy for copy in range(7000 // SIZE)]
    npu_interpreter(DIGITS)  # Starting the agent is not what is measured.
    start = time.perf_counter()
    for data in files:
        npu = npu_interpreter(data)
        npu.run(np.ones((1, 16), np.int8))
        assert npu.delegation.npu_ops == SIZE
    note(seconds=(time.perf_counter() - start) / len(files))
