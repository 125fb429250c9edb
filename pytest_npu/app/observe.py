"""Which models a program used, and whether the tap or the logs speak for each."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator, Sequence

from pytest_npu.app import arguments, from_logs, from_tap
from pytest_npu.app.observation import Program, ProgramObservation
from pytest_npu.app.workspace import fetch_file
from pytest_npu.errors import ModelError
from pytest_npu.model import Model
from pytest_npu.session.loading import Plan
from pytest_npu.tap import GraphRun, Record


def observe(
    program: Program, record: Record, declared: Sequence[Plan], kernel_saw_work: bool
) -> list[ProgramObservation]:
    """An observation for each model, the declared ones first, or else one for the program."""
    plans = [*declared, *_undeclared(program, record, declared)]
    model2runs = record.assign(plan.model for plan in plans)
    offered = (plan for plan in plans if model2runs[plan.model])
    found = [from_tap.observe_model(program, plan, model2runs[plan.model]) for plan in offered]
    found += [from_tap.observe_unknown(program, run) for run in _unassigned(record, plans)]
    for seen in found:
        seen.caveats += [f"the tap missed something: {doubt}" for doubt in record.doubts]
    expected = [p for p in plans if model2runs[p.model] or not arguments.is_a_source(p, plans)]
    absent = [plan for plan in declared if plan in expected and not model2runs[plan.model]]
    if absent or not found:
        if why := _why_blind(program, record):
            found += from_logs.observe_logs(program, absent, expected, kernel_saw_work, why)
        else:
            unused: Sequence[Plan | None] = absent or [None]
            found += [from_tap.observe_absence(program, plan, record) for plan in unused]
    order = [plan.given.name for plan in plans]
    return sorted(found, key=lambda seen: [*order, seen.name].index(seen.name))


def _why_blind(program: Program, record: Record) -> str:
    """Why the tap's silence about a model proves nothing. Empty if it does."""
    tried = record.created or record.refused or record.other_delegates or record.failed_loads
    if not (record.doubts or tried) and from_logs.mentions_delegate(program):
        return "the tap was not in the process that used the delegate, as after sudo or env -i"
    return "; ".join(record.doubts)


def _unassigned(record: Record, plans: Sequence[Plan]) -> list[GraphRun]:
    assigned = record.assign(plan.model for plan in plans).values()
    known = {run for subgraphs in assigned for runs in subgraphs.values() for run in runs}
    return [run for run in record.graphs if run not in known]


def _undeclared(program: Program, record: Record, declared: Sequence[Plan]) -> Iterator[Plan]:
    """The models that the program took from the board's own files."""
    # Only its last parts are sure to be the same once the kernel has resolved any links.
    folder = posixpath.join(*program.folder.split("/")[-3:], "")
    for path in dict.fromkeys(run.path for run in _unassigned(record, declared) if run.path):
        with contextlib.suppress(ModelError):
            data = fetch_file(program.device.runtime_link, path)
            model = Model.load(data, path.rpartition(folder)[2])
            yield arguments.plan_for(program.device, model, (plan.model for plan in declared))
