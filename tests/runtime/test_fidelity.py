"""A remote interpreter cannot be told from the board's own."""

import inspect
import json
import subprocess

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from fixtures.agent import BOARD_PYTHON, HERE, doubler, start, tour
from pytest_npu.errors import BoardError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import pack, unpack
from pytest_npu.runtime import RemoteInterpreter


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    folder = tmp_path_factory.mktemp("board")
    with start(folder, python=BOARD_PYTHON, env=["PYTHONPATH="], silence_timeout=120) as agent:
        yield agent


def strings():
    graph = GraphBuilder()
    words = graph.input((3,), name="words")
    root = unpack(graph.build(graph.op("GATHER", [words, graph.constant([2, 0])], shape=(2,))))
    for index in (*root.subgraphs[0].inputs, *root.subgraphs[0].outputs):
        root.subgraphs[0].tensors[index].type = schema.TensorType.STRING
    return pack(root, "strings")


def shaped_by_data():
    graph = GraphBuilder()
    x = graph.input((1, 8))
    above = graph.op("GREATER", [x, graph.constant(0.8)], graph.tensor((1, 8), "bool"))
    return graph.build([graph.op("WHERE", [above], graph.tensor((1, 2), "int64")), above])


def input_is_output():
    graph = GraphBuilder()
    x = graph.input((1, 4))
    doubled = graph.op("ADD", [x, x])
    return graph.build([doubled, x, doubled])


BUILT = {
    "strings": strings,
    "shaped_by_data": shaped_by_data,
    "input_is_output": input_is_output,
    "scalar": lambda: doubler(()),
    "int64": lambda: doubler((2, 3), "int64"),
    "empty": lambda: doubler((1, 0)),
}


def assert_same_tours(board, paths):
    command = [BOARD_PYTHON, HERE / "tour.py", board.runtime.split()[0], *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    ran = 0
    for path, local in json.loads(done.stdout).items():
        model = Model.load(path)
        if local is None:
            with pytest.raises(BoardError, match=f"cannot load .*{model.path.name}: ."):
                board.open(model)
            continue
        with board.open(model) as interpreter:
            remote = json.loads(json.dumps(tour.tour(interpreter, len(model.data))))
            ran += interpreter.invocations > 0
        for step, (ours, theirs) in enumerate(zip(remote, local, strict=False)):
            assert ours == theirs, f"{path}, step {step}"
        assert len(remote) == len(local)
    return ran


def test_every_public_model_behaves_as_it_does_locally(board, shared):
    assert assert_same_tours(board, sorted(shared("models").glob("*.tflite"))) >= 15


@pytest.mark.parametrize("name", BUILT)
def test_unusual_tensors_behave_as_they_do_locally(board, name, tmp_path):
    (tmp_path / "built.tflite").write_bytes(BUILT[name]().data)
    assert assert_same_tours(board, [tmp_path / "built.tflite"]) == 1


def test_it_has_every_public_method_with_the_same_parameters():
    for name, method in inspect.getmembers(Interpreter, inspect.isfunction):
        if not name.startswith("_"):
            ours = inspect.signature(getattr(RemoteInterpreter, name)).parameters.values()
            theirs = inspect.signature(method).parameters.values()
            assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("kind", [np.bytes_, np.str_, object])
def test_strings_of_any_kind_come_back_as_bytes(board, kind):
    with board.open(strings()) as interpreter:
        interpreter.allocate_tensors()
        (words,) = interpreter.run(np.array(["a", "", "long word"], kind))
    assert words.tolist() == [b"long word", b"a"]


def test_run_gives_an_empty_output_its_shape(board):
    with board.open(shaped_by_data()) as interpreter:
        interpreter.allocate_tensors()
        shapes = [interpreter.run(np.full((1, 8), x, np.float32))[0].shape for x in (1, 0, 1)]
    assert shapes == [(8, 2), (0, 2), (8, 2)]
