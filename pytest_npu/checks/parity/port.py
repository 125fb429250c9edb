"""Running any build of a model in terms of the source graph's tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Literal

from pytest_npu.checks.parity.values import Array, Sample, Values, adapt
from pytest_npu.errors import ModelError
from pytest_npu.model import Model, Subgraph, Tensor
from pytest_npu.model.tflite.edit import expose

if TYPE_CHECKING:
    from pytest_npu.runtime import RemoteInterpreter

Pair = tuple[Tensor, Tensor]
Side = Literal["inputs", "outputs"]


def signature_of(model: Model, subgraph: int) -> str | None:
    return next((key for key, s in model.signatures.items() if s.subgraph == subgraph), None)


@dataclass(frozen=True, eq=False)
class Port:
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
    ) -> Port:
        """``extra`` maps further tensors of the source to those of ``model``, to be exposed."""
        key = signature_of(source, subgraph) if subgraph else None
        if key is not None and key not in model.signatures:
            raise ModelError(f"model {model.name} has no signature {key!r}")
        graph = source.subgraphs[subgraph]
        target = model.subgraphs[model.signatures[key].subgraph if key is not None else 0]
        inputs, outputs = (_pairs(source, graph, model, target, side) for side in _SIDES)
        if extra:
            outputs += [(graph.tensors[a], target.tensors[b]) for a, b in extra.items()]
            model = expose(model, extra.values(), target.index)
        return cls(source, model, graph, key, inputs, outputs)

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

    def shapes(self, interpreter: RemoteInterpreter) -> list[tuple[int, ...]]:
        """The shapes that the model's inputs have now."""
        details = () if self.key or interpreter.closed else interpreter.get_input_details()
        known = {detail["index"]: tuple(detail["shape"].tolist()) for detail in details}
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
        self, interpreter: RemoteInterpreter, samples: Sequence[Sample], *, rounded: bool = True
    ) -> Iterator[Values]:
        """The results of these samples. One for another entry point runs only for its state."""
        resets = 0

        def stretch(sample: Sample) -> object:
            nonlocal resets
            resets += sample.fresh and self.source.stateful
            return resets, sample.subgraph, [array.shape for array in sample.inputs]

        for _, run in groupby(samples, stretch):
            alike = list(run)
            if alike[0].fresh and self.source.stateful:
                interpreter.reset_state()
            if alike[0].subgraph == self.graph.index:
                for values in self._invoke(interpreter, alike):
                    yield self.read(values, rounded=rounded)
            else:
                other = Port.between(self.source, self.model, alike[0].subgraph)
                list(other._invoke(interpreter, alike))

    def _invoke(self, interpreter: RemoteInterpreter, samples: list[Sample]) -> Iterator[Values]:
        feeds = [self.feed(sample) for sample in samples]
        if self.key is not None:
            signature = self.model.signatures[self.key]
            runner = interpreter.get_signature_runner(self.key)
            for feed in feeds:
                got = runner(**{name: feed[index] for name, index in signature.inputs.items()})
                yield {index: got[name] for name, index in signature.outputs.items()}
            return
        shapes = zip(feeds[0].items(), self.shapes(interpreter), strict=True)
        if changed := [(n, array.shape) for (n, array), shape in shapes if array.shape != shape]:
            for index, shape in changed:
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
        rows: list[list[Array]] = [[feed[n] for n in self.target.inputs] for feed in feeds]
        for outputs in interpreter.run_many(rows):
            yield dict(zip(self.target.outputs, outputs, strict=True))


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
        lambda tensor, _: tensor.name.removesuffix("/pad").removesuffix("_int8"),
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
