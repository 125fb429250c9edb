"""The faults that spoil one layer, and the limits on what the NPU loads."""

import numpy as np
import pytest

from fixtures.parity import sim_board
from fixtures.sim import DIGITS, local_interpreter, simulated
from pytest_npu.errors import UsageError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder

VALUES = np.array([[-128, -28, 0], [10, 110, 127]], np.int8).reshape(1, 2, 1, 3)
ZERO = 10


@pytest.fixture(scope="module")
def control():
    with simulated("sim-imx93", "noise:0") as control:
        yield control


def copier(outputs=1):
    graph = GraphBuilder()
    data = graph.input(VALUES.shape, "int8", scale=0.1, zero_point=ZERO)
    return graph.build([graph.op("MAXIMUM", [data, data], name=f"a:{n}") for n in range(outputs)])


def results(control, fault, runs=1):
    control.set_faults([fault])
    npu = local_interpreter(control, copier().data)
    npu.allocate_tensors()
    for _ in range(runs):
        npu.set_tensor(0, VALUES)
        npu.invoke()
        yield npu.get_tensor(1).ravel().tolist()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("bias:3", [-128, -25, 3, 13, 113, 127]),
        ("bias:-120", [-128, -128, -120, -110, -10, 127]),
        ("scale:10", [-128, -32, -1, 10, 120, 127]),
        ("dead-channels:2", [-128, 10, 10, 10, 10, 10]),
        ("border:1", [-128, -28, 0, -128, -28, 0]),
        ("border:9", [-128, -28, 0, -128, -28, 0]),
        ("wrap:1", [-128, -28, 0, 10, 110, -128]),
        ("wrap:18", [-128, -28, 0, 10, -128, -111]),
        ("saturated:33", [10, -28, 0, 10, 110, 127]),
        ("saturated:34", [-128, -28, 0, 10, 110, 127]),
    ],
)
def test_each_fault_changes_just_what_it_says(control, fault, expected):
    assert list(results(control, f"{fault}:a:0")) == [expected]
    assert list(results(control, f"{fault}:ADD")) == [VALUES.ravel().tolist()]


@pytest.mark.parametrize("layer", ["", ":MAXIMUM"])
def test_rare_and_late_faults_count_the_runs(control, layer):
    right, moved = VALUES.ravel().tolist(), np.roll(VALUES, 1).ravel().tolist()
    assert list(results(control, f"one-in:3{layer}", 6)) == [right, right, moved] * 2
    assert list(results(control, f"dead-after:2{layer}", 4)) == [right] * 2 + [[ZERO] * 6] * 2


def test_a_layer_that_is_unknown_or_never_run_is_named(control):
    with pytest.raises(RuntimeError, match=r"bias:1:a:7 names no operator.*mean 'a:0'"):
        list(results(control, "bias:1:a:7"))
    for fault, missed in (("wrap:1:ADD", True), ("wrap:1:a:0", False), ("one-in:2", False)):
        list(results(control, fault))
        assert control.machine.missed([fault]) == [fault] * missed
    with pytest.raises(UsageError, match="under xnnpack"):
        control.set_faults(["xnnpack", "bias:1:ADD"])


def test_a_partition_with_too_many_outputs_is_refused(control):
    control.set_faults(["max-outputs:2"])
    local_interpreter(control, copier(2).data)
    with pytest.raises((RuntimeError, ValueError), match=r"has 3 outputs.*room for 2"):
        local_interpreter(control, copier(3).data)


@pytest.mark.parametrize("name", ["sim-imx95", "sim-imx95-bsp6.12", "sim-imx93", "sim-imx8mp"])
def test_faults_reach_a_layer_on_every_board_and_inside_converted_files(name, tmp_path):
    if name == "sim-imx93":
        pytest.importorskip("ethosu.vela")
    graph = Model.load(DIGITS).subgraphs[0]
    layer = graph.tensors[next(op for op in graph.operators if op.name == "CONV_2D").outputs[0]]
    faults = "bias:9 scale:30 dead-channels:4 border:4 wrap:200 saturated:0 one-in:2 dead-after:1"
    first = graph.tensors[graph.inputs[0]]
    inputs = np.random.default_rng(0).integers(-128, 127, (8, *first.shape)).astype(first.dtype)
    with sim_board(name, tmp_path) as board:
        board.begin()
        npu = board.interpreter(DIGITS, convert=name != "sim-imx95")

        def run(*faults):
            board.control.set_faults(faults)
            return [npu.run(values)[0].tolist() for values in inputs]

        healthy = run()
        assert [f for f in faults.split() if run(f"{f}:{layer.name}") == healthy] == []
        assert run() == healthy
