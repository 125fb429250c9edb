import ast
import json
import struct
from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fixtures.agent.tour import plain
from pytest_npu.agent import frames
from pytest_npu.agent.codec import pack_value, unpack, unpack_value
from pytest_npu.agent.frames import Splitter, Transcript, WireError, frame

DTYPES = st.sampled_from(["i1", "u1", "<i2", ">i4", "i8", "f2", "f4", "c8", "?"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary())
    | ARRAYS
    | ARRAYS.map(np.transpose)
    | st.sampled_from(
        [np.int8, np.bytes_, np.object_, np.float32(2), np.array([b"a", "b"], object)]
    ),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
JSON = st.recursive(
    st.sampled_from([None, 0, 1, -1, 2**31, 0.5, "", "<f4", "|O", "<U1", "|S0", "<i3", "|V8"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(
            lambda tag, content: {tag: content},
            st.sampled_from(["array", "scalar", "objects", "tuple", "dict", "bytes", "type"]),
            inner,
        )
    ),
)


def read(data):
    head, found = unpack(data)
    return unpack_value(head, found)


@given(VALUES)
def test_values_arrive_unchanged(value):
    assert plain(read(pack_value(1, "value", value))) == plain(["value", value])


@given(st.lists(st.binary(max_size=40)), st.lists(st.integers(1, 30), min_size=1))
def test_frames_survive_any_cutting_of_the_stream(bodies, sizes):
    sent = [(3, number, frame(3, number, body)) for number, body in enumerate(bodies)]
    stream, splitter, got = b"".join(whole for *_, whole in sent), Splitter(), []
    while stream:
        sizes.append(sizes.pop(0))
        got += splitter.feed(stream[: sizes[0]])
        stream = stream[sizes[0] :]
    assert got == sent


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_stream_is_read_or_refused(damage):
    value = [{"shape": np.arange(3), "dtype": np.int8}, np.str_("ab"), np.array([b"x"], object)]
    data = bytearray(pack_value(1, "value", value))
    for place, byte in damage:
        data[place % len(data)] = byte
    try:
        assert all(len(read(whole)) == 2 for *_, whole in Splitter().feed(bytes(data)))
    except WireError as error:
        assert len(str(error)) < 400


@settings(max_examples=200)
@given(JSON, st.just([["<f4", [1]]]) | JSON, st.binary(min_size=4, max_size=4))
def test_any_head_is_read_or_refused(head, specs, data):
    text = json.dumps([[head], specs]).encode()
    try:
        assert len(read(frame(3, 1, struct.pack("<I", len(text)) + text + data))) == 1
    except WireError as error:
        assert "malformed" in str(error)


def test_a_frame_over_the_limit_is_refused_from_its_header():
    assert Splitter().feed(frames.HEADER.pack(frames.MARK, 3, 1, frames.MAX_BODY)) == []
    with pytest.raises(WireError, match="over the limit of 256 MiB"):
        Splitter().feed(frames.HEADER.pack(frames.MARK, 3, 1, frames.MAX_BODY + 1))


@given(st.lists(st.binary(max_size=30)))
def test_a_transcript_keeps_both_ends_and_counts_the_rest(pieces):
    transcript, whole = Transcript(10), b"".join(pieces)
    for piece in pieces:
        transcript.add(piece)
    cut = whole[:5] + b"\n[%d bytes left out]\n" % (len(whole) - 10) + whole[-5:]
    assert transcript.take() == (whole if len(whole) <= 10 else cut)
    assert transcript.read() == b""


def test_the_agent_is_python_38_and_imports_nothing_of_the_hosts():
    for file in resources.files("pytest_npu.agent").rglob("*"):
        if file.name.endswith(".py"):
            tree = ast.parse(file.read_text(), feature_version=(3, 8))
            imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
            assert not any("pytest" in ast.unparse(node) for node in imports)
