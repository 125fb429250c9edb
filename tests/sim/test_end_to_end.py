"""The simulated boards as a user meets them: through pytest."""

import re
import shutil

import pytest

from fixtures.project import EXAMPLE
from fixtures.sim import DIGITS, YOLO
from pytest_npu.sim.faults import FAULTS

IN_TURN = """
CASES = [pytest.param(name, marks=[npu_fault(name)] if name else []) for name in {faults}]

@pytest.mark.parametrize("fault", CASES)
@requires_delegation(min_ratio=0.9)
def test_model(npu_interpreter, remoteproc, fault):
    npu_interpreter(MODEL).assert_parity()
    remoteproc.assert_healthy()
"""
#: The findings that each fault must lead to. The first board has all; the others, what differs.
BOARDS = {
    "sim-imx95": {
        "ioctl-mismatch": "driver-mismatch",
        "microcode-mismatch": "microcode-mismatch",
        "needs-conversion": "model-not-converted",
        "npu-timeout": "npu-timeout",
        "delegate-missing": "delegate-missing",
        "device-permission": "device-unavailable",
        "gpu": "device-unavailable",
        "rejects:CONV_2D": "low-delegation",
        "frozen-output": "parity-mismatch",
        "zero-output": "parity-mismatch",
        "segfault": "runtime-crash",
        "remoteproc-crash": "remoteproc-crash",
        "kernel-panic": "kernel-panic",
    },
    "sim-imx95-bsp6.12 --npu-convert": {
        "rejects:CONV_2D": "low-delegation",
        "bad-op:CONV_2D": "parity-mismatch",
    },
    "sim-imx93": {"npu-timeout": "npu-timeout", "microcode-mismatch": "wrong-target"},
    "sim-imx8mp": {"gpu": "gpu-not-npu", "needs-conversion": "cpu-fallback"},
}


@pytest.fixture(autouse=True)
def _no_file_is_left(project, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def manual(pytestconfig):
    return (pytestconfig.rootpath / "docs/simulated-boards.md").read_text()


def block(manual, language):
    return re.search(f"```{language}\n(.*?)```", manual, re.DOTALL)[1]


@pytest.mark.parametrize("board", BOARDS)
def test_each_fault_is_red_with_its_finding_and_the_next_test_is_green(project, board):
    faults = [each for fault in BOARDS[board] for each in (fault, "")]
    project.tests(IN_TURN.format(faults=faults))
    rows = project.run("--board", *board.split()).rows
    assert [row["outcome"] for row in rows] == ["failed", "passed"] * len(BOARDS[board])
    causes = [re.search(r"cause +([\w-]+)", row["text"])[1] for row in rows[::2]]
    assert dict(zip(BOARDS[board], causes, strict=True)) == BOARDS[board]


def test_a_misspelt_bad_op_is_red_even_inside_a_converted_model(project):
    project.tests(EXAMPLE)
    result = project.run("--board=sim-imx95-bsp6.12", "--npu-convert", "--npu-fault=bad-op:conv_2d")
    assert result.ret == 1
    assert "Did you mean 'CONV_2D'?" in result.texts["test_model"]


def test_converted_detector_and_int8_mobilenet_pass_where_plain_ones_fail(project, public_model):
    models = [str(YOLO), str(public_model("mobilenet_v1_0.25_128_quant"))]
    flags = "[--convert-inputs-uint8-to-int8, --convert-outputs-uint8-to-int8]"
    project.write("int8.yaml", f"extend: sim-imx95-bsp6.12\nconverter: {{args: {flags}}}")
    project.tests(f"""
        @pytest.mark.parametrize("convert", [True, False])
        @pytest.mark.parametrize("model", {models})
        @requires_delegation(min_ratio=0.99, by="macs")
        def test_model(npu_interpreter, model, convert):
            npu = npu_interpreter(model, convert=convert)
            if convert:
                assert zeros(npu)[0].dtype != "uint8"
                npu.assert_parity()
    """)
    rows = project.run("--board=./int8.yaml").rows
    assert [row["outcome"] for row in rows] == ["passed", "failed"] * 2
    assert all("model-not-converted" in row["text"] for row in rows[1::2])


def test_the_manuals_examples_work(project, manual):
    shutil.copy(DIGITS, project.path / "model.tflite")
    project.write("test_it.py", block(manual, "python"))
    project.run("--board=sim-imx95").assert_outcomes(passed=1)
    project.write("board-configs/hanging.yaml", block(manual, "yaml"))
    project.tests(EXAMPLE)
    result = project.run("--board=hanging")
    result.assert_outcomes(failed=1)
    assert "npu-timeout" in result.texts["test_model"]


def test_the_manual_lists_every_fault(manual):
    tables = re.findall(r"^\| (?:Fault \||Setting \| Arithmetic).*?\n\n", manual, re.M | re.S)
    assert set(re.findall(r"^\| `([a-z0-9-]+)", "".join(tables), re.M)) == set(FAULTS)


def test_the_vendors_own_vela_file_runs_though_the_hosts_runtime_refuses_it(project, public_model):
    project.tests(
        f"""
        @requires_delegation(min_ratio=0.96)
        def test_it(npu_interpreter):
            npu = npu_interpreter({str(public_model("face_detection_ptq_vela"))!r})
            assert (npu.delegation.npu_ops, npu.delegation.total_ops) == (73, 76)
            npu.assert_parity()
        """
    )
    assert project.run("--board", "sim-imx93").outcomes == {"test_it": "passed"}
