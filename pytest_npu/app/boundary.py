"""The tensors at the edge of a partition, as those of the model's source."""

from __future__ import annotations

from pytest_npu.checks.delegation.anchors import Anchors, Misfit
from pytest_npu.checks.parity.measure.probes import same_structure
from pytest_npu.checks.parity.values import Array, Values, adapt
from pytest_npu.model import Model, Operator, Subgraph, Tensor, Trait
from pytest_npu.tap import GraphRun, SampledInference


class Untraceable(Exception):
    """A partition cannot be recomputed on the host. The text says why."""


class Boundary:
    """One subgraph of the file that the program loaded, and its counterpart in the source."""

    def __init__(self, model: Model, source: Model, subgraph: int) -> None:
        self.graph = graph = model.subgraphs[subgraph]
        self.source = _counterpart(model, source, graph)
        self._same = {tensor.index: tensor.index for tensor in graph.tensors}
        if not same_structure(graph, self.source):
            compiled = [op.index for op in graph.operators if op.is_custom]
            try:
                self._same = Anchors(graph, self.source, compiled).tensors
            except Misfit as misfit:
                raise Untraceable(str(misfit)) from None

    def values(self, run: GraphRun, sample: SampledInference, number: int) -> tuple[Values, Values]:
        """What was known when partition ``number`` began, and what it gave, by source tensor.

        Earlier partitions count, since compiled nodes may share tensors that they do not list.
        """
        known: Values = {}
        for earlier in range(number + 1):
            for side in (sample.inputs, sample.outputs) if earlier < number else (sample.inputs,):
                for index, array in side[earlier].items():
                    if array is not None and self._is_whole(index, run, earlier):
                        known |= self._in_source(index, array, forwards=side is sample.outputs)
        results: Values = {}
        for index, array in sample.outputs[number].items():
            used = index in self.graph.outputs or self.graph.consumers(index)
            if used and self._is_whole(index, run, number):
                found = {} if array is None else self._in_source(index, array, forwards=True)
                if not found:
                    why = "was too large to keep" if array is None else "is not in the source"
                    raise Untraceable(f"its result {self.graph.tensors[index].name!r} {why}")
                results |= found
        return {n: array for n, array in known.items() if n not in results}, results

    def _is_whole(self, index: int, run: GraphRun, number: int) -> bool:
        """Several compiled nodes may each write a part of one tensor."""
        if not 0 <= index < len(self.graph.tensors):
            raise Untraceable("the tap's record does not fit the model")
        last = self.graph.producer(index)
        later = run.partitions[number + 1 :]
        return not (last and any(last.index in partition.operators for partition in later))

    def _in_source(self, index: int, array: Array, *, forwards: bool) -> Values:
        """Follow a value through the padding and trimming that a converter put around its node."""
        graph, tensor = self.graph, self.graph.tensors[index]
        if array.dtype != tensor.dtype:
            raise Untraceable(f"{tensor.name!r} has another type than the file gives it")
        if index in self._same:
            original = self.source.tensors[self._same[index]]
            return {original.index: adapt(array, tensor, original)}
        found: Values = {}
        for op in graph.consumers(index) if forwards else filter(None, [graph.producer(index)]):
            if _keeps_values(graph, op):
                other = graph.tensors[op.outputs[0] if forwards else op.inputs[0]]
                found |= self._in_source(
                    other.index, adapt(array, tensor, other), forwards=forwards
                )
        return found


def _keeps_values(graph: Subgraph, op: Operator) -> bool:
    """Whether ``adapt`` does what this operator does: reshape, retype, or add or drop channels."""
    if not op.has(Trait.PADS | Trait.SLICES):
        return op.has(Trait.RESHAPES | Trait.QUANTIZES)
    before, after, amounts = (graph.tensors[n] for n in (op.inputs[0], op.outputs[0], op.inputs[1]))
    return before.shape[:-1] == after.shape[:-1] and _starts_at_zero(amounts)


def _starts_at_zero(amounts: Tensor) -> bool:
    """A slice's starts, or a padding's pairs of before and after."""
    if not amounts.is_constant:
        return False
    values = amounts.array()
    return not (values[:, 0] if values.ndim == 2 else values).any()


def _counterpart(model: Model, source: Model, graph: Subgraph) -> Subgraph:
    named = [other for other in source.subgraphs if other.name == graph.name]
    if model is source or graph.index == 0:
        return source.subgraphs[graph.index]
    if len(named) != 1:
        raise Untraceable(f"the source has no one subgraph named {graph.name!r}")
    return named[0]
