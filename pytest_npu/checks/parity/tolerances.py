"""Which of a user's limits apply to which output."""

from __future__ import annotations

from collections.abc import Container, Sequence

from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.tensor_selection import GraphAnalysis
from pytest_npu.checks.parity.values import describe_tensor, is_numeric
from pytest_npu.checks.parity_options import ParityOptions, Tolerance
from pytest_npu.errors import UsageError
from pytest_npu.model import Subgraph, Tensor, Trait
from pytest_npu.text import suggest


def options_by_entry(
    entries: Sequence[EntryPoint], options: ParityOptions
) -> dict[EntryPoint, ParityOptions]:
    """Each entry of ``per_output`` goes to the first entry point that has that output."""
    __tracebackhide__ = True
    key2entry: dict[str | int, EntryPoint] = {}
    for entry in entries:
        for key in _key2output(entry):
            key2entry.setdefault(key, entry)
    for key in options.per_output:
        if key not in key2entry:
            hint = suggest(str(key), map(str, key2entry))
            raise UsageError(f"per_output names {key!r}; the outputs are {list(key2entry)}.{hint}")
    given = options.per_output.items()
    own = {entry: {k: v for k, v in given if key2entry[k] is entry} for entry in entries}
    return {entry: options.model_copy(update={"per_output": own[entry]}) for entry in entries}


def by_default(entry: EntryPoint, options: ParityOptions, outputs: Container[int]) -> ParityOptions:
    """Calibrated limits for just these outputs: a user's are not meant for generated inputs."""
    others = {key for key, index in _key2output(entry).items() if index not in outputs}
    return ParityOptions.model_construct(
        per_output=dict.fromkeys(others, Tolerance(ignore=True)),
        samples=options.samples,
        seed=options.seed,
        repeats=options.repeats,
        reference=options.reference,
        inner=options.inner,
        deep=options.deep,
    )


def output_tolerances(
    entry: EntryPoint, options: ParityOptions, analysis: GraphAnalysis
) -> tuple[dict[int, Tolerance], list[str]]:
    """The limits of each output to be judged, by its index in the source; and caveats."""
    __tracebackhide__ = True
    key2output = _key2output(entry)
    wanted = dict.fromkeys(entry.graph.outputs, options.tolerance)
    wanted |= {key2output[key]: limits for key, limits in options.per_output.items()}
    found, caveats = {}, []
    for index, limits in wanted.items():
        tensor = entry.graph.tensors[index]
        label = f"output {tensor.name!r}"
        if limits.ignore:
            continue
        if not is_numeric(tensor):
            caveats.append(f"{label} was not compared: it is {describe_tensor(tensor)}")
            continue
        if limits.max_steps is not None and analysis.select(index, "output").step is None:
            raise UsageError(f"{label} is not quantized, so max_steps means nothing: use atol")
        if limits.top_k is not None and _classes(tensor) <= limits.top_k:
            limits = limits.model_copy(update={"top_k": None, "min_agreement": None})
            rest = "the other" if limits.explicit else "the calibrated"
            caveats.append(
                f"top_k cannot fail for {label}, which has too few scores along "
                f"its last axis, so {rest} limits decide"
            )
        if wide := _too_wide(entry.graph, tensor, limits):
            caveats.append(f"{wide} cannot fail for {label}, since it spans all of its range")
        found[index] = limits
    if not found and not options.task:
        raise UsageError(f"no output of {entry.model.name} is left to compare as numbers")
    return found, caveats


def _key2output(entry: EntryPoint) -> dict[str | int, int]:
    """An output's index in the source, by each of its names and by its position as shipped."""
    found: dict[str | int, int] = {
        name: index
        for names in entry.names("outputs")
        for name, index in zip(names, entry.graph.outputs, strict=True)
        if name
    }
    shipped2source = {theirs.index: ours.index for ours, theirs in entry.outputs}
    return found | {n: shipped2source[index] for n, index in enumerate(entry.target.outputs)}


def _too_wide(graph: Subgraph, tensor: Tensor, limits: Tolerance) -> str:
    """The names of the limits, if each allows any two values that a quantized output can have."""
    op = graph.producer(tensor.index)
    tensor = graph.tensors[op.inputs[0]] if op and op.has(Trait.DEQUANTIZES) else tensor
    if not tensor.is_quantized or tensor.dtype is None:
        return ""
    steps = 256**tensor.dtype.itemsize - 1
    widest = {"max_steps": steps, "atol": steps * max(tensor.scales), "rtol": 0}
    given = {name: value for name, value in limits if value is not None and name != "ignore"}
    wide = all(name in widest and value >= widest[name] for name, value in given.items())
    return " and ".join(name for name in given if name != "rtol") if wide else ""


def _classes(tensor: Tensor) -> int:
    """How many scores a ranking has. Plain integers are classes already, and no scores."""
    return tensor.shape[-1] if tensor.shape and (tensor.is_float or tensor.is_quantized) else 0
