"""The two kinds of node that a partition runs: builtin operators, and compiled graphs."""

from __future__ import annotations

import ctypes as c
import math
import weakref
from typing import Any, Protocol

import numpy as np

from . import abi
from .effects import Effects, damage
from .graph import Failure, Graph, Op
from .rounding import EXACT, Rounding
from .variants import FP16_ACCUMULATOR, to_fp16


class NodeRunner(Protocol):
    """One node that a partition runs."""

    op: Op

    def prepare(self, late: bool) -> list[int]:
        """Size the outputs, and return the scratch tensors. ``late`` means on each run."""

    def run(self, effects: Effects) -> None:
        """Compute the outputs."""


class Builtin:
    """Runs the runtime's own kernel, and then rounds the result the NPU's way."""

    def __init__(self, graph: Graph, op: Op) -> None:
        self.op = op
        self._graph = graph
        node, registration = graph.node(op.number)
        self._prepare, self._invoke = (
            abi.Call.from_buffer_copy(call) for call in (registration.prepare, registration.invoke)
        )
        # On a copy, because the runtime gives no memory to the scratch tensors of a replaced node.
        self._node = abi.TfLiteNode.from_buffer_copy(node)
        self._node.temporaries = abi.replace_ints(None, [])
        self._address = c.addressof(self._node)
        weakref.finalize(self, _free_temporaries, self._node)
        self._rounds = op.name not in EXACT and graph.tensor(op.outputs[0]).quantized
        self._effects: Effects | None = None
        self._place: tuple[int, int] | None = None
        self._values: Any = None

    def prepare(self, late: bool) -> list[int]:
        self._late = late
        if late:
            for index in self.op.outputs:
                tensor = self._graph.tensor(index)
                if tensor.allocation_type == abi.ARENA:
                    tensor.allocation_type, tensor.data = abi.DYNAMIC, None
            return []
        self._graph.prepare(self._node, self._prepare)
        return abi.read_ints(self._node.temporaries)

    def _take_on(self, effects: Effects) -> None:
        self._effects, self._runs = effects, 0
        self._roundings: list[Rounding] = []
        names = {n: {self.op.name, self._graph.tensor(n).label} - {""} for n in self.op.outputs}
        self._faults = {n: found for n in names if (found := effects.aimed_at(names[n]))}

    def run(self, effects: Effects) -> None:
        if effects is not self._effects:
            self._take_on(effects)
        if self._late:
            self._prepare_late()
        self._compute(effects)
        self._runs += 1
        for index, faults in self._faults.items():
            given = next(t for t in self._inputs() if t.allocation_type != abi.CONSTANT)
            damage(faults, self._graph.tensor(index), given, self._runs)

    def _inputs(self) -> list[abi.TfLiteTensor]:
        return [self._graph.tensor(index) for index in self.op.inputs]

    def _compute(self, effects: Effects) -> None:
        if self._invoke(self._graph.address, self._address) != abi.OK:
            raise Failure
        if not self._rounds:
            return
        tensor = self._graph.tensor(self.op.outputs[0])
        # A constant result is worked out once, and must not drift with each run.
        if tensor.allocation_type not in (abi.ARENA, abi.DYNAMIC) or not tensor.bytes:
            return
        if variant := effects.variants.get(self.op.name):
            variant(self._inputs(), tensor, self._node.builtin_data)
            return
        place = (tensor.data, tensor.bytes)
        if place != self._place:
            self._place, self._values = place, tensor.array()
        if not self._roundings or self._roundings[0].size != self._values.size:
            self._roundings = [Rounding(it, tensor.label, self._values) for it in effects.noises]
        for rounding in self._roundings:
            rounding.apply(self._values)

    def _prepare_late(self) -> None:
        """The arena is laid out by now, so these tensors go on the heap."""
        self._graph.prepare(self._node, self._prepare)
        for index in self.op.outputs + abi.read_ints(self._node.temporaries):
            tensor = self._graph.tensor(index)
            if tensor.allocation_type in (abi.ARENA, abi.PERSISTENT, abi.DYNAMIC):
                tensor.allocation_type = abi.DYNAMIC
                # Kernels may read a little past the end.
                tensor.data = abi.libc.realloc(tensor.data, tensor.bytes + 64)


class Fp16(Builtin):
    """A float operator whose inputs, weights and results are rounded to fp16."""

    def __init__(self, graph: Graph, op: Op, accumulator: bool) -> None:
        super().__init__(graph, op)
        plain = all(tensor.type == abi.FLOAT32 for tensor in self._inputs())
        self._variant = FP16_ACCUMULATOR.get(op.name) if accumulator and plain else None

    def _compute(self, effects: Effects) -> None:
        # The kernel is lent rounded copies, since others may read the same tensors.
        floats = [t for t in self._inputs() if t.type == abi.FLOAT32 and not t.is_variable]
        lent = [(t, t.data, to_fp16(t.array())) for t in floats if not t.sparsity]
        try:
            for tensor, _, copy in lent:
                tensor.data = copy.ctypes.data
            if self._variant:
                output = self._graph.tensor(self.op.outputs[0])
                self._variant(self._inputs(), output, self._node.builtin_data)
            else:
                super()._compute(effects)
        finally:
            for tensor, data, _ in lent:
                tensor.data = data
        for values in (self._graph.tensor(index).array() for index in self.op.outputs):
            values[:] = to_fp16(values)


def _free_temporaries(node: abi.TfLiteNode) -> None:
    abi.libc.free(node.temporaries)


def scratch_of(graph: Graph, op: Op) -> list[int]:
    """Vela's scratch areas are inputs that nothing writes, so the runtime gives them no memory."""
    areas = op.inputs[2:4] if op.name == "ethos-u" else []
    return [index for index in areas if graph.tensor(index).allocation_type == abi.ARENA]


class Idle:
    """A compiled node that finishes no tensor. The node that needs its work does that work."""

    def __init__(self, graph: Graph, op: Op) -> None:
        self.op = op
        self._graph = graph

    def prepare(self, late: bool) -> list[int]:
        return scratch_of(self._graph, self.op)

    def run(self, effects: Effects) -> None:
        pass


class Compiled:
    """Runs a converter's node, through an interpreter of the operators that it stands for."""

    def __init__(self, graph: Graph, op: Op, inputs: list[int], interpreter: Any) -> None:
        self.op = op
        self._graph = graph
        self._interpreter = interpreter
        self._shapes = {index: self._shape(index) for index in inputs + op.outputs}
        self._state = next((index for index in inputs if graph.tensor(index).is_variable), None)
        interpreter.allocate_tensors()
        self._inputs = self._pair(inputs, interpreter.get_input_details())
        self._outputs = self._pair(op.outputs, interpreter.get_output_details())

    def _pair(self, outer: list[int], inner: list[dict[str, Any]]) -> list[tuple[int, Any]]:
        views = [self._interpreter.tensor(detail["index"]) for detail in inner]
        return list(zip((n for n in outer if not self._graph.tensor(n).is_variable), views))

    def _shape(self, index: int) -> list[int]:
        return abi.read_ints(self._graph.tensor(index).dims)

    def prepare(self, late: bool) -> list[int]:
        for index, _ in self._inputs:
            # Vela may hand the operator before this one a reshaped tensor, which shows here.
            if math.prod(self._shape(index)) != math.prod(self._shapes[index]):
                raise Failure(
                    f"{self.op.name} was compiled for an input of shape {self._shapes[index]}, "
                    f"not {self._shape(index)}."
                )
        return scratch_of(self._graph, self.op)

    def _follow_reset(self, state: abi.TfLiteTensor) -> None:
        """The state is the inner interpreter's. The node's own holds a mark that a reset wipes."""
        values, mark = state.array(), state.zero_point ^ 1
        if (values != mark).any():
            self._interpreter.reset_all_variables()
            values.fill(mark)

    def run(self, effects: Effects) -> None:
        if self._state is not None:
            self._follow_reset(self._graph.tensor(self._state))
        for index, view in self._inputs:
            inner = view()
            outer = self._graph.tensor(index).array()
            inner[...] = _as(inner.dtype, self._unpadded(index, outer, inner.shape))
            # The interpreter refuses to run while a view of its memory is held.
            del inner
        self._interpreter.invoke()
        for index, view in self._outputs:
            tensor = self._graph.tensor(index)
            outer = tensor.array()
            result = _as(outer.dtype, view())
            outer.fill(tensor.zero_point)
            self._unpadded(index, outer, result.shape)[...] = result

    def _unpadded(self, index: int, values: Any, shape: tuple[int, ...]) -> Any:
        """A view of a boundary tensor without the channels that the converter added."""
        if values.size == math.prod(shape):
            return values.reshape(shape)
        return values.reshape(*shape[:-1], self._shapes[index][-1])[..., : shape[-1]]


def _as(dtype: Any, values: Any) -> Any:
    """The same real values in the other 8-bit type, whose zero point is 128 away."""
    return values if values.dtype == dtype else (values.view(np.uint8) ^ 0x80).view(dtype)
