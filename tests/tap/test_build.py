import importlib.util
import platform
import shutil
import subprocess

import pytest

from fixtures.app import compiler
from pytest_npu.errors import UsageError
from pytest_npu.tap import NoCompiler, build_tap, environment


def test_the_tap_is_cached_and_asks_for_no_version_of_glibc(tap):
    built = tap.library.stat().st_mtime_ns
    assert build_tap(platform.machine()).stat().st_mtime_ns == built
    assert "GLIBC_" not in subprocess.check_output(["readelf", "-V", tap.library], text=True)
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", tap.library], text=True)
    assert symbols.split() == ["dlerror", "dlopen", "dlsym", "pytest_npu_tap_watch"]


def test_no_compiler_is_a_result_that_says_what_to_install(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = build_tap("arm64")
    assert "aarch64-linux-gnu-gcc" in result.reason
    assert "pytest-npu[app]" in result.reason
    assert build_tap("armv7l") == NoCompiler(
        "the tap is for aarch64 and x86_64, and the board is 'armv7l'"
    )


def test_the_profiles_compiler_may_have_options(tap):
    # These are what a Yocto SDK's $CC has.
    hardened = f"{compiler()} -O0 -fstack-protector-strong -D_FORTIFY_SOURCE=2 -Wformat-security"
    library = build_tap(platform.machine(), hardened)
    assert library != tap.library
    assert tap.but(library=library).run(["true"]).record.processes == 1


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("no-such-gcc", "No such file"),
        ("true", "wrote no library"),
        ("gcc 'open", "No closing quotation"),
        ("gcc --nonsense", "nonsense"),
        ("gcc", "does not compile for"),
    ],
)
def test_a_profiles_compiler_that_does_not_work_is_an_error(tap, command, told):
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    with pytest.raises(UsageError, match=told):
        build_tap(other, command)


def test_the_programs_own_preloads_stay_first():
    settings = environment("/tmp/tap.so", "/tmp/record", "libvx.so", preload="libasan.so")
    assert settings["LD_PRELOAD"] == "libasan.so /tmp/tap.so"
    with pytest.raises(UsageError, match="space"):
        environment("/my tmp/tap.so", "/tmp/record", "libvx.so")
