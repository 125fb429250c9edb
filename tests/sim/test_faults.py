import time

import numpy as np
import pytest

from fixtures.sim import DIGITS, YOLO, local_interpreter, on_npu, sample, simulated
from pytest_npu.diagnosis import diagnose
from pytest_npu.errors import BoardTimeout, LinkLost, NpuError, RuntimeCrash, UsageError
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import cut_operators
from pytest_npu.runtime import Agent, LoadOptions
from pytest_npu.sim.faults import parse_faults

MODEL = Model.load(DIGITS)
GRAPH = MODEL.subgraphs[0]
CONV = next(op for op in GRAPH.operators if op.name == "CONV_2D")
ONE_CONV = cut_operators(MODEL, [CONV.index])
RESULT = GRAPH.tensors[CONV.outputs[0]]


@pytest.fixture(scope="module", params=["sim-imx95", "sim-imx93", "sim-imx8mp"])
def board(request):
    with simulated(request.param) as control, on_npu(control) as load:
        yield control, load


@pytest.fixture
def control(board):
    yield board[0]
    board[0].set_faults([])


@pytest.fixture
def load(board):
    return board[1]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("npu-timout", "Did you mean 'npu-timeout'?"),
        ("", "Known faults: ioctl-mismatch"),
        ("rejects", "such as rejects:CONV_2D"),
        ("rejects:conv2d", "Did you mean 'CONV_2D'?"),
        ("bad-op:CONV2D", "Did you mean 'CONV_2D'?"),
        ("bad-op:", "bad-op:NAME"),
        ("bias", "such as bias:3:CONV_2D"),
        ("bias:3", "as in 3:CONV_2D"),
        ("bias:CONV_2D:3", "STEPS comes first"),
        ("bias:0:ADD", "other than 0"),
        ("scale:5%:ADD", "from -100 to"),
        ("border:1:CONV2D", "Did you mean 'CONV_2D'?"),
        ("one-in:5:", "name an operator type"),
        ("dead-after:0", "1 or more"),
        ("max-outputs", "such as max-outputs:16"),
        ("noise:101", "to 100"),
        ("fp16:all", "kernels or accumulator"),
        ("hang:5", "takes no value"),
        ("slow:0.5", "from 1 to"),
        ("slow:nan", "from 1 to"),
        ("latency:5ms", "from 0 to"),
        ("no-boot:first", "worker's number"),
        (3, "a fault is a text"),
    ],
)
def test_a_wrong_fault_is_refused_with_help(text, said):
    with pytest.raises(UsageError) as error:
        parse_faults([text])
    assert said in str(error.value)


def test_any_tensor_name_is_taken_whole():
    names = ["a/Conv2D;b/Relu:0", "Conv2D", "ADD_1", "x,y"]
    assert parse_faults(f"bad-op:{name}" for name in names) == {"bad-op": names}


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("ioctl-mismatch", "driver-mismatch"),
        ("npu-timeout", "npu-timeout"),
        ("delegate-missing", "delegate-missing"),
        ("device-permission", "device-unavailable"),
    ],
)
def test_a_failure_is_told_in_the_vendors_words_and_then_goes_away(control, load, fault, finding):
    mark = control.console_mark()
    control.set_faults([fault])
    npu = None
    with pytest.raises((NpuError, RuntimeError)) as error:
        npu = load(MODEL)
        npu.run(*sample(npu))
    output = npu.output if npu else error.value.output
    assert diagnose(f"{output}\n{error.value}\n{control.console(mark)}").findings[0].id == finding
    control.set_faults([])
    npu = npu or load(MODEL)
    assert npu.run(*sample(npu))[0].shape == (1, 10)


@pytest.mark.parametrize("name", ["CONV_2D", RESULT.name])
def test_bad_op_zeroes_the_first_quarter_of_the_channels(control, load, name):
    npu = load(ONE_CONV)
    inputs = sample(npu)
    (healthy,) = npu.run(*inputs)
    expected = healthy.copy()
    expected[..., : RESULT.shape[-1] // 4] = RESULT.zero_points[0]
    assert not np.array_equal(expected, healthy)
    control.set_faults([f"bad-op:{name}"])
    assert np.array_equal(npu.run(*inputs)[0], expected)
    control.set_faults(["bad-op:ADD"])
    assert np.array_equal(npu.run(*inputs)[0], healthy)


@pytest.mark.parametrize(
    ("name", "meant"), [("conv_2d", "CONV_2D"), (RESULT.name[1:], RESULT.name)]
)
def test_bad_op_with_a_name_that_nothing_has_is_an_error(control, load, name, meant):
    npu = load(ONE_CONV)
    control.set_faults([f"bad-op:{name}"])
    with pytest.raises(RuntimeError, match="names no operator type") as error:
        npu.run(*sample(npu))
    assert f"Did you mean {meant!r}?" in str(error.value)


def test_a_model_may_lack_a_tensor_that_another_under_the_same_fault_has(control, load):
    fault = f"bad-op:{GRAPH.tensors[GRAPH.outputs[0]].name}"
    part = load(ONE_CONV)
    inputs = sample(part)
    (healthy,) = part.run(*inputs)
    control.set_faults([fault])
    load(MODEL)
    assert np.array_equal(part.run(*inputs)[0], healthy)
    control.set_faults([fault])
    with pytest.raises(RuntimeError, match="names no operator type"):
        part.run(*inputs)


def test_a_fault_that_had_nothing_to_act_on_is_named_when_it_ends():
    said = []
    on_cpu = f"bad-op:{GRAPH.tensors[GRAPH.outputs[0]].name}"
    passing = ["bad-op:SOFTMAX", on_cpu, "rejects:SOFTMAX", "rejects:TANH", "no-boot"]
    with simulated("sim-imx95", "bad-op:CONV_2D", "bad-op:PAD", say=said.append) as control:
        with on_npu(control) as load:
            control.set_faults([*passing, "rejects:ADD", f"bad-op:{RESULT.name}"])
            npu = load(MODEL)
            npu.run(*sample(npu))
        control.set_faults([])
        assert [line.split()[3] for line in said] == passing
    assert said[len(passing) :] == [
        "sim-imx95-0: the fault bad-op:PAD did nothing, since the NPU had no such operator to run"
    ]


def test_frozen_and_zero_outputs_come_and_go_on_an_open_interpreter(control, load):
    npu = load(ONE_CONV)
    a, b = sample(npu, 1), sample(npu, 2)
    of_a, of_b = npu.run(*a)[0], npu.run(*b)[0]
    assert not np.array_equal(of_a, of_b)
    for first, then, expected in ((a, b, of_a), (b, a, of_b)):
        control.set_faults(["frozen-output"])
        npu.run(*first)
        assert np.array_equal(npu.run(*then)[0], expected)
    control.set_faults(["zero-output"])
    assert set(npu.run(*a)[0].flat) == set(RESULT.zero_points)
    control.set_faults([])
    assert np.array_equal(npu.run(*a)[0], of_a)


@pytest.mark.parametrize("fault", ["rejects:CONV_2D", "needs-conversion"])
def test_an_operator_that_is_not_taken_runs_on_the_cpu(control, load, fault):
    assert len(load(ONE_CONV).nodes) == 2
    control.set_faults([fault])
    assert len(load(ONE_CONV).nodes) == 1


def test_latency_is_added_once_to_an_inference_of_many_partitions(monkeypatch):
    naps = []
    with simulated("sim-imx95", "latency:250") as control:
        npu = local_interpreter(control, YOLO.read_bytes())
        assert sum(op["op_name"] == "DELEGATE" for op in npu._get_ops_details()) > 2
        npu.allocate_tensors()
        with monkeypatch.context() as patch:
            patch.setattr(time, "sleep", naps.append)
            npu.invoke()
            npu.invoke()
    assert naps == [0.25, 0.25]


def test_slow_multiplies_the_time(control, load):
    npu = load(ONE_CONV)
    inputs = sample(npu)
    npu.run(*inputs)
    control.set_faults(["slow:2000"])
    started = time.monotonic()
    npu.run(*inputs)
    assert time.monotonic() - started > 2000 * 5e-6


def test_a_segfault_ends_the_models_process_alone(control, load):
    npu = load(MODEL)
    control.set_faults(["segfault"])
    with pytest.raises(RuntimeCrash, match="SIGSEGV"):
        npu.run(*sample(npu))
    assert control.bring_up().run("true").ok


def test_a_hang_lasts_until_the_deadline():
    with simulated("sim-imx95") as control:
        agent = Agent.start(control.bring_up().spawn, python="python3", call_timeout=2)
        npu = agent.open(MODEL, LoadOptions(delegate="libneutron_delegate.so"))
        npu.allocate_tensors()
        npu.run(*sample(npu))
        control.set_faults(["hang"])
        with pytest.raises(BoardTimeout):
            npu.run(*sample(npu))
        agent.close()


def test_a_panic_shows_on_the_console_alone_and_a_power_cycle_mends_it():
    with simulated("sim-imx95") as control, on_npu(control) as load:
        link, npu = control.bring_up(), load(MODEL)
        control.set_faults(["kernel-panic"])
        with pytest.raises(LinkLost):
            npu.run(*sample(npu))
        with pytest.raises(LinkLost):
            link.run("true")
        assert diagnose(control.console()).findings[0].id == "kernel-panic"
        assert "panic" not in control.power_cycle().run("dmesg").stdout


def test_gpu_is_a_board_whose_device_tree_disables_the_npu(control):
    status = f"cat /proc/device-tree/{control.machine.hardware.node[0]}/status"
    control.set_faults(["gpu"])
    assert control.bring_up().run(status).stdout == "disabled\0"
    control.set_faults([])
    assert control.bring_up().run(status).stdout == "okay\0"
