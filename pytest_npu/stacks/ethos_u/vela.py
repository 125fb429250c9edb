"""Calling Vela, and reading why it left operators on the CPU."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_npu.stacks.base import Converter

if TYPE_CHECKING:
    from pytest_npu.board.info import BoardInfo
    from pytest_npu.board.profile import Profile
    from pytest_npu.model import Model

#: The i.MX 93's settings. PyPI's Vela would default to an Ethos-U55.
_SETTINGS = {
    "--accelerator-config": "ethos-u65-256",
    "--config": "Arm/vela.ini",
    "--system-config": "Ethos_U65_High_End",
    "--memory-mode": "Dedicated_Sram_384KB",
}
#: The wording of the current compiler core, and of the one before it.
_EXPLANATIONS = (
    re.compile(r"^Warning \(.{1,40}\) operator: \S+, ofm: '(.*)'\nReason: (.+)", re.MULTILINE),
    re.compile(r"^Warning: [^'\n]*'(.*)'.{0,60} Placing on CPU instead\n - (.+)", re.MULTILINE),
)
_TENSOR = re.compile(r"(?<=\d) \([^()]*\)$")


def _given(profile: Profile) -> dict[str, str]:
    """Each word of the profile's arguments, with the word that follows it."""
    words = [part for word in profile.converter.args for part in word.split("=", 1)]
    return dict(zip(words, [*words[1:], ""], strict=False))


def accelerator(profile: Profile) -> str:
    flag = "--accelerator-config"
    return _given(profile).get(flag) or profile.converter.target or _SETTINGS[flag]


def reads_before_initializing(model: Model) -> bool:
    orders = ([op.name for op in graph.operators] for graph in model.subgraphs)
    return any("READ_VARIABLE" in o[: o.index("CALL_ONCE")] for o in orders if "CALL_ONCE" in o)


class Vela(Converter):
    """Arm's compiler for Ethos-U."""

    programs = ("vela",)
    module = "ethosu.vela"
    suffix = "_vela"

    def arguments(self, source: Path, output: Path, profile: Profile) -> list[str]:
        target = accelerator(profile)
        settings = _SETTINGS if target.startswith("ethos-u65") else {}
        settings = settings | {"--accelerator-config": target}
        given = _given(profile)
        words = [word for pair in settings.items() if pair[0] not in given for word in pair]
        return [str(source), "--output-dir", str(output.parent), *words, *profile.converter.args]

    def retry(self, output: Model, profile: Profile) -> tuple[list[str], str] | None:
        has_core = any(word.startswith("--debug-force-") for word in profile.converter.args)
        if has_core or not reads_before_initializing(output):
            return None
        why = "its default core reads this model's variables before they are initialized"
        return ["--debug-force-legacy-core"], f"converted with Vela's legacy core, since {why}"

    def how_to_get(self, profile: Profile, info: BoardInfo | None) -> str:
        return "pip install ethos-u-vela, or set converter.path in the board's profile"

    def reasons(self, log: str) -> dict[str, str]:
        found = (pair for pattern in _EXPLANATIONS for pair in pattern.findall(log))
        # A tensor's name in brackets would keep like operators from sharing a line.
        return {tensor: f"Vela: {_TENSOR.sub('', why).rstrip(': ')[:200]}" for tensor, why in found}
