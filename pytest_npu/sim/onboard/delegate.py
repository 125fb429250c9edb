"""A real ``TfLiteDelegate``, written in ctypes so that it needs no compiler."""

from __future__ import annotations

import ctypes as c
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from . import abi
from .effects import Effects
from .graph import Failure, Graph, Op
from .steps import Builtin, NodeRunner

_CONTROL_FLOW = frozenset(("WHILE", "IF", "CALL_ONCE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE"))


def _ends(graph: Graph, op: Op) -> tuple[list[abi.TfLiteTensor], list[abi.TfLiteTensor]]:
    """What a plain operator reads at run time, and what it writes. Nothing for other nodes."""
    if op.is_custom or op.name in _CONTROL_FLOW or op.code == abi.DELEGATE_CODE:
        return [], []
    inputs = [t for t in map(graph.tensor, op.inputs) if t.allocation_type != abi.CONSTANT]
    return inputs, [graph.tensor(index) for index in op.outputs]


def is_float_builtin(graph: Graph, op: Op) -> bool:
    inputs, outputs = _ends(graph, op)
    return bool(inputs and outputs) and all(t.type == abi.FLOAT32 for t in inputs + outputs)


def is_quantized_builtin(graph: Graph, op: Op) -> bool:
    inputs, outputs = _ends(graph, op)
    if not (inputs and outputs and all(tensor.quantized for tensor in inputs)):
        return False
    if op.name in ("ARG_MAX", "ARG_MIN"):
        return bool(outputs[0].type == abi.INT32)
    return all(tensor.quantized for tensor in outputs)


class Partition:
    """The operators that one delegate node has replaced."""

    def __init__(self, graph: Graph, steps: list[NodeRunner], outputs: list[int]) -> None:
        self.graph = graph
        self.steps = steps
        self.outputs = outputs
        #: It runs once in each inference, ahead of the others.
        self.leads = False
        #: It has not run since it was last prepared.
        self.cold = True
        #: The outputs that a stuck NPU repeats.
        self.stuck: list[Any] | None = None
        #: How often it has run since the faults last changed.
        self.faulty_jobs = 0

    def prepare(self, node: abi.TfLiteNode) -> None:
        inner, late = [], False
        for step in self.steps:
            inner += step.prepare(late) + step.op.outputs
            # The shapes after a dynamic tensor are known only once it has been computed.
            late = late or any(
                self.graph.tensor(index).allocation_type == abi.DYNAMIC for index in step.op.outputs
            )
        # The runtime gives memory only to the tensors that some node of its plan mentions.
        node.temporaries = abi.replace_ints(node.temporaries, sorted({*inner} - {*self.outputs}))
        self.cold, self.stuck = True, None

    def run(self, effects: Effects) -> None:
        for step in self.steps:
            step.run(effects)


class Delegate:
    """Takes quantized builtin operators. Subclasses choose otherwise, and add a device."""

    node_name = "SimulatedDelegate"

    def __init__(self, operator_names: Sequence[str]) -> None:
        self.operator_names = operator_names
        self.effects = Effects({})
        #: The operator types and output tensors of the model, and those of them that were taken.
        self.offered: set[str] = set()
        self.taken: set[str] = set()
        self._partitions: dict[int, Partition] = {}
        self._keys = itertools.count(1)
        self._in_callee = False
        self._struct = abi.TfLiteDelegate(
            prepare=abi.Call(_reporting(self._apply)), flags=abi.ALLOW_DYNAMIC_TENSORS
        )
        self._registration = abi.Registration(
            init=abi.Init(self._init),
            free=abi.Free(lambda _, key: self._partitions.pop(key, None) and None),
            prepare=abi.Call(_reporting(self._prepare)),
            invoke=abi.Call(_reporting(self._invoke)),
            builtin_code=abi.DELEGATE_CODE,
            custom_name=self.node_name.encode(),
            version=1,
        )

    def address(self) -> int:
        return c.addressof(self._struct)

    #: What ``Interpreter`` asks of each of its ``experimental_delegates``.
    _get_native_delegate_pointer = address

    def choose(self, graph: Graph, plan: list[Op]) -> list[NodeRunner]:
        return [Builtin(graph, op) for op in plan if is_quantized_builtin(graph, op)]

    def accept(self, partitions: list[Partition]) -> None:
        """May refuse a subgraph's partitions, by raising ``Failure``."""

    def announce(self, delegated: int, total: int, partitions: int) -> None:
        """Hear how a subgraph was divided."""

    def run(self, partition: Partition) -> None:
        partition.run(self.effects)

    def _apply(self, context: int, delegate: int) -> None:
        graph = Graph(context, self.operator_names)
        plan = graph.plan()
        steps = {step.op.number: step for step in self.choose(graph, plan)}
        for op in plan:
            names = graph.names_of(op)
            self.offered |= names
            if isinstance(steps.get(op.number), Builtin):
                self.taken |= names
        self._pending: tuple[Graph, dict[int, NodeRunner], list[Partition]] = (graph, steps, [])
        numbers = abi.pack_ints(list(steps))
        if steps and graph.context.replace_nodes(context, self._registration, numbers, delegate):
            raise Failure
        made = self._pending[2]
        self.accept(made)
        if made:
            made[0].leads = len(made) == len(self._partitions) or not self._in_callee
            self._in_callee |= any(op.name in _CONTROL_FLOW for op in plan)
        self.announce(len(steps), len(plan), len(made))

    def _init(self, context: int, buffer: int, length: int) -> int:
        graph, steps, made = self._pending
        params = abi.DelegateParams.from_address(buffer)
        mine = [steps[number] for number in abi.read_ints(params.nodes)]
        made.append(Partition(graph, mine, abi.read_ints(params.outputs)))
        key = next(self._keys)
        self._partitions[key] = made[-1]
        return key

    def _prepare(self, context: int, address: int) -> None:
        node = abi.TfLiteNode.from_address(address)
        self._partitions[node.user_data].prepare(node)

    def _invoke(self, context: int, address: int) -> None:
        self.run(self._partitions[abi.TfLiteNode.from_address(address).user_data])


def _reporting(function: Callable[[int, int], None]) -> Callable[[int, int], int]:
    """ctypes would print an exception and return garbage, which may read as success."""

    def call(context: int, argument: int) -> int:
        try:
            function(context, argument)
        except BaseException as error:
            text = str(error) if isinstance(error, Failure) else f"simulated NPU: {error!r}"
            if text:
                line = f"{text}\n".replace("%", "%%").encode(errors="replace")
                abi.Context.from_address(context).report_error(context, line)
            return abi.ERROR
        return abi.OK

    return call
