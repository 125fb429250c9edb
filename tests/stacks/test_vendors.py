"""What each stack reads in a model's header and on a board."""

import pytest

from fixtures.sim import local_interpreter, simulated
from fixtures.sketch import sketch
from pytest_npu.board.catalog import load_profile
from pytest_npu.board.info import BoardInfo
from pytest_npu.model import Model
from pytest_npu.model.tflite.probe import probe_model
from pytest_npu.stacks import Compiler, compiler_of, get_stack
from pytest_npu.stacks.kernel import interrupt_counts, shows_work

NEUTRON = get_stack("neutron")
IMX95 = load_profile("imx95-evk")


def neutron_model(version="3.2.2", target="imx95"):
    lines = ["Converted with eIQ neutron-compiler", f"Version: {version}+0X1c933f1b"]
    return sketch("y = NPU(x)", description="\n".join([*lines, f"Target: {target}", "TOSA: 1.1"]))


def verdicts(model, board, **info):
    profile = load_profile(board)
    found = get_stack(profile.stack).check_model(model, profile, BoardInfo(board, **info))
    return [(finding.id, finding.severity) for finding in found]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "ds_cnn_s_neutron_mcxn",
            ("neutron", "neutron-converter", "1.2.0", "MCX N94x", "0x1c933f1b"),
        ),
        ("person_detect_vela", ("ethos-u", "vela", "3.11.0", "ethos-u55-256")),
        ("face_detection_ptq_vela", ("ethos-u", "vela", None, "ethos-u65-256")),
        ("mobilenet_v1_0.25_128_quant_edgetpu", ("edgetpu", "edgetpu_compiler", None, "Edge TPU")),
    ],
)
def test_real_headers(public_model, name, expected):
    assert compiler_of(Model.load(public_model(name))) == Compiler(*expected)


def test_the_newer_neutron_header_and_none_at_all():
    expected = Compiler("neutron", "neutron-compiler", "3.2.2", "imx95", "0x1c933f1b")
    assert compiler_of(neutron_model()) == expected
    bare = sketch("y = NPU(x)")
    assert (compiler_of(bare).target, compiler_of(bare).microcode) == (None, "0x1c933f1b")
    assert verdicts(bare, "imx95-evk") == []


@pytest.mark.parametrize(
    ("target", "board", "wrong"),
    [
        ("imx95", "verdin-imx95", False),
        ("imx952", "imx95-evk", True),
        ("imxrt700", "imx95-evk", True),
        ("unheard-of", "imx95-evk", False),
        ("imx95", "imx93-evk", True),
        ("imx95", "imx8mp-evk", True),
        ("imx95", "teflon", True),
        ("imx95", "edgetpu", True),
        ("imx95", "generic", False),
    ],
)
def test_only_a_certain_wrong_target_is_an_error(target, board, wrong):
    assert verdicts(neutron_model(target=target), board) == [("wrong-target", "error")] * wrong


@pytest.mark.parametrize(
    ("version", "info", "warned"),
    [
        ("3.2.2", {"versions": {"neutron-driver": "3.0.0+0X7dbce418"}}, True),
        ("3.2.2", {"versions": {"neutron-driver": "3.0.0+0X1c933f1b"}, "bsp": "6.12.34"}, False),
        ("3.2.2", {"bsp": "6.18.2_1.0.0"}, True),
        ("3.2.2", {"bsp": "6.18.37_2.1.0"}, False),
        ("2.2.3", {"bsp": "6.18.20"}, True),
        ("2.2.3", {"bsp": "6.12.49_2.2.0"}, False),
        ("2.2.3", {"bsp": "7.0.1"}, False),
    ],
)
def test_a_version_mismatch_is_a_warning(version, info, warned):
    found = verdicts(neutron_model(version), "imx95-evk", **info)
    assert found == [("microcode-mismatch", "warning")] * warned


@pytest.mark.parametrize(
    ("board", "bsp", "dtype", "expected"),
    [
        ("imx95-evk", "6.6.52", "int8", None),
        ("imx95-evk", None, "int8", None),
        ("imx95-evk", "6.12.20_2.0.0", "int8", "model-not-converted"),
        ("imx95-evk", "6.12.20_2.0.0", "float32", "not-quantized"),
        ("imx93-evk", "6.12.20_2.0.0", "int8", None),
        ("edgetpu", None, "int8", "model-not-converted"),
    ],
)
def test_hints_for_plain_models(board, bsp, dtype, expected):
    found = verdicts(sketch("y = TANH(x)", dtype), board, bsp=bsp)
    assert found == ([(expected, "warning")] if expected else [])


def test_float_is_only_noted_where_it_may_run():
    assert verdicts(sketch("y = TANH(x)", "float32"), "imx8mp-evk") == [("not-quantized", "note")]


def test_early_silicon_is_noted_only_with_a_late_bsp():
    assert NEUTRON.check_silicon(BoardInfo("b", revision="1.1", bsp="6.12.34"))[0].suspected
    assert NEUTRON.check_silicon(BoardInfo("b", revision="1.1", bsp="6.6.52")) == []
    assert NEUTRON.check_silicon(BoardInfo("b", revision="2.0", bsp="6.12.34")) == []


def test_the_drivers_version_is_read_from_its_library():
    with simulated("sim-imx95-bsp6.12") as control:
        assert "+0X" in NEUTRON.versions(control.bring_up(), IMX95)["neutron-driver"]
        control.bring_up().run("rm /usr/lib/libNeutronDriver.so")
        assert NEUTRON.versions(control.bring_up(), IMX95) == {}


@pytest.mark.parametrize(
    ("faults", "env", "seen"),
    [((), {}, None), (("gpu",), {}, "disabled"), ((), {"USE_GPU_INFERENCE": "1"}, "=1")],
)
def test_the_vx_delegate_on_the_gpu(faults, env, seen):
    stack, profile = get_stack("vx"), load_profile("imx8mp-evk")
    with simulated("sim-imx8mp", *faults) as control:
        found = stack.check_board(control.bring_up(), profile, stack.environment(profile) | env)
    assert [(f.id, f.severity) for f in found] == [("gpu-not-npu", "error")] * bool(seen)
    assert all(seen in finding.evidence for finding in found)


def test_a_hidden_device_tree_is_not_called_a_missing_npu():
    stack, profile = get_stack("vx"), load_profile("imx8mp-evk")
    with simulated("sim-imx8mp") as control:
        link = control.bring_up()
        assert link.run("rm -r /proc/device-tree/").returncode == 0
        (found,) = stack.check_board(link, profile, {})
    assert (found.id, found.severity) == ("evidence-unavailable", "error")


def test_only_the_npus_interrupt_is_counted():
    table = """\
           CPU0       CPU1
 45:        900          1     GICv3  35 Level     galcore:0
210:          7          5     GICv3  45 Level     galcore:3d-1
IPI0:         3          3       Rescheduling interrupts
"""
    assert interrupt_counts(table, get_stack("vx").interrupt) == {"interrupts of galcore:3d-1": 12}


@pytest.mark.parametrize(
    ("board", "shown", "work"),
    [
        ("sim-imx95", "boots of neutron", False),
        ("sim-imx93", "mailbox", False),
        ("sim-imx8mp", "galcore", True),
    ],
)
def test_kernel_evidence(board, shown, work):
    profile = load_profile(board)
    stack = get_stack(profile.stack)
    with simulated(board) as control:
        link = control.bring_up()
        before = stack.counters(link, profile)
        assert stack.kernel_evidence(before, stack.counters(link, profile), "", "") == []
        interpreter = local_interpreter(control, probe_model().data)
        interpreter.allocate_tensors()
        interpreter.invoke()
        after, log = stack.counters(link, profile), link.run("dmesg").stdout
    evidence = stack.kernel_evidence(before, after, log, "")
    assert shown in " ".join(evidence)
    assert any(map(shows_work, evidence)) == work


def test_a_cycle_count_of_zero_confirms_nothing():
    evidence = get_stack("ethos-u").kernel_evidence
    assert evidence({}, {}, "", "Ethos-u cycle counter: 0\n") == []
    (cycles,) = evidence({}, {}, "", "Ethos-u cycle counter: 3607420\n")
    assert "3607420" in cycles
    assert shows_work(cycles)
