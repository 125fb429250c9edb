"""Text files give the same result however an editor or a terminal program saved them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_npu.board.catalog import load_profile
from pytest_npu.cli import main
from pytest_npu.errors import UsageError
from pytest_npu.files import decode

PROFILE = "extend: imx95-evk\nuser: torizon\n"
LOG = (Path(__file__).parent.parent / "fixtures/logs/neutron-old-library.log").read_text()
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "latin-1-comment": lambda text: f"# Jürgen's café\n{text}".encode("latin-1"),
    "bom-and-latin-1": lambda text: text.encode("utf-8-sig") + b"# caf\xe9\n",
    "utf-16": lambda text: f"# 温度\n{text}".replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-le-no-bom": lambda text: text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be-no-bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}
CAPTURED = {
    "one-nul": lambda text: b"\0" + text.encode(),
    "many-nuls": lambda text: bytes(5000) + text.encode(),
    "nuls-and-noise": lambda text: bytes(8) + b"\xff\x80\x1b[0m\n" + text.encode(),
    "utf-16-cut-short": lambda text: text.encode("utf-16")[:-1],
    "utf-32-be": lambda text: f"\ufeff{text}".encode("utf-32-be"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_profile_opens(saved, tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes(SAVED[saved](PROFILE))
    assert (load_profile(path).stack, load_profile(path).user) == ("neutron", "torizon")


@pytest.mark.parametrize("saved", SAVED | CAPTURED)
def test_a_log_opens(saved, tmp_path, capsys):
    (path := tmp_path / "serial.log").write_bytes((SAVED | CAPTURED)[saved](LOG))
    assert main(["explain", "--json", str(path)]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["id"] == "driver-mismatch"


def test_utf_8_with_a_few_bad_bytes_stays_utf_8():
    assert decode("é 温度".encode() + b"\xff\xc3 ok") == "é 温度\ufffd\ufffd ok"


def test_a_file_with_a_zeroed_block_is_refused(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes(PROFILE.encode() + bytes(512))
    with pytest.raises(UsageError, match="#x0000"):
        load_profile(path)


def test_the_decoder_is_not_imported_by_a_run_that_names_no_board(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.pytest-npu]\nmin_ratio = 0.5\n")
    test = "import sys\ndef test_it(): assert 'webencodings' not in sys.modules\n"
    (tmp_path / "test_it.py").write_text(test)
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, check=True)
