import os
import zlib
from types import SimpleNamespace

import pytest

from pytest_npu.agent import cache
from pytest_npu.agent.cache import BoardModelCache

DATA = bytes(range(100))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(cache, "_FALLBACKS", ())
    return tmp_path / f"pytest-npu-models-{os.geteuid()}"


def get(name, now=0):
    return BoardModelCache(1000).get(name, len(DATA), zlib.crc32(DATA), now)


def test_the_model_unused_for_longest_goes_first_whatever_the_boards_clock_says(folder):
    # These dates are decades from this machine's own, as a board's clock may be from the host's.
    for now, name in enumerate("abc"):
        BoardModelCache(300).put(name, DATA, now)
    assert get("a", now=3) == DATA
    BoardModelCache(300).put("d", DATA, 4)
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]


def test_a_model_larger_than_the_cache_evicts_nothing(folder):
    BoardModelCache(150).put("a", DATA, 0)
    BoardModelCache(150).put("b", 2 * DATA, 1)
    assert os.listdir(folder) == ["a"]


def test_it_leaves_half_of_a_nearly_full_disk(folder, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=199, f_frsize=1))
    BoardModelCache(1000).put("a", DATA, 0)
    assert os.listdir(folder) == []


@pytest.mark.parametrize("damaged", [DATA[:50], bytes(100), DATA + b"x"])
def test_a_damaged_file_is_not_used_and_is_replaced(folder, damaged):
    BoardModelCache(1000).put("a", damaged, 0)
    assert get("a") is None
    BoardModelCache(1000).put("a", DATA, 0)
    assert get("a") == DATA


def test_a_folder_that_others_can_write_or_a_link_is_not_trusted(folder, tmp_path):
    BoardModelCache(1000).put("a", DATA, 0)
    folder.chmod(0o777)
    assert get("a") is None
    folder.chmod(0o700)
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert get("a") is None


def test_an_unusable_temporary_folder_falls_back_to_the_next(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "file"))
    BoardModelCache(1000).put("a", DATA, 0)
    assert get("a") is None
    monkeypatch.setattr(cache, "_FALLBACKS", (str(tmp_path),))
    BoardModelCache(1000).put("a", DATA, 0)
    assert os.listdir(folder) == ["a"]
