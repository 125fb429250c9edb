"""Which operators each of a delegate's partitions took, worked out from TFLite's list of nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_npu.model import Subgraph


def partitions_of(graph: Subgraph, nodes: Sequence[Mapping[str, Any]]) -> list[list[int]]:
    """The operator indices of each partition, given ``Interpreter._get_ops_details()``.

    TFLite keeps the original operators in that list, and appends a node for each partition.
    The list must be read before tensors are allocated, when XNNPACK adds nodes that look the same.
    """
    groups = (
        _members(graph, set(map(int, node["inputs"])), set(map(int, node["outputs"])))
        for node in nodes
        if node["op_name"].startswith("DELEGATE")
    )
    # TensorFlow's own Flex delegate has such entries too, and runs on the CPU.
    return [
        group
        for group in groups
        if not all(graph.operators[index].name.startswith("Flex") for index in group)
    ]


def _members(graph: Subgraph, inputs: set[int], outputs: set[int]) -> list[int]:
    """The operators between a partition's input tensors and its output tensors."""
    members: set[int] = set()
    # An output that several of Vela's nodes write does not show which of them is inside.
    shared = {t for op in graph.operators for t in op.outputs if graph.producer(t) is not op}
    pending = [op for tensor in outputs - shared if (op := graph.producer(tensor))]
    # A compiled node is recognized by its own command stream, whatever outputs it lists.
    for tensor in (graph.tensors[t] for t in inputs if 0 <= t < len(graph.tensors)):
        readers = graph.consumers(tensor.index)
        if tensor.is_constant and len(readers) == 1 and readers[0].is_custom:
            pending.append(readers[0])
    inputs, outputs = inputs | shared, outputs | shared
    while pending:
        op = pending.pop()
        if op.index not in members:
            members.add(op.index)
            pending.extend(m for t in op.inputs if t not in inputs and (m := graph.producer(t)))
            # Whatever reads a tensor that never leaves the partition is inside it as well:
            # that finds operators with no output, such as ASSIGN_VARIABLE.
            pending.extend(m for t in op.outputs if t not in outputs for m in graph.consumers(t))
    return sorted(members)
