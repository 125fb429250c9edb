import runpy
import shutil
import tomllib
from pathlib import Path

import pytest

# pytester forgets the modules that a test imports, and numpy cannot be imported twice.
import pytest_npu.cli.init  # noqa: F401
from pytest_npu.cli import main


def test_what_it_writes_passes_and_catches_a_fallback(workspace, capsys):
    workspace.mkdir("tests")
    shutil.copy("models/digits.tflite", 'models/it\'s "odd" é\\.tflite')
    assert main(["init"]) == 0
    assert "Next: pytest tests/test_npu.py --board sim-imx95" in capsys.readouterr().out
    boards = ("--board=sim-imx95", "--board=sim-imx95-bsp6.12")
    result = workspace.runpytest_subprocess(*boards, "--npu-models=models/d*", "-k", "not latency")
    result.assert_outcomes(passed=4, failed=4, deselected=2)


def test_it_overwrites_nothing(workspace, capsys):
    old = b'[project]\r\nname = "mine"  # kept'
    Path("pyproject.toml").write_bytes(old)
    assert main(["init"]) == 0
    new = Path("pyproject.toml").read_bytes()
    assert new.startswith(old + b"\r\n\r\n")
    assert tomllib.loads(new.decode())["tool"]["pytest-npu"]["min_ratio"] == 0.9
    Path("test_npu.py").write_text("mine")
    assert main(["init"]) == 0
    assert (Path("test_npu.py").read_text(), Path("pyproject.toml").read_bytes()) == ("mine", new)
    assert capsys.readouterr().out.count("as it is") == 2


def test_environments_and_broken_files_are_left_out(workspace, capsys):
    for folder in (".hidden", "env"):
        shutil.copy("models/digits.tflite", workspace.mkdir(folder))
    Path("env/pyvenv.cfg").touch()
    Path("models/empty.tflite").touch()
    assert main(["init", str(workspace.path)]) == 0
    assert runpy.run_path("test_npu.py")["MODELS"] == ["models/digits.tflite"]
    assert "Left out: model models/empty.tflite is empty" in capsys.readouterr().out


def test_converted_and_float_models_are_marked(pytester, public_model):
    for name in ("face_detection_ptq", "face_detection_ptq_vela", "resnet8_float"):
        shutil.copy(public_model(name), pytester.path)
    assert main(["init"]) == 0
    found = [(*p.values, p.marks[0].name) for p in runpy.run_path("test_npu.py")["MODELS"]]
    assert found == [
        ("face_detection_ptq_vela.tflite", "only_on"),
        ("resnet8_float.tflite", "skip"),
    ]
    table = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["pytest-npu"]
    assert table["models"] == {
        "face_detection_ptq_vela.tflite": {"only_on": "ethos-u"},
        "resnet8_float.tflite": {"skip": "not quantized"},
    }
    result = pytester.runpytest_subprocess("--board=sim-imx95", "--npu-models=res*", "-k", "resnet")
    result.assert_outcomes(skipped=4, deselected=1)


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["empty"], "", "no usable .tflite model"),
        (["absent"], "", "is not a folder"),
        (["--board", "imx95"], "", "imx95-evk"),
        ([], "[broken", "cannot add [tool.pytest-npu] to pyproject.toml"),
    ],
)
def test_an_error_writes_nothing(workspace, capsys, arguments, settings, words):
    workspace.mkdir("empty")
    Path("pyproject.toml").write_text(settings)
    assert main(["init", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert not list(workspace.path.rglob("test_npu.py"))
    assert Path("pyproject.toml").read_text() == settings
