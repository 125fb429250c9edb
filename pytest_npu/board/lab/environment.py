"""The targets that a labgrid environment file offers for one kind of board."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labgrid import target_factory

from pytest_npu.board.lab.failure import reason
from pytest_npu.board.labgrid_compat import ImportOnceEnvironment, resource_list
from pytest_npu.errors import UsageError


@dataclass(frozen=True)
class TargetSpec:
    """How to make a labgrid target. A ``RemotePlace`` with no name stands for any place."""

    role: str = "main"
    resources: list[dict[str, Any]] = field(default_factory=lambda: [{"cls": "RemotePlace"}])
    drivers: Any = field(default_factory=dict)
    env: Any = None

    @property
    def remote(self) -> bool:
        return any(resource["cls"] == "RemotePlace" for resource in self.resources)

    @property
    def place(self) -> str | None:
        names = (it.get("name") for it in self.resources if it["cls"] == "RemotePlace")
        return next((str(name) for name in names if name), None)

    def make(self, place: str) -> Any:
        resources = [
            {**it, "name": place} if it["cls"] == "RemotePlace" else it for it in self.resources
        ]
        config = {"resources": resources, "drivers": self.drivers}
        return target_factory.make_target(self.role, config, env=self.env)


def read_environment(path: Path, kind: str) -> tuple[list[TargetSpec], str | None]:
    """The targets for the profile ``kind``, and the coordinator that the file names."""
    try:
        env = ImportOnceEnvironment(str(path))
        targets = {str(role): it or {} for role, it in env.config.get_targets().items()}
        boards = {role: (it.get("options") or {}).get("board") for role, it in targets.items()}
        roles = [role for role in targets if (boards[role] or role) == kind]
        if not roles and (only := "main" if len(targets) != 1 else next(iter(targets))) in targets:
            roles = [] if boards[only] else [only]
        specs = [
            TargetSpec(
                role,
                resource_list(targets[role].get("resources", {})),
                targets[role].get("drivers", {}),
                env,
            )
            for role in roles
        ]
        coordinator = env.config.get_option("coordinator_address", "")
    except Exception as error:
        raise UsageError(f"labgrid environment {path}: {reason(error)}") from None
    if not specs:
        raise UsageError(
            f"labgrid environment {path} has no target for {kind} (it has "
            f"{', '.join(targets) or 'none'}); give one 'options: {{board: {kind}}}'"
        )
    for spec in specs:
        if sum(resource["cls"] == "RemotePlace" for resource in spec.resources) > 1:
            raise UsageError(f"{path}: target {spec.role} may have only one RemotePlace")
    return specs, str(coordinator) or None
