"""The cases: models of one operator, generated from a seed or cut out of a user's model."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_npu.conformance.recipes import PER_CHANNEL, RECIPES, Draft, Span
from pytest_npu.errors import UsageError
from pytest_npu.model import Model, Operator, Subgraph, Tensor
from pytest_npu.model.tflite.edit import cut_operators, repair
from pytest_npu.model.tflite.quantize import quantize
from pytest_npu.stacks import compiler_of
from pytest_npu.text import printable, suggest

#: For each sample, the share of the input's range that is noise. The rest is a level for each
#: channel, without which a mean or a maximum would be the same for every sample.
_NOISE = (1.0, 1.0, 0.75, 0.5, 0.5, 0.25, 0.25, 0.1)
#: A trained layer saturates on inputs that fill their range, which real activations never do.
_TRAINED_GAINS = (1, 1 / 4, 1 / 16, 1 / 64)
#: The quick subset has each operator's simplest case, and this many if the operator has weights.
_QUICK_WITH_WEIGHTS = 4
#: The margin, in steps, by which a winner of top-k leads, so that rounding cannot swap the two.
_LEAD = 3


@dataclass(frozen=True)
class Case:
    """One test of the operator suite. ``build`` makes its model of a single operator."""

    #: Stable, and free of spaces and of the characters that patterns use.
    id: str
    operator: str
    #: Its column in the support table.
    variant: str
    build: Callable[[], Model] = field(repr=False)
    quick: bool = True
    #: Why this operator cannot be tried apart from its model, if so.
    obstacle: str = ""
    #: A set of samples is drawn for each of these factors, which scale it around the zero point.
    gains: tuple[float, ...] = (1,)

    def samples(self, model: Model) -> list[list[NDArray[Any]]] | None:
        """Seeded inputs over the whole range of each type; ``None`` where floats have no range."""
        graph, random = model.subgraphs[0], _random(self.id)
        inputs = [graph.tensors[index] for index in graph.inputs]
        if not all(tensor.is_quantized for tensor in inputs):
            return None

        def draw(tensor: Tensor, noise: float, gain: float) -> NDArray[Any]:
            ends, zero = np.iinfo(str(tensor.dtype)), tensor.zero_points[0]
            steps = _sample(random, tensor.shape, (ends.min - zero, ends.max - zero), noise)
            return np.asarray(np.round(zero + gain * steps), ends.dtype)

        return [
            [_without_ties(graph, draw(tensor, noise, gain), random) for tensor in inputs]
            for gain in self.gains
            for noise in _NOISE
        ]


def choose_cases(models: Sequence[str], operators: Sequence[str], quick: bool) -> list[Case]:
    """The cases of these model files or else the generated ones, narrowed as the user asks."""
    cases = [case for path in dict.fromkeys(models) for case in model_cases(Model.load(path))]
    if len({case.id for case in cases}) < len(cases):
        raise UsageError("two of the models have the same name, so their cases would too")
    cases = cases if models else list(generated_cases())
    known = sorted({case.operator for case in cases})
    wanted = {name.upper() for name in operators}
    for name in sorted(wanted.difference(map(str.upper, known))):
        hint = suggest(name, known) or f" There are: {', '.join(known)}."
        raise UsageError(printable(f"no case has the operator {name!r}.{hint}"))
    return [
        case
        for case in cases
        if (case.quick or not quick) and (case.operator.upper() in wanted or not wanted)
    ]


def _random(seed: str) -> np.random.RandomState:
    # Unlike the newer generators, RandomState gives the same numbers in every numpy release.
    digest = hashlib.sha256(seed.encode()).digest()
    return np.random.RandomState(int.from_bytes(digest[:4], "little"))


def _sample(
    random: np.random.RandomState, shape: tuple[int, ...], span: Span, noise: float
) -> NDArray[np.float64]:
    levels = (random.uniform(size=shape[-1:]) + random.uniform()) % 1
    mixed = noise * random.uniform(size=shape) + (1 - noise) * levels
    return np.asarray(span[0] + mixed * (span[1] - span[0]))


def _without_ties(
    graph: Subgraph, values: NDArray[Any], random: np.random.RandomState
) -> NDArray[Any]:
    """Give an operator that chooses among values clear winners, at random places.

    Thousands of 8-bit values hold their maximum many times over, and any of those is right.
    """
    op = graph.operators[0]
    if op.name not in ("ARG_MAX", "ARG_MIN", "TOPK_V2") or not values.ndim:
        return values
    operand = int(graph.tensors[op.inputs[1]].array().flat[0])
    axis, winners = (-1, operand) if op.name == "TOPK_V2" else (operand, 1)
    ends, sign = np.iinfo(values.dtype), -1 if op.name == "ARG_MIN" else 1
    rows = sign * np.moveaxis(values, axis, -1).astype(np.int64)
    lead = min(_LEAD, (ends.max - ends.min) // max(winners, 1))
    rows = np.minimum(rows, max(sign * ends.max, sign * ends.min) - lead * winners)
    places = np.argsort(random.uniform(size=rows.shape))[..., :winners]
    ranks = np.arange(1, places.shape[-1] + 1)
    np.put_along_axis(rows, places, rows.max(-1, keepdims=True) + lead * ranks, -1)
    return np.ascontiguousarray(np.moveaxis(sign * rows, -1, axis), values.dtype)


@cache
def generated_cases() -> tuple[Case, ...]:
    """For each operator and variant, cases that cover every pair of parameter values."""
    cases = []
    for operator, recipe in sorted(RECIPES.items()):
        quick = _QUICK_WITH_WEIGHTS if PER_CHANNEL in recipe.variants else 1
        for variant in recipe.variants:
            stem = f"{operator}-{variant.replace('-', '_').replace(' ', '_')}"
            for number, values in enumerate(_pairwise(recipe.parameters, stem)):
                name = "-".join([stem, *itertools.starmap(_spell, values.items())])
                build = partial(_generate, name, operator, variant, values)
                cases.append(Case(name, operator, variant, build, quick=number < quick))
    return tuple(cases)


def _spell(name: str, value: Any) -> str:
    text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
    return f"{name}_{text}" if isinstance(value, str) else f"{name}{text}"


def _pairwise(parameters: dict[str, tuple[Any, ...]], seed: str) -> Iterator[dict[str, Any]]:
    """The simplest combination, then random ones that each cover a new pair of values."""
    counts = [len(values) for values in parameters.values()]
    missing = sum(map(math.prod, itertools.combinations(counts, 2)))
    random, choice = _random(seed), [0] * len(counts)
    met: set[Any] = set()
    while len(met) < missing:
        if not met.issuperset(pairs := set(itertools.combinations(enumerate(choice), 2))):
            met |= pairs
            yield {name: parameters[name][n] for name, n in zip(parameters, choice, strict=True)}
        choice = [random.randint(count) for count in counts]


def _generate(name: str, operator: str, variant: str, values: dict[str, Any]) -> Model:
    dtype = variant.split()[0]
    draft = Draft(operator, dtype, _random(f"weights of {name}"))
    model = draft.build(RECIPES[operator].build(draft, **values), f"{name}.tflite")
    if model.quantized:
        return model
    graph = model.subgraphs[0]
    inputs = [
        (graph.tensors[n].shape, span) for n, span in zip(graph.inputs, draft.spans, strict=True)
    ]
    samples = [[_sample(draft.random, *source, noise) for source in inputs] for noise in _NOISE]
    for sample in samples[:1]:
        # The ends of each range must be met, or two inputs would not get the same scale.
        for array, (_, span) in zip(sample, inputs, strict=True):
            array.flat[:2] = span
    return quantize(model, samples, dtype, per_channel=variant == PER_CHANNEL)


def model_cases(model: Model) -> list[Case]:
    """One case for each operator that an inference can run, with its own weights and shapes."""
    if compiler_of(model):
        raise UsageError(printable(f"{model.name} is converted; give the model it was made from"))
    model = repair(model)
    stem = _plain(PurePath(model.name).stem)
    cases: list[Case] = []
    kinds: set[tuple[str, str]] = set()
    for graph in (model.subgraphs[index] for index in model.reachable):
        for op in graph.operators:
            place = f"{graph.index}.{op.index}" if graph.index else f"{op.index}"
            name = f"{_plain(op.name)}-{stem}-op{place}"
            kind, build = (op.name, _variant(graph, op)), partial(_cut, model, op, name)
            quick, obstacle = kind not in kinds, _obstacle(graph, op)
            cases.append(Case(name, *kind, build, quick, obstacle, _TRAINED_GAINS))
            kinds.add(kind)
    return cases


def _plain(text: str) -> str:
    return re.sub(r"[^\w.]", "_", text, flags=re.ASCII)[:80]


def _cut(model: Model, op: Operator, name: str) -> Model:
    return Model.load(cut_operators(model, [op.index], op.subgraph), f"{name}.tflite")


def _variant(graph: Subgraph, op: Operator) -> str:
    tensors = [graph.tensors[index] for index in op.inputs + op.outputs if index >= 0]
    dtype = next((t.type_name.lower() for t in tensors if not t.is_constant), "constant")
    return f"{dtype} per-channel" if any(len(t.scales) > 1 for t in tensors) else dtype


def _obstacle(graph: Subgraph, op: Operator) -> str:
    if op.is_custom:
        return "a custom operator has no reference kernel"
    if op.calls:
        return "control flow is not cut out; the operators that it runs are"
    read = [graph.tensors[n] for n in op.inputs if n >= 0]
    fed = [
        tensor for tensor in read if graph.producer(tensor.index) or tensor.index in graph.inputs
    ]
    if not fed or not op.outputs:
        return "an operator without inputs or outputs cannot run alone"
    if not all(t.type_name.startswith("FLOAT") or (t.scales and t.dtype) for t in fed):
        return "shapes, indices and variables cannot be made up"
    if any(-1 in t.shape_signature[1:] and graph.producer(t.index) for t in fed):
        return "the shape of its input is only known when the whole model runs"
    return ""
