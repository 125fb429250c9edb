"""Running any build of a model in terms of the source graph's tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from pytest_npu.checks.parity.values import Sample, Values, adapt
from pytest_npu.errors import ModelError
from pytest_npu.model import Model, Subgraph, Tensor
from pytest_npu.runtime.executor import Executor

Pair = tuple[Tensor, Tensor]
Side = Literal["inputs", "outputs"]


def signature_of(model: Model, subgraph: int) -> str | None:
    return next((key for key, s in model.signatures.items() if s.subgraph == subgraph), None)


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """One entry point of ``source``, and the tensors of ``model`` that stand for its own."""

    source: Model
    model: Model
    graph: Subgraph
    #: The signature to call, or ``None`` for the first subgraph.
    key: str | None
    inputs: list[Pair]
    outputs: list[Pair]

    @classmethod
    def between(
        cls, source: Model, model: Model, subgraph: int, extra: Mapping[int, int] | None = None
    ) -> EntryPoint:
        """``extra`` maps further tensors of the source to those of ``model``, to be exposed."""
        key = signature_of(source, subgraph) if subgraph else None
        if key is not None and key not in model.signatures:
            raise ModelError(f"model {model.name} has no signature {key!r}")
        graph = source.subgraphs[subgraph]
        target = model.subgraphs[model.signatures[key].subgraph if key is not None else 0]
        inputs, outputs = (_pairs(source, graph, model, target, side) for side in _SIDES)
        if extra:
            outputs += [(graph.tensors[a], target.tensors[b]) for a, b in extra.items()]
            model = model.format.expose(model, extra.values(), target.index)
        return cls(source, model, graph, key, inputs, outputs)

    @classmethod
    def exposing(cls, model: Model, subgraph: int, tensors: Iterable[int] = ()) -> EntryPoint:
        """A model as its own source, with these tensors as further outputs."""
        return cls.between(model, model, subgraph, {index: index for index in tensors})

    @property
    def target(self) -> Subgraph:
        signatures = self.model.signatures
        return self.model.subgraphs[0 if self.key is None else signatures[self.key].subgraph]

    def names(self, side: Side) -> list[list[str]]:
        """The ways in which a user may name the inputs or outputs, in the source's order."""
        pairs: list[Pair] = getattr(self, side)
        keys = _keys(self.source, self.graph, side)
        return [
            [theirs.name for _, theirs in pairs],
            [ours.name for ours, _ in pairs],
            [keys.get(ours.index, "") for ours, _ in pairs],
        ]

    def shapes(self, executor: Executor) -> list[tuple[int, ...]]:
        """The shapes that the model's inputs have now."""
        known = {} if self.key or executor.closed else executor.input_shapes()
        return [known.get(theirs.index, theirs.shape) for _, theirs in self.inputs]

    def feed(self, sample: Sample) -> Values:
        """A sample's inputs, by the model's own tensor indices."""
        pairs = zip(sample.inputs, self.inputs, strict=True)
        return {theirs.index: adapt(array, ours, theirs) for array, (ours, theirs) in pairs}

    def read(self, values: Values, *, rounded: bool = True) -> Values:
        """The model's outputs, as those of the source."""
        return {
            ours.index: adapt(values[theirs.index], theirs, ours, rounded=rounded)
            for ours, theirs in self.outputs
        }

    def run(
        self, executor: Executor, samples: Sequence[Sample], *, rounded: bool = True
    ) -> Iterator[Values]:
        """The results of these samples. One for another entry point runs only for its state."""
        resets = 0

        def group(sample: Sample) -> tuple[int, int]:
            nonlocal resets
            resets += sample.fresh and self.source.stateful
            return resets, sample.subgraph

        for (_, subgraph), grouped in groupby(samples, group):
            alike, own = list(grouped), subgraph == self.graph.index
            if alike[0].fresh and self.source.stateful:
                executor.reset_state()
            entry = self if own else EntryPoint.between(self.source, self.model, subgraph)
            for values in executor.run_feeds([entry.feed(sample) for sample in alike], entry.key):
                if own:
                    yield self.read(values, rounded=rounded)


_SIDES: tuple[Side, Side] = ("inputs", "outputs")


def _keys(model: Model, graph: Subgraph, side: Side) -> dict[int, str]:
    key = signature_of(model, graph.index)
    named = {} if key is None else getattr(model.signatures[key], side)
    return {index: name for name, index in named.items()}


def _pairs(
    source: Model, graph: Subgraph, model: Model, target: Subgraph, side: Side
) -> list[Pair]:
    """Pair by the best evidence first: converters reorder, rename, retype and pad."""
    ours = [graph.tensors[index] for index in getattr(graph, side)]
    free = [target.tensors[index] for index in getattr(target, side)]
    if len(ours) != len(free):
        raise ModelError(f"{model.name} has {len(free)} {side}, and {source.name} {len(ours)}")
    our_keys, their_keys = _keys(source, graph, side), _keys(model, target, side)
    marks: tuple[Callable[[Tensor, dict[int, str]], Hashable], ...] = (
        lambda tensor, keys: keys.get(tensor.index, tensor),
        lambda tensor, _: (tensor.name, tensor.size),
        lambda tensor, _: tensor.original_name,
        lambda tensor, _: tensor.size,
        lambda tensor, _: None,
    )
    found: dict[int, Tensor] = {}
    for mark in marks:
        mark2free: dict[Hashable, list[Tensor]] = {}
        for other in reversed(free):
            mark2free.setdefault(mark(other, their_keys), []).append(other)
        for position, tensor in enumerate(ours):
            if position not in found and (fitting := mark2free.get(mark(tensor, our_keys))):
                found[position] = fitting.pop()
        taken = set(found.values())
        free = [other for other in free if other not in taken]
    return [(tensor, found[position]) for position, tensor in enumerate(ours)]
