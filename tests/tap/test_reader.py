"""The record is whatever a program left there."""

import os
import random
import shutil
import struct
import tracemalloc
from dataclasses import replace

import pytest

from fixtures.sim import DIGITS, YOLO
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import cut_operators
from pytest_npu.tap import fingerprint, read_record


@pytest.fixture(scope="module")
def recorded(tap):
    return tap.run(tap.classify("native", "--frames=1", YOLO)).folder


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "record")


def is_incomplete(record):
    return bool(record.doubts) or record.graphs[0].samples_lost == 1


@pytest.mark.parametrize("name", ["run", "graph-0", "sample-0-0"])
def test_a_file_that_is_cut_short_or_no_file(folder, recorded, name):
    path, data = folder / name, (folder / name).read_bytes()
    assert not is_incomplete(read_record(folder))
    for size in (0, 5, 8, 24, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        assert is_incomplete(read_record(folder))
    os.truncate(path, 1 << 40)
    assert is_incomplete(read_record(folder))
    for make in (os.mkfifo, lambda path: path.symlink_to(recorded / name), os.mkdir):
        path.unlink()
        make(path)
        assert is_incomplete(read_record(folder))


def test_damage_gives_no_error_and_takes_little_memory(folder):
    rng = random.Random(0)
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    numbers = [0, 1, 9, 255, -1, -2, 2**31 - 1, -(2**31), 2**20]
    outcomes = set()
    tracemalloc.start()
    try:
        for _ in range(300):
            path = rng.choice(list(files))
            data = bytearray(files[path])
            for _ in range(rng.randint(1, 3)):
                # The sizes and indices are near the ends of each file.
                near = rng.choice([rng.randrange(96), -4 - rng.randrange(900)]) % len(data) & ~3
                struct.pack_into("<i", data, min(near, len(data) - 4), rng.choice(numbers))
            path.write_bytes(data)
            outcomes.add(is_incomplete(read_record(folder)))
            path.write_bytes(files[path])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outcomes == {True, False}
    assert peak < 20 << 20


def test_foreign_text_is_made_printable(tap):
    done = tap.run(
        [tap.programs.native, "--delegate=/\x1b[2J\n/a_delegate.so", "--swallow", DIGITS]
    )
    assert done.record.failed_loads[0].name == "/\\x1b[2J\\n/a_delegate.so"


def test_one_changed_weight_changes_the_fingerprint():
    model = Model.load(DIGITS)
    weights = max((it.data for it in model.subgraphs[0].tensors), key=len)
    data = bytearray(model.data)
    data[data.index(weights) + len(weights) // 2] ^= 1
    assert fingerprint(Model.load(data))[0].content != fingerprint(model)[0].content


def test_the_same_weights_at_another_size_do_not_vouch_for_each_other(recorded):
    small = cut_operators(Model.load(DIGITS), [0])
    graph = small.subgraphs[0]
    source = graph.tensors[graph.inputs[0]]
    tensors = tuple(
        replace(it, shape=(1, 99, 99, 1)) if it is source else it for it in graph.tensors
    )
    large = replace(small, subgraphs=(replace(graph, tensors=tensors),))
    record = read_record(recorded)
    run = replace(record.graphs[0], fingerprint=fingerprint(large)[0])
    record = replace(record, graphs=(run,))
    assert record.assign([small, large]) == {small: {}, large: {0: (run,)}}
    assert record.assign([small]) == {small: {0: (run,)}}
