"""``pytest-npu run``. The manual's test runs the example of docs/applications.md."""

import pytest

from fixtures.app import SCRIPT
from fixtures.sim import DIGITS, YOLO
from pytest_npu.board.catalog import load_profile
from pytest_npu.cli import main
from pytest_npu.model import Model
from pytest_npu.stacks import get_stack
from pytest_npu.stacks.convert import convert
from pytest_npu.tap import NoCompiler

VX = "--delegate=/usr/lib/libvx_delegate.so"


@pytest.mark.parametrize(
    ("options", "words", "status", "told"),
    [
        ([], [VX], 0, "results match the CPU's (6 of 6 inferences compared).\n"),
        ([], [VX, "--distinct=1"], 0, "parity is inconclusive: the reference gives one and the"),
        (["--npu-fault=bad-op:CONV_2D"], [VX], 1, "parity-mismatch"),
        (["--npu-fault=rejects:CONV_2D", "--min-ratio=.9", "--by=macs"], [VX], 1, "90% of MACs"),
        ([], ["--delegate=/lib/libvx_delegate.so.1"], 1, "libvx_delegate.so.1"),
        (["--min-ratio=90"], [], 2, "a share from 0 to 1"),
        (["--npu-fault=no-boot"], [], 75, "did not boot"),
    ],
)
def test_exit_status_and_message(capsys, monkeypatch, tmp_path, options, words, status, told):
    monkeypatch.chdir(tmp_path)
    command = ["python3", SCRIPT.name, "--frames=6", *words, "--", DIGITS.name]
    files = [f"--file={SCRIPT}", f"--file={DIGITS}"]
    assert main(["run", "--board=sim-imx8mp", *files, *options, "--", *command]) == status
    out, err = capsys.readouterr()
    assert told in out + err
    assert status or (f"{DIGITS.name}: checksum" in out and "12 of 12 operators" in out)


@pytest.mark.parametrize(
    ("board", "options", "status", "told"),
    [
        ("sim-imx95", [], 0, "The delegate took 1 model, but no inference is proven"),
        ("sim-imx95", [f"--file={YOLO}"], 1, f"{YOLO.name}.\n  model"),
        ("sim-imx8mp", [f"--file={YOLO}"], 0, "nothing shows on which of the program's models"),
    ],
)
def test_with_no_compiler_no_more_is_said_than_was_shown(
    capsys, monkeypatch, board, options, status, told
):
    monkeypatch.setattr("pytest_npu.app.launch.build_tap", lambda *_: NoCompiler("get a compiler"))
    delegate = f"--delegate={load_profile(board).delegate}"
    command = ["python3", SCRIPT.name, "--frames=2", delegate, DIGITS.name]
    files = [f"--file={SCRIPT}", f"--file={DIGITS}"]
    assert main(["run", f"--board={board}", *files, *options, "--", *command]) == status
    out = capsys.readouterr().out
    assert told in out and out.count("get a compiler") == 1


def test_a_model_for_another_npu_stops_the_run_before_it_starts(capsys, tmp_path):
    profile = load_profile("sim-imx95-bsp6.12")
    converted = convert(Model.load(DIGITS), get_stack("neutron"), profile, None, None).model
    (model := tmp_path / "model.tflite").write_bytes(converted.data)
    started = tmp_path / "started"
    assert main(["run", "--board=sim-imx93", f"--model={model}", "--", "touch", str(started)]) == 1
    assert "wrong-target" in capsys.readouterr().out and not started.exists()
