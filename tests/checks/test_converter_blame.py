"""Blame for a model that the converter fails on, with a real program that crashes."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fixtures.parity import joined, sim_board
from fixtures.sim import DIGITS
from pytest_npu.cli import main
from pytest_npu.errors import ConverterError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import pack

#: It goes by tensors' names, so that it starts quickly, and hands back what it does not fail on.
CONVERTER = """#!{python} -S
import os, shutil, sys
if "--input" in sys.argv:
    source, output = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--input", "--output"))
    data = open(source, "rb").read()
    if {condition}:
        print("assertion failed in the tiler", flush=True)
        os.kill(os.getpid(), 9)
    if {refusal}:
        sys.exit("nothing to convert")
    shutil.copy(source, output)
"""


@pytest.fixture
def converter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_NPU_CACHE", str(tmp_path / "cache"))

    def write(condition, refusal="False"):
        path = tmp_path / "my tools" / "neutron-converter"
        path.parent.mkdir()
        path.write_text(
            CONVERTER.format(python=sys.executable, condition=condition, refusal=refusal)
        )
        path.chmod(0o755)
        return str(path)

    return write


def chain(prefix="weights"):
    graph = GraphBuilder()
    tensor = graph.input((1, 4))
    for n in range(9):
        constant = graph.constant([1.0], name=f"{prefix}{n}")
        tensor = graph.op("MUL" if n % 2 else "ADD", [tensor, constant], name=f"result{n}")
    return graph.build(tensor)


@pytest.fixture
def inspect(converter, capsys):
    def inspect(*conditions, flag="--blame", model=None):
        Path("chain.tflite").write_bytes((model or chain()).data)
        words = ["--board", "imx95-evk", "--converter", converter(*conditions), flag]
        assert main(["inspect", "chain.tflite", *words]) != 0
        return capsys.readouterr().err

    return inspect


def written():
    (path,) = Path("npu-artifacts").glob("*/model.tflite")
    return path, [op.name for op in Model.load(path).subgraphs[0].operators]


@pytest.mark.parametrize(("index", "name"), [(0, "ADD"), (5, "MUL"), (8, "ADD")])
def test_the_operator_is_named_and_the_command_fails_on_its_file(inspect, index, name):
    said = inspect(f"b'weights{index}' in data")
    assert f"{name} {index} is the first operator that the converter fails on" in said
    assert said.count("blame: converting") <= 8
    path, operators = written()
    assert operators == [name]
    command = path.with_name("command.txt").read_text()
    assert command.strip() in said
    again = subprocess.run(command, shell=True, cwd="/", capture_output=True, text=True)
    assert again.returncode
    assert again.stdout.strip() in path.with_name("converter.log").read_text() != ""
    assert "tiler" in again.stdout


def test_operators_that_fail_only_together_are_a_range(inspect):
    said = inspect("b'weights3' in data and b'weights5' in data")
    assert "The smallest range that fails is operators 3 to 5" in said
    assert written()[1] == ["MUL", "ADD", "MUL"]


def test_a_part_that_fails_in_another_way_is_not_blamed(inspect):
    assert "ADD 6 is the first" in inspect("b'weights6' in data", "b'weights5' not in data")


def test_another_subgraph_is_searched_too(inspect):
    said = inspect("b'other3' in data", model=pack(joined(chain(), chain("other"))))
    assert re.search(r"MUL 3 is the first.*\n.*result3, in subgraph 1", said)


def test_a_converter_that_always_fails_accuses_no_operator(inspect):
    said = inspect("True")
    assert "no operator stands out" in said
    assert "is the first" not in said


def test_a_failure_that_no_part_shows_accuses_no_operator(inspect):
    said = inspect(
        "b'weights0' in data and b'other0' in data", model=pack(joined(chain(), chain("other")))
    )
    assert "No operator is to blame" in said
    assert not Path("npu-artifacts").exists()


def test_the_search_waits_to_be_asked(inspect):
    assert "add --blame" in inspect("True", flag="--convert")
    assert not Path("npu-artifacts").exists()


def test_a_test_that_cannot_load_its_model_gets_the_blame(converter):
    graph = Model.load(DIGITS).subgraphs[0]
    op = next(op for op in graph.operators if op.name == "DEPTHWISE_CONV_2D")
    program = converter(f"{graph.tensors[op.inputs[1]].name.encode()!r} in data")
    with sim_board("sim-imx95-bsp6.12", Path("npu-artifacts")) as board:
        board.begin()
        for blame, said in ((False, "--npu-blame"), (True, f"{op.name} {op.index} is the first")):
            board.settings = replace(board.settings, converter=program, convert=True, blame=blame)
            with pytest.raises(ConverterError, match=f"(?s)signal 9.*{said}"):
                board.interpreter(DIGITS)
    assert written()[1] == [op.name]
