"""Observations where the tap could not go: from the delegate's counts, and from the kernel."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_npu.app.observation import Problem, Program, ProgramObservation, unknown_share
from pytest_npu.checks.delegation import measure_delegation
from pytest_npu.diagnosis.counts import Count, summaries
from pytest_npu.diagnosis.transcript import read_runs
from pytest_npu.findings import Finding
from pytest_npu.session.loading import Plan


def mentions_delegate(program: Program) -> bool:
    """Whether the output has a count, or the words with which this NPU's delegate starts."""
    name = re.escape(program.device.stack.name).replace(r"\-", "-?")
    return bool(_counts(program) or re.search(rf"(?i)\b{name} ?delegate:", program.output))


def _counts(program: Program) -> dict[Count, str]:
    return {c: line for run in read_runs(program.output) for c, line in summaries(run).items()}


def observe_logs(
    program: Program, plans: Sequence[Plan], worked: bool, why: str
) -> list[ProgramObservation]:
    """An observation for each plan, or else for the program.

    ``worked`` is whether the kernel showed a job. Its silence proves nothing, since a driver may
    poll. ``why`` is the reason that the tap saw nothing.
    """
    counts = _counts(program)
    sizes = {len(graph.operators) for plan in plans for graph in plan.model.subgraphs}
    # A count that fits no declared model is another model's, and vouches for none of them.
    own = {figures: line for figures, line in counts.items() if figures.total in sizes}
    found = [_observe(program, plan, own, worked and not counts) for plan in plans]
    others = counts.keys() - own.keys()
    if others or not plans:
        uses_npu = all(figures.delegated for figures in others) if others else worked or None
        delegation = unknown_share(uses_npu, "the model that ran is not known")
        lines = "\n".join(line for figures, line in counts.items() if figures in others)
        found.append(ProgramObservation(program, None, replace(delegation, seen=lines)))
    elsewhere = program.not_on_the_npu([program.env])
    for seen in found:
        _admit(seen, worked, why)
        seen.elsewhere = elsewhere
    return found


def _observe(
    program: Program, plan: Plan, counts: Mapping[Count, str], worked: bool
) -> ProgramObservation:
    nodes, device = len(plan.model.subgraphs[0].operators), program.device
    if fitting := [figures for figures in counts if figures.total == nodes]:
        line = counts[min(fitting, key=lambda figures: figures.delegated)]
        delegation = measure_delegation(
            plan.model, plan.source, device.stack, device.profile, device.info, output=line
        )
    else:
        # Some delegates print no count, and some only one in a process.
        used = worked or any(figures.delegated for figures in counts)
        delegation = unknown_share(used or None, "the delegate printed no count for this model")
    return ProgramObservation(program, plan, delegation)


def _admit(seen: ProgramObservation, worked: bool, why: str) -> None:
    """Say what is not known, and fail where nothing at all speaks for the NPU."""
    seen.unseen = f"the program was not watched: {why}"
    seen.watched = seen.counts_inferences = False
    seen.inferences = int(worked and bool(seen.delegation.uses_npu))
    unknown = "which model ran, or whether a job failed"
    if not worked:
        unknown = "whether an inference ran, or a job failed"
    seen.caveats.append(f"judged by the logs and the kernel, which do not show {unknown}: {why}")
    seen.to_count = f"Let the tap watch the program. So far, {why}"
    remedy = "Check that the program uses the delegate. With the tap, the cause would be known."
    if seen.delegation.uses_npu is None:
        cause = "neither the program's output nor the kernel shows that the NPU ran the model"
        finding = Finding("delegation-unknown", "error", cause, remedy, seen.unseen)
        seen.on_cpu = Problem("Nothing shows that the program used the NPU.", finding)
