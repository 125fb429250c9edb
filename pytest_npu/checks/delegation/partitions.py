"""Which operators of the file that was loaded each of the delegate's partitions took."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_npu.errors import BoardTimeout, LinkLost, NpuError
from pytest_npu.model import Model, Subgraph

#: ``Interpreter._get_ops_details()``, read before tensors are allocated.
Nodes = Sequence[Mapping[str, Any]]
Probe = Callable[[Model], Nodes | None]
Key = tuple[int, int]

#: Each subgraph after the first costs one more load on the board.
MAX_PROBES = 64


@dataclass
class Claims:
    #: An operator's partition, or ``None`` for the CPU. One that is absent was not inspected.
    partition: dict[Key, int | None] = field(default_factory=dict)
    partitions: int = 0
    #: Why some were not inspected.
    doubt: str = ""

    def add(self, graph: Subgraph, groups: Sequence[Sequence[int]]) -> None:
        self.partition.update({(graph.index, op.index): None for op in graph.operators})
        for group in groups:
            self.partition.update({(graph.index, index): self.partitions for index in group})
            self.partitions += 1


def from_file(model: Model, custom_op: str | None) -> Claims:
    """A compiled node can run only on the NPU, and the rest is what its converter left."""
    claims = Claims()
    for graph in (model.subgraphs[index] for index in model.reachable):
        claims.add(graph, [[op.index] for op in graph.operators if op.name == custom_op])
    return claims


def from_graph(model: Model, nodes: Nodes, probe: Probe | None) -> Claims:
    """The runtime lists only the first subgraph, so ``probe`` loads each other one as the first."""
    claims = Claims()
    entries = dict.fromkeys([0, *(entry.subgraph for entry in model.signatures.values())])
    pending, met, probes = list(entries), set(entries), 0
    inside: dict[int, int] = {}
    for index in pending:
        graph = model.subgraphs[index]
        if index == 0 or not graph.operators:
            claims.add(graph, _groups(graph, nodes if index == 0 else ()))
        elif (probes := probes + 1) > MAX_PROBES:
            claims.doubt = f"only {MAX_PROBES} subgraphs after the first are inspected"
        elif isinstance(found := _probe(model, index, probe), str):
            claims.doubt = claims.doubt or f"subgraph {index} could not be inspected: {found}"
        else:
            claims.add(graph, _groups(graph, found))
        for op in graph.operators:
            partition = claims.partition.get((index, op.index))
            if partition is None:
                pending.extend(called for called in dict.fromkeys(op.calls) if called not in met)
                met.update(op.calls)
            elif op.calls:
                inside.update(dict.fromkeys(model.called_from(*op.calls), partition))
    # What only a delegated WHILE or composite runs went to the NPU with it.
    for index in inside.keys() - met:
        operators = model.subgraphs[index].operators
        claims.partition.update({(index, op.index): inside[index] for op in operators})
    return claims


def _probe(model: Model, index: int, probe: Probe | None) -> Nodes | str:
    from pytest_npu.model.tflite.edit import promote

    try:
        nodes = probe(promote(model, index)) if probe else None
    except (LinkLost, BoardTimeout):
        raise
    except (NpuError, ValueError, RuntimeError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return "the runtime does not show it" if nodes is None else nodes


def _groups(graph: Subgraph, nodes: Nodes) -> list[list[int]]:
    """The runtime keeps the original operators, and appends an entry for each partition."""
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
    members: set[int] = set()
    # A tensor that several of Vela's nodes write does not tell which of them is inside.
    parted = {t for op in graph.operators for t in op.outputs if graph.producer(t) is not op}
    pending = [op for tensor in outputs - parted if (op := graph.producer(tensor))]
    # A compiled node is known by its own code, whatever outputs it lists.
    for tensor in (graph.tensors[t] for t in inputs if 0 <= t < len(graph.tensors)):
        readers = graph.consumers(tensor.index)
        if tensor.is_constant and len(readers) == 1 and readers[0].is_custom:
            pending.append(readers[0])
    inputs, outputs = inputs | parted, outputs | parted
    while pending:
        op = pending.pop()
        if op.index not in members:
            members.add(op.index)
            pending.extend(m for t in op.inputs if t not in inputs and (m := graph.producer(t)))
            # Whatever reads a tensor that never leaves the partition is inside it as well:
            # that finds operators with no output, such as ASSIGN_VARIABLE.
            pending.extend(m for t in op.outputs if t not in outputs for m in graph.consumers(t))
    return sorted(members)
