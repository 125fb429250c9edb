"""Parity on a program's own frames: the host recomputes each partition from the inputs it got."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_npu.app.boundary import Boundary, Untraceable
from pytest_npu.checks.parity import Parity
from pytest_npu.checks.parity.observed import compare_observed
from pytest_npu.checks.parity.reference.runs import reference_name
from pytest_npu.checks.parity.render import undecided
from pytest_npu.checks.parity.result import combine
from pytest_npu.checks.parity.values import Sample
from pytest_npu.checks.parity_options import ParityOptions, check_options
from pytest_npu.errors import ModelError, UsageError
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import cut
from pytest_npu.session.loading import Plan
from pytest_npu.tap import GraphRun
from pytest_npu.text import count, suggest

Rows = tuple[tuple[str, str], ...]

#: Options that need the whole model, or other inputs than the program's.
_NOT_FOR_PROGRAMS = ("signature", "preprocess", "reference", "expected", "labels", "task", "deep")
_OWN_TEST = "check this model in a test of its own, with npu_interpreter"


def compare_partitions(
    plan: Plan | None,
    runs: Mapping[int, Sequence[GraphRun]],
    unseen: str,
    rows: Rows,
    artifacts: Path,
    keywords: Mapping[str, Any],
    *,
    coverage: str,
) -> Parity:
    """The worst result of all partitions.

    ``unseen`` says why the tap has no frames, if so, and ``coverage`` how many of them it has.
    """
    __tracebackhide__ = True
    options, defaults = check_options(**keywords), check_options()
    for name in _NOT_FOR_PROGRAMS:
        given, default = getattr(options, name), getattr(defaults, name)
        if type(given) is not type(default) or given != default:
            raise UsageError(f"{name} does not apply to a program's frames: {_OWN_TEST}")

    def inconclusive(cause: str, remedy: str = _OWN_TEST) -> Parity:
        return undecided(rows, reference_name(options), cause, remedy)

    if unseen or plan is None:
        return inconclusive(unseen or "the program used no model")
    if plan.source is None:
        cause = f"{plan.model.name} is converted, so no CPU can run it, and its source is not known"
        return inconclusive(cause, "keep the source beside the host's copy of the file")
    parts, results = [], []
    for subgraph, run, number in _partitions(runs):
        label = f"{number + 1} of {len(run.partitions)}" + f" in subgraph {subgraph}" * (
            subgraph > 0
        )
        try:
            part, samples = _part(plan.model, plan.source, subgraph, run, number)
            parts += [(label, part, samples)] if part else []
        except (Untraceable, ModelError) as error:
            results.append(inconclusive(f"partition {label} cannot be recomputed: {error}"))
    for (label, part, samples), own in zip(
        parts, _options_by_part(plan.source, [part for _, part, _ in parts], options), strict=True
    ):
        if own is not None:
            where = (*rows, ("part", f"NPU partition {label}, {_span(part)}"))
            result = compare_observed(part, samples, own, (*where, ("frames", coverage)), artifacts)
            results.append(replace(result, summary=f"{result.summary}, {coverage}"))
    return combine(results) if results else inconclusive("no inference on the NPU was compared", "")


def _partitions(runs: Mapping[int, Sequence[GraphRun]]) -> Iterator[tuple[int, GraphRun, int]]:
    """Those that ran. A branch that was never taken has no results to doubt."""
    for subgraph, found in runs.items():
        for run in found:
            if run.inferences:
                yield from ((subgraph, run, number) for number in range(len(run.partitions)))


def _part(
    model: Model, source: Model, subgraph: int, run: GraphRun, number: int
) -> tuple[Model | None, list[Sample]]:
    """The source's operators that one partition stands for, and its inferences in their terms."""
    if not run.samples:
        raise Untraceable("the tap had no room for its frames")
    boundary = Boundary(model, source, subgraph)
    frames = [boundary.values(run, sample, number) for sample in run.samples]
    known, outputs = frames[0]
    graph = boundary.source
    if not outputs:
        # It only began a tensor that a later partition completes.
        return None, []
    inputs = graph.inputs_of(graph.between(known, outputs))
    for index in inputs:
        if any(index not in given for given, _ in frames):
            raise Untraceable(f"the value of {graph.tensors[index].name!r} is not known")
    if any(got.keys() != outputs.keys() for _, got in frames):
        raise Untraceable("the tap did not keep all of its results")
    part = cut(source, inputs, outputs, graph.index)
    if part.stateful:
        raise Untraceable("it has state, which the frames that were kept do not show")
    ends = part.subgraphs[0].outputs
    return part, [
        Sample(
            tuple(given[index] for index in inputs),
            observed={end: got[index] for end, index in zip(ends, outputs, strict=True)},
            name=f"inference {sample.inference}",
        )
        for sample, (given, got) in zip(run.samples, frames, strict=True)
    ]


def _span(part: Model) -> str:
    operators = part.subgraphs[0].operators
    return f"{count(len(operators), 'operator')} that end in {operators[-1].name}"


def _options_by_part(
    source: Model, parts: Sequence[Model], options: ParityOptions
) -> Iterator[ParityOptions | None]:
    """``per_output`` names the partitions' outputs. ``None`` is for one with all of its ignored."""

    def names(model: Model) -> list[str]:
        return [model.subgraphs[0].tensors[index].name for index in model.subgraphs[0].outputs]

    by_position: dict[str | int, str] = dict(enumerate(names(source)))
    wanted = {by_position.get(key, key): limits for key, limits in options.per_output.items()}
    known = [name for part in parts for name in names(part)]
    for key in wanted if parts else ():
        if key not in known:
            hint = suggest(str(key), known)
            raise UsageError(f"per_output names {key!r}; the NPU's outputs are {known}.{hint}")
    for part in parts:
        own = {name: wanted[name] for name in names(part) if name in wanted}
        ignored = all(name in own and own[name].ignore for name in names(part))
        yield None if ignored else options.model_copy(update={"per_output": own})
