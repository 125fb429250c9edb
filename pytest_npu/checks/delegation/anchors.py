"""Which tensors and operators of a converted subgraph are still those of its source."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_npu.model import Operator, Subgraph, Tensor, Trait

#: What converters put around a compiled node to pad, trim, lay out or retype its tensors.
GLUE = Trait.RESHAPES | Trait.PADS | Trait.SLICES | Trait.TRANSPOSES | Trait.QUANTIZES
_SUFFIX = re.compile(r"(/pad|/slice|_int8|_uint8|_npu|_cpu)$")


class Misfit(Exception):
    """The source is not the one that the file was made from. The message says how they differ."""


def show(tensor: Tensor) -> str:
    return f"{tensor.name[-60:]!r} ({tensor.type_name} {list(tensor.shape)})"


def _names(name: str) -> list[str]:
    """A name, and what it may have been before a converter added to it."""
    names = [name]
    while len(names) < 4 and (shorter := _SUFFIX.sub("", names[-1])) != names[-1]:
        names.append(shorter)
    return names


def _same_type(tensor: Tensor, original: Tensor) -> bool:
    types = {tensor.type_name, original.type_name}
    return len(types) == 1 or types == {"INT8", "UINT8"}


def _fits(tensor: Tensor, original: Tensor) -> bool:
    # Vela changes ranks, and a custom operator's outputs have no shape until it is prepared.
    same_size = tensor.size == original.size or not (tensor.shape and original.shape)
    return same_size and _same_type(tensor, original)


def _padded(tensor: Tensor, original: Tensor) -> bool:
    return (
        _same_type(tensor, original)
        and tensor.shape[:-1] == original.shape[:-1]
        and tensor.size > original.size
    )


class Anchors:
    """The tensors and operators that a converted subgraph shares with its source.

    Tensors are paired by name first, and from there along the operators that were not compiled.
    """

    def __init__(self, graph: Subgraph, source: Subgraph, compiled: Iterable[int]) -> None:
        self.graph, self.source = graph, source
        self.compiled = set(compiled)
        #: Both map an index in the converted subgraph to one in the source.
        self.tensors: dict[int, int] = {}
        self.operators: dict[int, int] = {}
        #: The converted tensors that were found by their name.
        self.named: set[int] = set()
        self._taken: set[int] = set()
        self._pair_ends("input", graph.inputs, source.inputs)
        self._pair_ends("output", graph.outputs, source.outputs)
        self._pair_names()
        left = [op for op in graph.operators if op.index not in self.compiled]
        for op in reversed(left):
            self._pair_by_output(op)
        for op in left:
            self._pair_by_input(op)

    def pair(self, op: Operator, original: Operator) -> None:
        self.operators[op.index] = original.index
        self._taken.add(original.index)
        sides = ((op.inputs, original.inputs), (op.outputs, original.outputs))
        for mine, theirs in (pair for side in sides for pair in zip(*side, strict=False)):
            if min(mine, theirs) < 0 or self.graph.tensors[mine].is_constant:
                continue
            if _fits(self.graph.tensors[mine], self.source.tensors[theirs]):
                self.tensors.setdefault(mine, theirs)

    def is_free(self, original: Operator) -> bool:
        return original.index not in self._taken

    def _pair_ends(self, side: str, mine: Sequence[int], theirs: Sequence[int]) -> None:
        if len(mine) != len(theirs):
            raise Misfit(f"the model has {len(mine)} {side}s and the source {len(theirs)}")
        by_name = self._by_name(theirs)
        found = [self._find(self.graph.tensors[index].name, by_name) for index in mine]
        known = {original.index for original in found if original}
        spare = (self.source.tensors[index] for index in theirs if index not in known)
        for position, (index, match) in enumerate(zip(mine, found, strict=True)):
            tensor = self.graph.tensors[index]
            original = match or next(spare, self.source.tensors[theirs[position]])
            if not _fits(tensor, original) and not (tensor.is_padded and _padded(tensor, original)):
                raise Misfit(f"the model's {side} is {show(tensor)}, the source's {show(original)}")
            self.tensors[index] = original.index
            if match:
                self.named.add(index)

    def _by_name(self, indices: Iterable[int]) -> dict[str, Tensor]:
        tensors = [self.source.tensors[index] for index in set(indices) if index >= 0]
        uses = Counter(tensor.name for tensor in tensors)
        return {tensor.name: tensor for tensor in tensors if tensor.name and uses[tensor.name] == 1}

    @staticmethod
    def _find(name: str, by_name: dict[str, Tensor]) -> Tensor | None:
        return next((by_name[known] for known in _names(name) if known in by_name), None)

    def _pair_names(self) -> None:
        by_name = self._by_name(index for op in self.source.operators for index in op.outputs)
        for op in self.graph.operators:
            for index in op.outputs:
                if index < 0 or index in self.tensors:
                    continue
                tensor = self.graph.tensors[index]
                original = self._find(tensor.name, by_name)
                if original and _fits(tensor, original):
                    self.tensors[index] = original.index
                    self.named.add(index)
                elif original and self._is_trimmed(tensor, original):
                    self.named.add(index)
                elif original and original.name == tensor.name and not op.has(GLUE):
                    raise Misfit(f"the model has {show(tensor)}, the source {show(original)}")

    def _is_trimmed(self, tensor: Tensor, original: Tensor) -> bool:
        """Whether it is ``original`` with padding that is sliced off before the CPU uses it."""
        readers = self.graph.consumers(tensor.index)
        inside = all(op.has(Trait.SLICES) or op.index in self.compiled for op in readers)
        trimmed = any(op.has(Trait.SLICES) for op in readers) or tensor.name != original.name
        return _padded(tensor, original) and inside and trimmed

    def _pair_by_output(self, op: Operator) -> None:
        for index in op.outputs:
            original = self.source.producer(self.tensors.get(index, -1))
            if original and original.name == op.name and self.is_free(original):
                return self.pair(op, original)
        return None

    def _pair_by_input(self, op: Operator) -> None:
        known = [self.tensors[index] for index in op.inputs if index in self.tensors]
        if op.index in self.operators or not known or any(n in self.tensors for n in op.outputs):
            return
        like = [
            original
            for original in self.source.consumers(known[0])
            if original.name == op.name
            and self.is_free(original)
            and set(known) <= set(original.inputs)
            and shapes(self.graph, op) == shapes(self.source, original)
        ]
        if len(like) == 1:
            self.pair(op, like[0])


def shapes(graph: Subgraph, op: Operator) -> tuple[tuple[int, ...], ...]:
    return tuple(graph.tensors[index].shape for index in op.outputs if index >= 0)
