"""Simulated boards, reached only through the profiles that name ``SimSupply``."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_npu.sim.provider import SimSupply

__all__ = ["SimSupply"]


def __getattr__(name: str) -> object:
    # The stand-in converter is a program in this package, and has no use for the rest.
    if name != "SimSupply":
        raise AttributeError(name)
    from pytest_npu.sim.provider import SimSupply

    return SimSupply
