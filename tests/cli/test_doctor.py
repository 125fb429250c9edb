"""``pytest-npu doctor`` on simulated boards, sound and faulty."""

import json
import socket

import pytest

from pytest_npu.cli import main


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def doctor(board, *words):
        status = main(["doctor", "--board", board, *map(str, words)])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return doctor


@pytest.mark.parametrize("board", ["sim-imx95", "sim-imx93", "sim-imx8mp"])
def test_a_sound_board(doctor, board):
    status, record = doctor(board, "--json")
    assert (status, record["verdict"]) == (0, "The NPU works.")
    assert {finding["severity"] for finding in record["findings"]} <= {"note"}
    assert record["board"]["simulated"]


@pytest.mark.parametrize(
    ("board", "fault", "step", "finding"),
    [
        ("sim-imx95", "ioctl-mismatch", "inference", "driver-mismatch"),
        ("sim-imx93", "npu-timeout", "inference", "npu-timeout"),
        ("sim-imx8mp", "delegate-missing", "delegate", "delegate-missing"),
        ("sim-imx8mp", "gpu", "device", "gpu-not-npu"),
        ("sim-imx93", "device-permission", "device", "device-unavailable"),
        ("sim-imx95", "zero-output", "parity", "parity-mismatch"),
        ("sim-imx95", "frozen-output", "parity", "parity-mismatch"),
        ("sim-imx95", "segfault", "inference", "runtime-crash"),
        ("sim-imx93", "remoteproc-crash", "inference", "remoteproc-crash"),
        ("sim-imx95", "kernel-panic", "inference", "kernel-panic"),
        ("sim-imx95", "no-boot", "link", "board-lost"),
    ],
)
def test_a_faulty_board(doctor, tmp_path, board, fault, step, finding):
    status, text = doctor(board, "--npu-fault", fault, "--report", "report.md")
    assert status == 1
    assert f"The {step} step failed: {finding}." in text
    assert finding in (tmp_path / "report.md").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]


@pytest.mark.parametrize(
    "words",
    [["sim-imx95", "--npu-fault", "needs-conversion"], ["sim-imx95-bsp6.12"], ["./unknown.yaml"]],
    ids=" ".join,
)
def test_a_bsp_that_takes_only_converted_models_works_and_ends_with_that(doctor, tmp_path, words):
    (tmp_path / "unknown.yaml").write_text("extend: sim-imx95-bsp6.12\nbsp: mainline")
    status, text = doctor(*words)
    assert (status, "model-not-converted: from BSP 6.12" in text) == (0, True)
    assert text.endswith(
        "The NPU works, but a plain model would run on the CPU: model-not-converted.\n"
    )


def test_a_plain_model_that_the_user_names_fails_there(doctor, public_model):
    status, text = doctor("sim-imx95-bsp6.12", "--model", public_model("kws_int8"))
    assert (status, "The delegation step failed: model-not-converted." in text) == (1, True)


def test_a_microcode_mismatch_is_named(doctor):
    _, record = doctor("sim-imx95-bsp6.12", "--npu-fault", "microcode-mismatch", "--json")
    assert record["findings"][0]["id"] == "microcode-mismatch"
    assert not record["verdict"].startswith("The NPU works")


def test_without_a_converter_the_model_is_not_checked(doctor):
    status, text = doctor("sim-imx95-bsp6.12", "--converter", "absent")
    assert status == 0
    assert "not checked  delegation" in text
    assert "no model was run on the NPU" in text


def test_a_model_that_the_user_names(doctor, public_model):
    status, text = doctor("sim-imx93", "--model", public_model("person_detect_vela"))
    assert (status, "The load step failed: wrong-target" in text) == (1, True)
    status, text = doctor("sim-imx95", "--model", public_model("kws_int8"))
    assert (status, "11 of 13 operators" in text) == (0, True)


def test_the_report_names_no_host_or_serial(doctor, tmp_path):
    doctor("sim-imx95", "--npu-fault", "ioctl-mismatch", "--report", "out/report.md")
    report = (tmp_path / "out/report.md").read_text()
    assert "Invalid ioctl" in report and "revision" in report and "SIMULATED" in report
    for private in (socket.gethostname(), "imx95evk", "51A10000C0FFEE00"):
        assert private not in report.split()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--source", "a.tflite"], "--source needs --model"),
        (["--model", "a.tflite"], "cannot read model"),
        (["--report", "."], "names the text file"),
        (["--npu-fault", "typo"], "no such fault"),
        (["--board", "imx95-evk", "--npu-fault", "hang"], "need a simulated board"),
    ],
)
def test_bad_usage(doctor, words, said):
    status, text = doctor("sim-imx95", *words)
    assert (status, said in text) == (2, True)


def test_a_cache_that_cannot_be_made_is_named_and_costs_nothing(
    doctor, tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYTEST_NPU_CACHE", str(tmp_path / "file"))
    status, _ = doctor("sim-imx95-bsp6.12")
    assert (status, "PYTEST_NPU_CACHE" in caplog.text) == (0, True)


def test_a_board_that_nothing_locates_is_bad_usage(doctor):
    status, printed = doctor("imx95-evk")
    assert (status, "--npu-host" in printed, "power" in printed) == (2, True, False)
