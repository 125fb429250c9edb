"""Google's Coral Edge TPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pytest_npu.stacks.base import Compiler, Converter, Stack

if TYPE_CHECKING:
    from pytest_npu.board.info import BoardInfo
    from pytest_npu.board.profile import Profile
    from pytest_npu.model import Model


class _EdgeTpuCompiler(Converter):
    programs = ("edgetpu_compiler",)
    suffix = "_edgetpu"

    def arguments(self, source: Path, output: Path, profile: Profile) -> list[str]:
        return ["--out_dir", str(output.parent), *profile.converter.args, str(source)]

    def how_to_get(self, profile: Profile, info: BoardInfo | None) -> str:
        return f"install Coral's edgetpu-compiler package, or {super().how_to_get(profile, info)}"


class EdgeTpu(Stack):
    """The libedgetpu delegate, which takes only the output of ``edgetpu_compiler``."""

    name = "edgetpu"
    custom_op = "edgetpu-custom-op"
    converter = _EdgeTpuCompiler()
    takes_float = False
    interrupt = r"\bapex\b"

    def compiler(self, model: Model) -> Compiler:
        return Compiler(self.name, "edgetpu_compiler", target="Edge TPU")

    def needs_conversion(self, profile: Profile, info: BoardInfo | None) -> bool | None:
        return profile.converter.required is not False
