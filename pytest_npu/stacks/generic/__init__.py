"""Any external delegate, of which nothing more is known."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_npu.stacks.base import Stack

if TYPE_CHECKING:
    from pytest_npu.board.info import BoardInfo
    from pytest_npu.board.profile import Profile
    from pytest_npu.findings import Finding
    from pytest_npu.model import Model


class Generic(Stack):
    """A delegate with no known converter, limits or log rules of its own."""

    name = "generic"

    def check_model(self, model: Model, profile: Profile, info: BoardInfo | None) -> list[Finding]:
        # The delegate may be any vendor's, so no target is certainly wrong.
        found = super().check_model(model, profile, info)
        return [finding for finding in found if finding.id != "wrong-target"]
