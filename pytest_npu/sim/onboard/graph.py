"""One subgraph of the runtime, as a delegate sees it."""

from __future__ import annotations

import ctypes as c
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import abi

#: The runtime lets a kernel add this many tensors without the others moving.
_HEADROOM = 16


class Failure(Exception):
    """A delegate's call fails. The text, if any, goes to the runtime's error reporter."""


class Op(NamedTuple):
    """One node of the runtime's execution plan."""

    number: int
    name: str
    is_custom: bool
    code: int
    inputs: list[int]
    outputs: list[int]


class Graph:
    """One subgraph of the running interpreter, read through its ``TfLiteContext``."""

    def __init__(self, address: int, names: Sequence[str]) -> None:
        self.address = address
        self.context = abi.Context.from_address(address)
        self._names = names
        self._add_tensors = abi.AddTensors(self.context.add_tensors)
        self._lend_callback = abi.AddTensors(self._lend)
        self._spare = range(0)

    def tensor(self, index: int) -> abi.TfLiteTensor:
        tensor: abi.TfLiteTensor = self.context.tensors[index]
        return tensor

    def names_of(self, op: Op) -> set[str]:
        """What a fault may call an operator."""
        return {op.name, *(self.tensor(index).label for index in op.outputs)}

    def node(self, number: int) -> tuple[abi.TfLiteNode, abi.Registration]:
        """Only while the delegate is being applied; both move when a node is added."""
        node, registration = c.c_void_p(), c.c_void_p()
        if self.context.get_node(self.address, number, node, registration) != abi.OK:
            raise Failure
        return (
            abi.TfLiteNode.from_address(node.value or 0),
            abi.Registration.from_address(registration.value or 0),
        )

    def plan(self) -> list[Op]:
        """The operators in the order in which they run."""
        numbers = c.c_void_p()
        if self.context.get_execution_plan(self.address, numbers) != abi.OK:
            raise Failure
        return [self._op(number) for number in abi.read_ints(numbers.value)]

    def _op(self, number: int) -> Op:
        node, registration = self.node(number)
        code = registration.builtin_code
        name = self._names[code] if code < len(self._names) else f"BUILTIN_{code}"
        is_custom = name == "CUSTOM"
        if is_custom:
            name = str(registration.custom_name or b"", "utf-8", "replace")
        inputs = [index for index in abi.read_ints(node.inputs) if index >= 0]
        return Op(number, name, is_custom, code, inputs, abi.read_ints(node.outputs))

    def relist(self, op: Op, more_inputs: list[int], outputs: list[int]) -> Op:
        """Change what an operator lists, before it is replaced."""
        node, _ = self.node(op.number)
        node.inputs = abi.replace_ints(node.inputs, abi.read_ints(node.inputs) + more_inputs)
        node.outputs = abi.replace_ints(node.outputs, outputs)
        return self._op(op.number)

    def prepare(self, node: abi.TfLiteNode, prepare: Any) -> None:
        """Call a builtin kernel's own ``prepare``.

        Kernels hold pointers to tensors while they add more, and trust the headroom that the
        runtime makes before each node. A partition is one node, so tensors are added ahead here
        and lent from that stock.
        """
        if not prepare:
            return
        if len(self._spare) < _HEADROOM:
            first = c.c_int()
            if self._add_tensors(self.address, _HEADROOM, first) != abi.OK:
                raise Failure
            start = self._spare.start if self._spare.stop == first.value else first.value
            self._spare = range(start, first.value + _HEADROOM)
        original = self.context.add_tensors
        self.context.add_tensors = c.cast(self._lend_callback, c.c_void_p).value
        try:
            if prepare(self.address, c.addressof(node)) != abi.OK:
                raise Failure
        finally:
            self.context.add_tensors = original

    def _lend(self, address: int, count: int, first: Any) -> int:
        if count > len(self._spare):
            return int(self._add_tensors(address, count, first))
        if first:
            first[0] = self._spare.start
        self._spare = self._spare[count:]
        return abi.OK
