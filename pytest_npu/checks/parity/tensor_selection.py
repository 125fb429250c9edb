"""Which tensors to judge, and in what unit."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from pytest_npu.checks.parity.values import is_numeric
from pytest_npu.model import Operator, Subgraph, Tensor, Trait

Role = Literal["output", "head", "waypoint", "operator"]
#: ``rounded`` values may be a little off, a ``decided`` one (a class, a chosen box) may flip
#: altogether where the choice was close, and an ``exact`` one owes nothing to rounding.
Kind = Literal["exact", "rounded", "decided"]

_SQUASHES = Trait.SQUASHES | Trait.DEQUANTIZES
MAX_HEADS = 32
WAYPOINTS = 16
#: Elements for each inference: of one optional tensor, and of all waypoints together.
_BUDGET = 1 << 20


@dataclass(frozen=True, eq=False)
class SelectedTensor:
    """A tensor to be compared, and how.

    A *head* is what the network computes before softmax, arg-max or post-processing hides the
    detail. A *waypoint* is an intermediate tensor on the way there.
    """

    tensor: Tensor
    role: Role
    kind: Kind
    #: One rounding step, in stored units; ``None`` for floats that were never quantized.
    step: float | None
    #: What messages call it.
    label: str
    #: For a head, the outputs that are computed from it.
    feeds: Collection[int] = ()


class GraphAnalysis:
    """What one pass through a graph tells of each tensor."""

    def __init__(self, graph: Subgraph) -> None:
        self.graph = graph
        #: Tensors that depend on an input or on state; the rest are constants.
        self.live = {*graph.inputs, *(t.index for t in graph.tensors if t.is_variable)}
        self.kinds: dict[int, Kind] = {
            index: "rounded" for index in self.live if self._is_real(index)
        }
        self._grids = {t.index: max(t.scales) for t in graph.tensors if t.is_quantized}
        for op in graph.operators:
            if op.has(Trait.OPENS_VARIABLE) or self.live.intersection(op.inputs):
                self._visit(op)

    def _is_real(self, index: int) -> bool:
        tensor = self.graph.tensors[index]
        return tensor.is_float or tensor.is_quantized

    def _visit(self, op: Operator) -> None:
        read = {self.kinds.get(index, "exact") for index in op.inputs} - {"exact"}
        # A choice that flips is a jump in what follows, until products blend it with the rest.
        jumps = op.has(Trait.SELECTS) or ("decided" in read and not self.graph.macs(op))
        grids = [self._grids[n] for n in op.inputs if n in self._grids and n in self.kinds]
        for index in set(op.outputs) - {-1}:
            self.live.add(index)
            if self._is_real(index):
                self.kinds[index] = "decided" if jumps else "rounded"
            elif read and not op.has(Trait.READS_SHAPE):
                self.kinds[index] = "decided"
            if op.has(Trait.MOVES_VALUES) and grids:
                self._grids[index] = max(self._grids.get(index, 0), *grids)

    def select(self, index: int, role: Role, feeds: Collection[int] = ()) -> SelectedTensor:
        tensor = self.graph.tensors[index]
        step = self._grids.get(index) if tensor.is_float else 1.0
        if tensor.is_quantized:
            step = self._grids[index] / max(tensor.scales)
        label = f"output {tensor.name!r}"
        if role != "output" and (op := self.graph.producer(index)):
            label = f"the result of {op.name} {op.index}"
        return SelectedTensor(tensor, role, self.kinds.get(index, "exact"), step, label, feeds)

    def can_expose(self, index: int) -> bool:
        tensor = self.graph.tensors[index]
        return index in self.live and is_numeric(tensor) and bool(self.graph.producer(index))

    def inner(self, outputs: Iterable[int]) -> list[SelectedTensor]:
        """The tensors behind these outputs that show what the outputs may hide."""
        outputs = list(outputs)
        head2feeds: dict[int, list[int]] = {}
        for output in outputs:
            for head in self._heads(output):
                head2feeds.setdefault(head, []).append(output)
        heads = [index for index in head2feeds if index not in self.graph.outputs][:MAX_HEADS]
        taken = {*heads, *self.graph.outputs}
        return [
            *(self.select(index, "head", head2feeds[index]) for index in sorted(heads)),
            *(self.select(index, "waypoint") for index in self._waypoints(outputs, taken)),
        ]

    def _heads(self, output: int) -> list[int]:
        """Walk back to the last products, and take what is squashed or decided on the way."""
        found, met, pending = [], set(), deque([(output, False)])
        while pending:
            index, hidden = pending.popleft()
            op = self.graph.producer(index)
            if op is None or index in met or not self.can_expose(index):
                continue
            met.add(index)
            last = self.graph.macs(op) > 0
            fits = self.graph.tensors[index].size <= _BUDGET * (16 if last else 1)
            # A mere reshaping shows no more than its input, which still has its channels.
            passes_on = op.has(Trait.RESHAPES) or not fits
            if fits and (last or (hidden and not passes_on)) and self.kinds.get(index) == "rounded":
                found.append(index)
            if not last:
                hides = op.has(_SQUASHES) or self.kinds.get(index) == "decided"
                pending.extend((n, hides or (hidden and passes_on)) for n in op.inputs if n >= 0)
        return found

    def _waypoints(self, outputs: list[int], taken: set[int]) -> list[int]:
        """The smallest result in each part of the graph. Later layers can wash an error out."""
        graph = self.graph
        candidates = [
            graph.tensors[index]
            for op in (graph.operators[n] for n in graph.between((), outputs))
            for index in op.outputs[:1]
            if graph.macs(op) and index not in taken and self.can_expose(index)
        ]
        stride = math.ceil(len(candidates) / WAYPOINTS) or 1
        chosen = [
            min(reversed(candidates[start : start + stride]), key=lambda tensor: tensor.size)
            for start in range(0, len(candidates), stride)
        ]
        chosen.sort(key=lambda tensor: tensor.size)
        while sum(tensor.size for tensor in chosen) > _BUDGET:
            chosen.pop()
        return sorted(tensor.index for tensor in chosen)
