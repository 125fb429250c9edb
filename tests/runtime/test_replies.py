"""A board's reply is data. Whatever it holds, the host raises an error of its own choosing."""

import json
import struct
import sys
import tracemalloc
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.agent import HERE, doubler
from pytest_npu.agent import frames
from pytest_npu.agent.codec import MALFORMED, pack, pack_value
from pytest_npu.agent.frames import frame
from pytest_npu.board.shell import LocalLink
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost
from pytest_npu.runtime import Agent
from pytest_npu.runtime.tflite import reply_formats
from pytest_npu.runtime.transport import replies


@pytest.fixture
def load_from(tmp_path):
    """Load a model on a board that has it already, and answers the load with these bytes."""

    class Impostor(LocalLink):
        def _argv(self, command):
            return [sys.executable, "-S", str(HERE / "impostor.py"), tmp_path / "replies", command]

    def load(reply, forever=False, **options):
        found = pack_value(1, "value", True).hex()
        (tmp_path / "replies").write_text(json.dumps([found, reply.hex() + "*" * forever]))
        with Agent.start(Impostor().spawn, **options) as agent:
            return agent.open(doubler()), agent.connection.lost

    return load


def message(head, specs=(), data=b""):
    text = head if isinstance(head, bytes) else json.dumps([head, specs]).encode()
    return frame(frames.MESSAGE, 1, struct.pack("<I", len(text)) + text + data)


HOLLOW = [["|u1", [2**31 - 1, 0]]]
HOSTILE = {
    "noise": b"Broadcast message from root: the system is going down",
    "4 GiB promised": frames.HEADER.pack(frames.MARK, frames.MESSAGE, 1, 2**32 - 1),
    "200 MiB promised": frames.HEADER.pack(frames.MARK, frames.MESSAGE, 1, 200 << 20),
    "unknown kind": frame(99, 1),
    "an order": frame(frames.SPAWN, 1),
    "empty": frame(frames.MESSAGE, 1),
    "pickle": message(b"cos\nsystem\n(S'true'\ntR."),
    "deep": message(b"[" * 100_000),
    "wide": message(b"[" + b"[]," * 2_100_000 + b"[]]"),
    "pointers": message(["value", {"array": 0}], [["|O", [1]]], b"AAAAAAAA"),
    "records": message(["value", {"array": 0}], [["i4,O", [1]]], 12 * b"A"),
    "huge shape": message(["value", {"array": 0}], [["<f4", [2**30, 2**30]]]),
    "negative shape": message(["value", {"array": 0}], [["|u1", [-1]]]),
    "copies": message(["value", 9999 * [{"array": 0}]], [["|u1", [10**5]]], bytes(10**5)),
    "hollow tuple": message(["value", {"tuple": {"array": 0}}], HOLLOW),
    "hollow dict": message(["value", {"dict": [{"array": 0}]}], HOLLOW),
    "hollow node": message(["value", [["ADD", {"array": 0}, []]]], HOLLOW),
    "hollow error": message(["error", [{"array": 0}, ""]], HOLLOW),
    "unknown tag": message(["value", {"eval": "1"}]),
    "wrong form": message(["value", {"dict": []}]),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_reply_ends_the_link_and_takes_little_memory(load_from, name):
    tracemalloc.start()
    try:
        with pytest.raises(LinkLost):
            load_from(HOSTILE[name])
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_the_impostor_is_believed_when_it_behaves(load_from):
    interpreter, _ = load_from(pack_value(1, "value", [["ADD", [0, 0], [1]]]))
    assert interpreter.nodes[0]["op_name"] == "ADD"


@pytest.mark.parametrize("kind", ["SystemExit", "KeyboardInterrupt", "Skipped", "StopIteration"])
def test_a_board_cannot_choose_what_is_raised_or_drive_the_terminal(load_from, kind):
    with pytest.raises(BoardError, match=r"\\x1b\[2J"):
        load_from(pack_value(1, "error", [[kind], "\x1b[2J"]))


@pytest.mark.parametrize("kind", [frames.BEAT, frames.OUTPUT])
def test_endless_chatter_does_not_put_the_deadline_off(load_from, monkeypatch, kind):
    monkeypatch.setattr("pytest_npu.runtime.transport.model_channel._KILL_SECONDS", 0.1)
    with pytest.raises(BoardTimeout) as caught:
        load_from(frame(kind, 1, b"x" * 5000), forever=True, first_timeout=0.3)
    assert len(str(caught.value)) < 10_000 and len(caught.value.output) < 2 << 20


def test_a_reply_to_nothing_ends_the_link(load_from):
    assert "nothing was asked" in load_from(2 * message(["value", None]))[1]


def test_outputs_are_not_an_answer_to_a_load(load_from):
    with pytest.raises(LinkLost):
        load_from(pack(1, ("outputs",), [np.zeros(3)]))


LEAVES = st.sampled_from(
    [
        None,
        True,
        -1,
        2**70,
        1.5,
        float("nan"),
        "",
        "name",
        b"x",
        np.int8,
        np.float32(1),
        np.zeros(2),
        np.zeros(2, np.int32),
        np.zeros((2**31 - 1, 0)),
    ]
)
KEYS = st.sampled_from(["index", "name", "shape", "dtype", "quantization"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner), max_leaves=12
)


@given(VALUES)
def test_every_check_accepts_or_refuses_and_does_nothing_else(value):
    for check in (
        *(
            reply_formats.nodes,
            reply_formats.details,
            reply_formats.allocation,
            replies.error,
            replies.tensor,
        ),
        partial(replies.inference, count=1),
        partial(reply_formats.signature, names={"name"}),
    ):
        with suppress(*MALFORMED):
            check(value)
    with suppress(*MALFORMED):
        assert all(0 <= time < np.inf for time in replies.times(value, 5))
