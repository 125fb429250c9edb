"""Damaged and outsized models. The fuzzing runs in a child, under a cap on memory and CPU time."""

import os
import random
import resource
import struct
import subprocess
import sys
from collections import Counter

import pytest

from pytest_npu.errors import ModelError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.model.tflite.edit import cut, cut_operators, expose, pack, promote, repair, unpack
from pytest_npu.model.tflite.probe import probe_model
from pytest_npu.model.tflite.splice import MODEL, SUBGRAPH, Splice

EDGES = [0, 1, 4, 0x7F, 0xFFFF, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFC, 0xFFFF_FFFF]


def mutate(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 8])):
        position = dice.randrange(len(data) // 4) * 4
        (old,) = struct.unpack_from("<I", data, position)
        near = (old + dice.choice([-8, -4, -1, 1, 4, 8, 1 << 16])) % (1 << 32)
        new = dice.choice([near, near, dice.choice(EDGES), dice.randrange(len(data))])
        struct.pack_into("<I", data, position, new)
    return data


def ask(model):
    for graph in model.subgraphs:
        assert sum(map(graph.macs, graph.operators)) >= 0
        assert len(graph.between(graph.inputs, graph.outputs)) <= len(graph.operators)
    assert model.reachable[0] == 0
    assert {model.stateful, model.quantized} <= {True, False}
    return [tensor.array() for tensor in model.subgraphs[0].tensors if tensor.is_constant]


USES = [
    ask,
    repair,
    lambda model: Model.load(expose(model, range(len(model.subgraphs[0].tensors))).data),
    lambda model: cut(model, model.subgraphs[0].inputs, model.subgraphs[0].outputs),
    lambda model: cut_operators(model, [0]),
    lambda model: promote(model, len(model.subgraphs) - 1),
    lambda model: pack(unpack(model)),
]


def fuzz(data, rounds):
    """Print how many mutants were used and refused. Any error but ``ModelError`` ends it."""
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30 + rounds // 20,) * 2)
    dice, counts = random.Random(0), Counter()
    for _ in range(rounds):
        try:
            model = Model.load(mutate(data, dice))
            for use in dice.sample(USES, 3):
                use(model)
            counts["used"] += 1
        except ModelError:
            counts["refused"] += 1
    print(counts["used"], counts["refused"])


@pytest.mark.parametrize("name", ["probe", "multi_subgraphs_while", "w8_a16_k_einsum"])
def test_a_damaged_model_is_usable_or_refused(public_model, name):
    data = probe_model().data if name == "probe" else public_model(name).read_bytes()
    child = subprocess.run(
        [sys.executable, __file__, "400"],
        input=data,
        capture_output=True,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )
    assert child.returncode == 0, child.stderr.decode()
    assert min(map(int, child.stdout.split())) > 40


def test_a_small_file_cannot_expand_without_limit():
    graph = GraphBuilder()
    splice = Splice(graph.build(graph.input([1], name="x" * 100_000)).data)
    (table,) = splice.root.tables(2)
    tensors = splice.tables([splice.old(table.tables(0)[0])] * 50_000)
    graphs = splice.tables([splice.changed(table, {0: tensors}, SUBGRAPH)])
    with pytest.raises(ModelError, match="same bytes over and over"):
        Model.load(splice.finish(splice.changed(splice.root, {2: graphs}, MODEL)))


def test_a_cycle_ends_the_walk():
    graph = GraphBuilder()
    a, b = graph.tensor([1]), graph.tensor([1])
    graph.op("RELU", [a], b)
    graph.op("RELU", [b], a)
    assert graph.build(b).subgraphs[0].between([], [b]) == [0, 1]


def test_a_graph_of_7000_operators_needs_no_recursion():
    graph = GraphBuilder()
    x = graph.input([1])
    for _ in range(7000):
        x = graph.op("RELU", [x])
    model = graph.build(x)
    assert len(model.subgraphs[0].between([0], [x])) == 7000
    assert len(expose(model, range(x)).subgraphs[0].outputs) == 7001
    assert len(cut(model, [3500], [3510]).data) < len(model.data) / 100


if __name__ == "__main__":
    fuzz(sys.stdin.buffer.read(), int(sys.argv[1]))
