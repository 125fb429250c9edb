"""The host's cache: damage is a miss, its size is bounded, and a full disk loses nothing."""

import os

import pytest

from pytest_npu import cache
from pytest_npu.cache import HostCache

CACHE = HostCache("things", 1000)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_NPU_CACHE", str(tmp_path / "cache"))


def test_what_was_put_is_found_by_its_key():
    path = CACHE.put("key", b"bytes", "a.bin", "a note")
    assert CACHE.get("key") == (b"bytes", "a note", path)
    assert (path.name, path.read_bytes(), CACHE.get("other")) == ("a.bin", b"bytes", None)


@pytest.mark.parametrize("name", ["data", "entry.json"])
def test_any_damaged_byte_is_a_miss(name):
    path = CACHE.put("key", b"some bytes", note="a note").with_name(name)
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        for damaged in (whole[:at] + bytes([byte ^ 0x41]) + whole[at + 1 :], whole[:at]):
            path.write_bytes(damaged)
            assert CACHE.get("key") is None


@pytest.mark.parametrize(("size", "entries"), [(400, 99), (1, 2)], ids=["bytes", "entries"])
def test_the_least_recently_used_entry_goes_first(monkeypatch, size, entries):
    monkeypatch.setattr(cache, "MAX_ENTRIES", entries)
    for age, key in enumerate("ab"):
        os.utime(CACHE.put(key, bytes(size)).parent, (age, age))
    CACHE.get("a")
    CACHE.put("c", bytes(size))
    assert [key for key in "abc" if CACHE.get(key)] == ["a", "c"]


def test_a_folder_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in the way")
    with CACHE.lock("key"):
        assert (CACHE.put("key", b"bytes"), CACHE.get("key")) == (None, None)
    assert "PYTEST_NPU_CACHE" in caplog.text
