"""Asking a board what it is."""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from shlex import quote

from pytest_npu.board.info import BoardInfo
from pytest_npu.board.link import Link
from pytest_npu.board.profile import Profile

_RELEASE = re.compile(r"(?<![\d.])(\d+\.\d+\.\d+)[_-]([12]\.\d\.\d)(?![\d.])")


def read_files(link: Link, *globs: str, root: bool = False) -> dict[str, str]:
    """Read all files that match, in one round trip. The caller must quote a literal path."""
    listed = link.run(
        f'for f in {" ".join(globs)}; do [ -f "$f" ] && [ -r "$f" ] && '
        '{ printf "\\036%s\\037" "$f"; cat "$f"; }; done 2>/dev/null',
        root=root,
    )
    parts = (part.partition("\x1f") for part in listed.stdout.split("\x1e")[1:])
    return {path: text.rstrip("\0\n") for path, _, text in parts}


def read_info(link: Link, profile: Profile) -> BoardInfo:
    """Read the board's identity from its OS. The agent adds the runtime's versions later."""
    files = read_files(
        link,
        *("/proc/device-tree/model", "/proc/device-tree/compatible"),
        *("/sys/devices/soc0/soc_id", "/sys/devices/soc0/revision"),
        *("/etc/os-release", "/proc/sys/kernel/osrelease"),
    )
    name2text = {PurePosixPath(path).name: text[:4096] for path, text in files.items()}
    system = re.search(r'^PRETTY_NAME="?([^"\n]*)', name2text.get("os-release", ""), re.MULTILINE)
    kernel = name2text.get("osrelease") or link.run("uname -r").stdout.strip()[:200] or None
    return BoardInfo(
        profile=profile.name,
        simulated=profile.simulated,
        model=name2text.get("model"),
        compatible=tuple(filter(None, name2text.get("compatible", "").split("\0"))),
        soc=name2text.get("soc_id") or profile.soc,
        revision=name2text.get("revision"),
        bsp=profile.bsp or (_bsp(kernel, name2text.get("os-release")) if profile.soc else None),
        os=system[1] if system else None,
        kernel=kernel,
        delegate=profile.delegate,
        firmware=_firmware(link, profile.firmware),
    )


def _bsp(kernel: str | None, os_release: str | None) -> str | None:
    """Find the BSP's name, or else the kernel version with which that name starts."""
    if release := _RELEASE.search(f"{kernel} {os_release}"):
        return f"{release[1]}_{release[2]}"
    version = re.match(r"\d+\.\d+\.\d+", kernel or "")
    return version[0] if version else None


def _firmware(link: Link, path: str | None) -> str | None:
    """Firmware files carry no version, so a digest stands for one."""
    digest = path and re.match(r"[0-9a-f]{12}", link.run(f"sha256sum < {quote(path)}").stdout)
    return f"{PurePosixPath(path).name} sha256:{digest[0]}" if path and digest else None


def read_conditions(link: Link) -> dict[str, float | str | None]:
    """Read what affects timings: the hottest thermal zone, and the CPUs' governors."""
    files = read_files(
        link,
        "/sys/class/thermal/thermal_zone*/temp",
        "/sys/devices/system/cpu/cpu[0-9]*/cpufreq/scaling_governor",
    )
    degrees = [int(t) / 1000 for t in files.values() if re.fullmatch(r"-?[0-9]{1,6}", t)]
    governors = {text[:40] for path, text in files.items() if path.endswith("governor") and text}
    return {
        "temperature_c": max(degrees, default=None),
        "governor": ", ".join(sorted(governors)) or None,
    }
