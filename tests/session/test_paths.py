import shutil

import numpy as np

from fixtures.sim import DIGITS
from pytest_npu.session.paths import located_parity


def test_parity_finds_its_files_from_another_folder(project):
    with np.load(DIGITS.with_name("digits_samples.npz")) as samples:
        np.save(project.path / "x.npy", samples["x"][::8])
        np.save(project.path / "y.npy", samples["y"][::8])
    shutil.copy(DIGITS, project.path / "m.tflite")
    project.tests(
        """
        @pytest.fixture
        def npu(npu_interpreter, tmp_path, monkeypatch):
            monkeypatch.chdir(tmp_path)
            return npu_interpreter("m.tflite")
        def test_compare(npu): npu.assert_parity("x.npy", labels="y.npy", reference="m.tflite")
        def test_blame(npu): assert npu.blame([Path("x.npy")]) is None
        @requires_parity("x.npy", reference="m.tflite")
        def test_marker(npu): npu.run(*zeros(npu))
        def test_missing(npu): npu.assert_parity("absent.npy")
        """
    )
    result = project.run("--board", "sim-imx95")
    assert list(result.outcomes.values()) == ["passed", "passed", "passed", "failed"]
    assert "absent.npy" in result.texts["test_missing"]


def test_the_current_folder_comes_first_and_words_are_no_paths(tmp_path, monkeypatch):
    for name in ("board", "here"):
        (tmp_path / name).mkdir()
    for name in ("x.npy", "here/x.npy"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "here")
    arguments = {"inputs": ["board", "x.npy"], "reference": "board", "preprocess": len}
    assert located_parity(arguments, tmp_path) == arguments
    assert located_parity({"inputs": "board"}, tmp_path) == {"inputs": str(tmp_path / "board")}


def test_an_empty_path_is_not_taken_for_the_root(tmp_path):
    assert located_parity({"inputs": ""}, tmp_path) == {"inputs": ""}
