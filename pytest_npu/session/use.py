"""What one test did with one model on the NPU."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_npu.checks.blame import Blame
    from pytest_npu.checks.latency import Latency
    from pytest_npu.checks.parity import InferenceAudit, Parity
    from pytest_npu.session.interpreter import NpuInterpreter

_BADNESS = ("passed", "inconclusive", "failed")


@dataclass
class Use:
    npu: NpuInterpreter
    invocations_before: int
    #: The worst of the test's comparisons.
    parity: Parity | None = None
    blame: Blame | None = None
    latency: Latency | None = None
    conditions: dict[str, float | str | None] = field(default_factory=dict)
    audit: InferenceAudit | None = None
    #: Those of every comparison that passed.
    parity_caveats: list[str] = field(default_factory=list)

    @property
    def invoked(self) -> bool:
        return self.npu._invocations > self.invocations_before

    @property
    def ran_on_npu(self) -> bool:
        return self.invoked and self.npu.delegation.uses_npu is not False

    @property
    def caveats(self) -> list[str]:
        plan = self.npu._plan
        found = (*plan.caveats, *self.npu.delegation.caveats, *self.parity_caveats)
        return [f"{plan.given.name}: {caveat}" for caveat in found]

    def add_parity(self, parity: Parity) -> None:
        self.parity_caveats += parity.caveats if parity.passed else ()
        worst = -1 if self.parity is None else _BADNESS.index(self.parity.status)
        if _BADNESS.index(parity.status) > worst:
            self.parity = parity

    def to_record(self, kernel_evidence: list[str]) -> dict[str, Any]:
        plan = self.npu._plan
        return {
            "name": plan.given.name,
            "sha256": plan.given.sha256,
            "ran": {"name": plan.model.name, "sha256": plan.model.sha256},
            "source": plan.source.name if plan.source else None,
            "num_threads": plan.options.num_threads,
            "delegation": self.npu.delegation.to_record(),
            "parity": None if self.parity is None else self.parity.to_record(),
            "blame": self.blame.to_record() if self.blame else None,
            "latency": {**self.latency.to_record(), "conditions": self.conditions}
            if self.latency
            else None,
            "ran_on_npu": self.ran_on_npu,
            # A delegate that takes nothing still opens the device, which the kernel logs.
            "kernel_evidence": kernel_evidence if self.ran_on_npu else [],
        }
