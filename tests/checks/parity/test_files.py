"""Pictures and folders as people have them, inputs that are too large, and a damaged cache."""

import numpy as np
import pytest
from PIL import Image

from pytest_npu.checks.parity.inputs import files, generate
from pytest_npu.checks.parity.reference import cache
from pytest_npu.errors import UsageError
from pytest_npu.model.tflite.build import GraphBuilder

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
DEEP = {
    "16.png": RAMP.astype(np.uint16) * 257,
    "16.tif": RAMP.astype(np.uint16) * 257,
    "big-endian.tif": (RAMP.astype(np.uint16) * 257).astype(">u2"),
    "16.pgm": RAMP.astype(np.int32) * 257,
    "32.tif": RAMP.astype(np.int32),
    "unit.tif": RAMP / np.float32(255),
    "bytes.tif": RAMP.astype(np.float32),
    "words.tif": RAMP * np.float32(257),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_picture_reads_as_its_8_bit_copy(tmp_path, name):
    Image.fromarray(DEEP[name]).save(tmp_path / name)
    assert np.array_equal(np.asarray(files.open_image(tmp_path / name))[..., 1], RAMP)


def test_a_deep_picture_in_memory_does_too(load, digits):
    x = digits[0][:8]
    pictures = [Image.fromarray(((s[..., 0].astype(int) + 128) * 257).astype("u2")) for s in x]
    npu = load()
    assert npu.compare(pictures).inputs_id == npu.compare(x).inputs_id


@pytest.mark.parametrize("odd", [-1, 1e6, np.nan])
def test_a_picture_of_unknown_range_is_refused(tmp_path, odd):
    Image.fromarray(np.float32([[0.5, odd]])).save(tmp_path / "depth.tif")
    with pytest.raises(UsageError, match=r"depth\.tif has pixels from .* not known"):
        files.open_image(tmp_path / "depth.tif")


def test_what_looks_like_a_picture_is_read_or_named(load, digits, tmp_path):
    folder, elsewhere = tmp_path / "in", tmp_path / "elsewhere"
    folder.mkdir()
    elsewhere.mkdir()
    (folder / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    npu = load()
    with pytest.raises(UsageError, match=r"only 'phone\.HEIC'"):
        npu.compare(folder)
    for number, sample in enumerate(digits[0][:8]):
        path = elsewhere / f"{number}.png" if number % 2 else folder / f"{number}.jfif"
        Image.fromarray((sample[..., 0].astype(int) + 128).astype(np.uint8)).save(path)
    (folder / "linked").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(folder)
    (folder / "unmounted").symlink_to(tmp_path / "gone")
    (folder / "notes.txt").write_text("no picture")
    result = npu.assert_parity(folder)
    assert result.samples == 8
    assert result.caveats == [
        "2 files among the inputs could not be read: 'phone.HEIC', 'unmounted'"
    ]


def test_a_huge_input_is_refused_before_any_is_made(load, monkeypatch):
    shape = (1, 10000, 10000, 3)
    graph = GraphBuilder()
    x = graph.input(shape, "int8", scale=1 / 128)
    npu = load(graph.build(graph.op("RELU", [x])))
    monkeypatch.setattr(generate, "_input", lambda *_: pytest.fail("an input was generated"))
    for inputs in (None, np.broadcast_to(np.int8(0), shape), [Image.new("RGB", (4, 4))]):
        with pytest.raises(UsageError, match="300,000,000 values, and the limit is 67,108,864"):
            npu.compare(inputs)


def test_any_damaged_byte_of_a_cached_reference_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_NPU_CACHE", str(tmp_path))
    cache.remember("key", [[{3: RAMP[0], 4: RAMP[1]}]])
    assert np.array_equal(cache.recall("key")[0][0][4], RAMP[1])
    (path,) = tmp_path.rglob("*.npz")
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        for damaged in (whole[:place] + bytes([byte ^ 0x41]) + whole[place + 1 :], whole[:place]):
            path.write_bytes(damaged)
            assert cache.recall("key") is None
