"""Observations where the tap could not go: from the delegate's counts, and from the kernel."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_npu.app.observation import Problem, Program, ProgramObservation, unknown_share
from pytest_npu.checks.delegation import measure_delegation
from pytest_npu.diagnosis.counts import Count, summaries
from pytest_npu.diagnosis.transcript import read_runs
from pytest_npu.findings import Finding
from pytest_npu.session.loading import Plan

_UNWATCHED = "the program was not watched"


def mentions_delegate(program: Program) -> bool:
    """Whether the output has a count, or the words with which this NPU's delegate starts."""
    name = re.escape(program.device.stack.name).replace(r"\-", "-?")
    return bool(_counts(program) or re.search(rf"(?i)\b{name} ?delegate:", program.output))


def _counts(program: Program) -> dict[Count, str]:
    return {c: line for run in read_runs(program.output) for c, line in summaries(run).items()}


def observe_logs(
    program: Program, plans: Sequence[Plan], expected: Sequence[Plan], worked: bool, why: str
) -> list[ProgramObservation]:
    """An observation for each of ``plans``, or else for the program.

    ``expected`` has these and any models that the tap saw. ``worked`` is whether the kernel showed
    a job. Its silence proves nothing, since a driver may poll. ``why`` is the reason that the tap
    saw nothing.
    """
    counts = _counts(program)
    sha2sizes = {plan.model.sha256: _sizes(plan) for plan in expected}
    size2models = Counter(size for sizes in sha2sizes.values() for size in sizes)
    size2counts = Counter(figures.total for figures in counts)
    # A count names no model, only a number of nodes. Two models of one size need two counts.
    own = {c: line for c, line in counts.items() if size2counts[c.total] >= size2models[c.total]}
    found = [_observe(program, plan, own, worked and not counts) for plan in plans]
    # A count that fits no declared model is another model's, and vouches for none of them.
    others = [figures for figures in counts if figures.total not in size2models]
    if others or not plans:
        uses_npu = all(figures.delegated for figures in others) if others else worked or None
        delegation = unknown_share(uses_npu, "the model that ran is not known")
        lines = "\n".join(line for figures, line in counts.items() if figures in others)
        found.append(ProgramObservation(program, None, replace(delegation, seen=lines)))
    elsewhere = program.not_on_the_npu([program.env])
    alone = len(sha2sizes) + bool(others) <= 1
    for seen in found:
        _admit(seen, why)
        seen.elsewhere, seen.vouched = elsewhere, alone or bool(counts)
        # The kernel does not say whose jobs it saw.
        seen.inferences = int(worked and alone and bool(seen.delegation.uses_npu))
    unknown = "which model ran, or whether" if worked else "whether an inference ran, or"
    program.log.caveats.append(
        f"a program was judged by the logs and the kernel, which do not show {unknown} "
        f"a job failed: {why}"
    )
    return found


def _sizes(plan: Plan) -> set[int]:
    return {len(graph.operators) for graph in plan.model.subgraphs}


def _observe(
    program: Program, plan: Plan, counts: Mapping[Count, str], worked: bool
) -> ProgramObservation:
    nodes, device = len(plan.model.subgraphs[0].operators), program.device
    if fitting := [figures for figures in counts if figures.total == nodes]:
        line = counts[min(fitting, key=lambda figures: figures.delegated)]
        delegation = measure_delegation(
            plan.model, plan.source, device.stack, device.profile, device.info, output=line
        )
        # The runtime may well show its graph. It is the tap that is missing.
        doubt, *caveats = (
            text.replace("the runtime shows no graph", _UNWATCHED)
            for text in (delegation.doubt, *delegation.caveats)
        )
        delegation = replace(delegation, doubt=doubt, caveats=caveats)
    else:
        # Some delegates print no count, and some only one in a process, maybe of a loop's body.
        used = worked or any(c.delegated for c in counts if c.total in _sizes(plan))
        delegation = unknown_share(used or None, "no count in the output is surely this model's")
    return ProgramObservation(program, plan, delegation)


def _admit(seen: ProgramObservation, why: str) -> None:
    """Say what is not known, and fail where nothing at all speaks for the NPU."""
    seen.unseen = f"{_UNWATCHED}: {why}"
    seen.watched = seen.counts_inferences = False
    seen.to_count = f"Let the tap watch the program. So far, {why}"
    if seen.delegation.uses_npu is None:
        cause = "neither the program's output nor the kernel shows that the NPU ran the model"
        remedy = (
            "Check that the program uses the delegate. Only the tap can tell for sure, since a "
            "delegate may print just one count in a process. min_ratio=0 allows the doubt."
        )
        finding = Finding("delegation-unknown", "error", cause, remedy, seen.unseen)
        what = f" for {seen.name}" if seen.plan else ""
        seen.on_cpu = Problem(f"Nothing shows that the program used the NPU{what}.", finding)
