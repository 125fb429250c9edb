"""The stand-in converter's work: runs of operators become ``NeutronGraph`` nodes.

A node's ``NeutronWeights`` hold those operators as a TFLite model, which the simulated NPU runs.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from pytest_npu.errors import ModelError
from pytest_npu.model import Model, Operator, Subgraph
from pytest_npu.model.tflite.edit import cut, pack, repair, unpack
from pytest_npu.sim.hardware import MICROCODE
from pytest_npu.sim.onboard.formats import MICROCODE_HEADER, MICROCODE_MARK, STAND_IN_MARK

#: Channels are padded to a multiple of this, the multipliers in a row of the NPU.
NUM_MACS = 16
_NODE = "NeutronGraph"
_UINT8, _INT8, _INT32 = schema.TensorType.UINT8, schema.TensorType.INT8, schema.TensorType.INT32


@dataclass(frozen=True)
class Result:
    """A model as the stand-in converter rewrote it."""

    model: Model
    converted: tuple[Operator, ...]
    graphs: int


def convert(
    source: Model,
    operators: Collection[str],
    description: str,
    *,
    int8_inputs: bool = False,
    int8_outputs: bool = False,
) -> Result:
    if any(op.name == _NODE for graph in source.subgraphs for op in graph.operators):
        raise ModelError(f"model {source.name} is converted already")
    source = repair(source)
    root = unpack(source)
    root.operatorCodes, root.buffers = root.operatorCodes or [], root.buffers or [schema.BufferT()]
    # The real converter drops signatures. They stay here where they are a subgraph's only way in.
    if all(entry.subgraph == 0 for entry in source.signatures.values()):
        root.signatureDefs = None
    converted: list[Operator] = []
    graphs = 0
    for graph in source.subgraphs:
        editor = _Editor(root, source, graph)
        for on_npu, stage in _stages(graph, operators):
            if on_npu:
                editor.add_node(stage)
                converted += stage
                graphs += 1
            else:
                editor.keep(stage)
        if graph.index == 0:
            editor.turn_to_int8(int8_inputs, int8_outputs)
        editor.finish()
    _drop_unused(root)
    root.description = f"{source.description}\n{description}".lstrip()
    return Result(pack(root), tuple(converted), graphs)


def _takes(graph: Subgraph, op: Operator, operators: Collection[str]) -> bool:
    inputs = [graph.tensors[n] for n in op.inputs if n >= 0 and not graph.tensors[n].is_constant]
    return bool(inputs and op.outputs and op.name in operators and not op.is_custom) and all(
        tensor.type_name in ("INT8", "UINT8")
        and tensor.scales
        and tensor.shape
        and tensor.size
        and not tensor.is_variable
        for tensor in (*inputs, *(graph.tensors[n] for n in op.outputs))
    )


def _stages(graph: Subgraph, operators: Collection[str]) -> list[tuple[bool, list[Operator]]]:
    """Give each operator to the first turn of the CPU (even) or NPU (odd) that has its inputs."""
    tensor2turn: dict[int, int] = {}
    turn2ops: dict[int, list[Operator]] = {}
    last_with_state = 0
    for op in graph.operators:
        turn = max((tensor2turn.get(n, 0) for n in op.inputs), default=0)
        tensors = [graph.tensors[n] for n in op.inputs if n >= 0]
        # No tensor shows the order in which state is read and written, so that order is kept.
        stateful = op.calls or any(t.is_variable or t.type_name == "RESOURCE" for t in tensors)
        turn = max(turn, last_with_state) if stateful else turn
        turn += turn % 2 != _takes(graph, op, operators)
        last_with_state = turn if stateful else last_with_state
        turn2ops.setdefault(turn, []).append(op)
        tensor2turn.update(dict.fromkeys(op.outputs, turn))
    return [(turn % 2 == 1, ops) for turn, ops in sorted(turn2ops.items())]


class _Editor:
    """Writes one subgraph's operators anew. Tensors keep their indices until ``finish``."""

    def __init__(self, root: Any, source: Model, graph: Subgraph) -> None:
        self._root, self._source, self._graph = root, source, graph
        self._out = out = root.subgraphs[graph.index]
        self._old, out.operators = out.operators, []
        out.inputs, out.outputs = list(graph.inputs), list(graph.outputs)
        self._nodes: set[Any] = set()

    def keep(self, ops: Sequence[Operator]) -> None:
        for op in ops:
            entry = self._old[op.index]
            entry.inputs, entry.outputs = list(op.inputs), list(op.outputs)
            self._out.operators.append(entry)

    def add_node(self, ops: Sequence[Operator]) -> None:
        graph, inside = self._graph, {op.index for op in ops}
        written = {n: op for op in ops for n in op.outputs}
        read = dict.fromkeys(n for op in ops for n in op.inputs if n >= 0 and n not in written)
        inputs = [n for n in read if not graph.tensors[n].is_constant]
        outputs = [
            n
            for n in written
            if n in graph.outputs
            or not graph.consumers(n)
            or any(op.index not in inside for op in graph.consumers(n))
        ]
        program = cut(self._source, inputs, outputs, graph.index).data
        dense = {op.inputs[0] for op in ops if op.name == "FULLY_CONNECTED"}
        fed = [self._pad(n) if n in dense else n for n in inputs]
        given = [
            self._padded(n, "pad") if written[n].name in ("CONV_2D", "FULLY_CONNECTED") else n
            for n in outputs
        ]
        microcode = MICROCODE_HEADER.pack(MICROCODE_MARK, MICROCODE) + STAND_IN_MARK
        parts = {"NeutronMicrocode": microcode, "NeutronWeights": program, "NeutronKernels": b"\0"}
        constants = [self._constant(k, np.frombuffer(v, np.uint8)) for k, v in parts.items()]
        scratch = self._tensor("NeutronScratch", [max(graph.tensors[n].size for n in written)])
        node = self._op("CUSTOM", [*fed, *constants], [*given, scratch])
        options = flexbuffers.Dumps({"subgraph": f"subgraph_{ops[-1].index + 1:03}"})
        node.customOptions = np.frombuffer(options, np.uint8)
        self._nodes.add(node)
        for padded, plain in zip(given, outputs, strict=True):
            if padded != plain:
                self._slice(padded, plain)

    def _padded(self, index: int, suffix: str) -> int:
        """A tensor like this one with whole rows of channels: itself, if it has them."""
        *outer, channels = self._graph.tensors[index].shape
        if channels % NUM_MACS == 0:
            return index
        padded = self._copy(index, f"/{suffix}")
        self._out.tensors[padded].shape = [*outer, channels + -channels % NUM_MACS]
        self._out.tensors[padded].shapeSignature = None
        return padded

    def _pad(self, index: int) -> int:
        tensor = self._graph.tensors[index]
        padded = self._padded(index, "pad_input")
        if padded != index:
            amounts = np.zeros((len(tensor.shape), 2), np.int32)
            amounts[-1, 1] = -tensor.shape[-1] % NUM_MACS
            self._op("PAD", [index, self._constant(f"{tensor.name}/paddings", amounts)], [padded])
        return padded

    def _slice(self, padded: int, index: int) -> None:
        tensor = self._graph.tensors[index]
        size = np.array(tensor.shape, np.int32)
        begin = self._constant(f"{tensor.name}/begin", size * 0)
        self._op("SLICE", [padded, begin, self._constant(f"{tensor.name}/size", size)], [index])

    def turn_to_int8(self, inputs: bool, outputs: bool) -> None:
        """Nodes take either type. The CPU's operators get theirs through a QUANTIZE."""
        out = self._out
        on_cpu = {
            n for op in out.operators if op not in self._nodes for n in (*op.inputs, *op.outputs)
        }
        for wanted, side, other in (
            (inputs, out.inputs, self._graph.outputs),
            (outputs, out.outputs, self._graph.inputs),
        ):
            for position, index in enumerate(side if wanted else ()):
                if out.tensors[index].type != _UINT8 or not self._graph.tensors[index].scales:
                    continue
                if index in on_cpu or index in other:
                    side[position] = self._copy(index, "_int8")
                    if side is out.outputs:
                        self._op("QUANTIZE", [index], [side[position]])
                    else:
                        self._op("QUANTIZE", [side[position]], [index])
                        out.operators.insert(0, out.operators.pop())
                tensor = out.tensors[side[position]]
                tensor.type, tensor.quantization = _INT8, copy.copy(tensor.quantization)
                tensor.quantization.zeroPoint = [self._graph.tensors[index].zero_points[0] - 128]

    def _copy(self, index: int, suffix: str) -> int:
        tensor = copy.copy(self._out.tensors[index])
        tensor.name, tensor.buffer = self._graph.tensors[index].name + suffix, 0
        self._out.tensors.append(tensor)
        return len(self._out.tensors) - 1

    def _tensor(self, name: str, shape: Sequence[int]) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.type = name, list(shape), _UINT8
        self._out.tensors.append(tensor)
        return len(self._out.tensors) - 1

    def _constant(self, name: str, value: Any) -> int:
        index = self._tensor(name, value.shape)
        tensor = self._out.tensors[index]
        tensor.type = _INT32 if value.dtype == np.int32 else _UINT8
        tensor.buffer = len(self._root.buffers)
        self._root.buffers.append(schema.BufferT())
        self._root.buffers[-1].data = value
        return index

    def _op(self, kind: str, inputs: list[int], outputs: list[int]) -> Any:
        code = schema.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, kind)
        code.customCode, code.version = (_NODE, 1) if kind == "CUSTOM" else (None, 2)
        op = schema.OperatorT()
        op.inputs, op.outputs, op.opcodeIndex = inputs, outputs, len(self._root.operatorCodes)
        self._root.operatorCodes.append(code)
        self._out.operators.append(op)
        return op

    def finish(self) -> None:
        """Drop the tensors that went into nodes."""
        out = self._out
        lists = [(out, "inputs"), (out, "outputs")]
        lists += [(op, k) for op in out.operators for k in ("inputs", "outputs", "intermediates")]
        lists = [(owner, key) for owner, key in lists if getattr(owner, key) is not None]
        used = sorted({int(n) for owner, key in lists for n in getattr(owner, key)} - {-1})
        old2new = {-1: -1} | {old: new for new, old in enumerate(used)}
        for entry in self._root.signatureDefs or ():
            if entry.subgraphIndex == self._graph.index:
                before, after = self._graph.inputs + self._graph.outputs, out.inputs + out.outputs
                ends = dict(zip(before, after, strict=True))
                for end in (*(entry.inputs or ()), *(entry.outputs or ())):
                    end.tensorIndex = old2new[ends.get(end.tensorIndex, end.tensorIndex)]
        for owner, key in lists:
            setattr(owner, key, [old2new[n] for n in getattr(owner, key)])
        out.tensors = [out.tensors[n] for n in used]


def _drop_unused(root: Any) -> None:
    """Keep only the buffers in use, and one operator code of each kind."""
    root.metadata = root.metadataBuffer = None
    old2new = {0: 0}
    kind2index: dict[tuple[Any, ...], int] = {}
    codes: list[Any] = []
    for graph in root.subgraphs:
        for tensor in graph.tensors:
            tensor.buffer = old2new.setdefault(tensor.buffer, len(old2new))
        for op in graph.operators:
            code = root.operatorCodes[op.opcodeIndex]
            kind = (
                max(code.builtinCode, code.deprecatedBuiltinCode),
                code.customCode,
                code.version,
            )
            op.opcodeIndex = kind2index.setdefault(kind, len(codes))
            if op.opcodeIndex == len(codes):
                codes.append(code)
    root.buffers, root.operatorCodes = [root.buffers[old] for old in old2new], codes
