"""Which Neutron converter goes with which BSP, and how to call it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_npu.stacks.base import Converter

if TYPE_CHECKING:
    from pytest_npu.board.info import BoardInfo
    from pytest_npu.board.profile import Profile

#: The key in ``BoardInfo.versions`` for the driver library's ``version+0Xhash``.
DRIVER = "neutron-driver"
_INDEX = "from https://eiq.nxp.com/repository"


@dataclass(frozen=True)
class Release:
    """The converter that goes with one BSP."""

    #: Where to get it.
    package: str
    #: The converter's version is at least the first, and below the second.
    versions: tuple[tuple[int, ...], tuple[int, ...]]

    def takes(self, version: str) -> bool:
        return self.versions[0] <= numbers(version) < self.versions[1]


#: By the kernel version that starts a BSP's name. A range is wide if the exact version is unknown.
_RELEASES = {
    (6, 6): Release("the eIQ Toolkit that names this BSP", ((0,), (3,))),
    (6, 12, 20): Release("eIQ Toolkit 1.16", ((0,), (3,))),
    (6, 12, 34): Release(
        "eIQ Toolkit 1.17.0, flavour MCU_SDK_25.09.00+Linux_6.12.34_2.1.0", ((0,), (3,))
    ),
    (6, 12, 49): Release(f"neutron_converter_SDK_25_12 {_INDEX}", ((2, 2), (3,))),
    (6, 18, 2): Release(f"the eiq-neutron-sdk that names this BSP, {_INDEX}", ((0,), (3, 2))),
    (6, 18, 20): Release(f"eiq-neutron-sdk 3.1 {_INDEX}", ((3, 1), (3, 2))),
    (6, 18, 37): Release(f"eiq-neutron-sdk 3.2.1 {_INDEX}", ((3, 2), (3, 3))),
}


def numbers(version: str | None) -> tuple[int, ...]:
    """``(6, 12, 34)`` for ``lf-6.12.34_2.1.0``; empty when there is no version."""
    found = re.search(r"\d{1,6}(\.\d{1,6}){1,2}", version or "")
    return tuple(map(int, found.group().split("."))) if found else ()


def microcode_in(text: str) -> str | None:
    found = re.search(r"[+-]0x([0-9a-f]{1,8})\b", text, re.IGNORECASE)
    return f"0x{int(found.group(1), 16):08x}" if found else None


def driver_of(info: BoardInfo | None) -> str:
    return info.versions.get(DRIVER, "") if info else ""


def bsp_of(profile: Profile, info: BoardInfo | None) -> str | None:
    return (info.bsp if info else None) or profile.bsp


def release_of(profile: Profile, info: BoardInfo | None) -> Release | None:
    bsp = numbers(bsp_of(profile, info))
    return _RELEASES.get(bsp) or _RELEASES.get(bsp[:2])


def target_of(profile: Profile) -> str:
    return profile.converter.target or profile.soc or "imx95"


class NeutronConverter(Converter):
    """NXP's converter, whose release must match the board's driver."""

    programs = ("neutron-converter", "neutron_converter", "neutron-compiler", "neutron_compiler")
    suffix = "_neutron"

    def arguments(self, source: Path, output: Path, profile: Profile) -> list[str]:
        files = ["--input", str(source), "--output", str(output)]
        return [*files, "--target", target_of(profile), *profile.converter.args]

    def how_to_get(self, profile: Profile, info: BoardInfo | None) -> str:
        bsp, release = bsp_of(profile, info), release_of(profile, info)
        package = release.package if release else f"the eIQ Toolkit, or eiq-neutron-sdk {_INDEX}"
        version = f", version {driver_of(info)}" if driver_of(info) else ""
        return (
            f"get NXP's converter for {f'BSP {bsp}' if bsp else 'your BSP'} ({package}{version}); "
            + super().how_to_get(profile, info)
        )

    def suits(self, program: str, version: str, profile: Profile, info: BoardInfo | None) -> int:
        microcode = microcode_in(driver_of(info))
        bsp, release = numbers(bsp_of(profile, info)), release_of(profile, info)
        named = len(bsp) == 3 and re.search(r"(?<!\d){}\.{}\.{}(?!\d)".format(*bsp), program)
        return (
            4 * bool(microcode and microcode == microcode_in(version))
            + 2 * bool(named)
            + bool(release and numbers(version) and release.takes(version))
        )
