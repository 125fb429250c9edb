"""Real Vela output on the simulated Ethos-U, which runs the source operators in its place."""

from __future__ import annotations

import contextlib
from collections import Counter

from pytest_npu.errors import ModelError
from pytest_npu.model import Model, Operator, Subgraph
from pytest_npu.model.tflite.edit import cut, repair
from pytest_npu.sim.onboard.formats import pack_program, program_name
from pytest_npu.sim.onboard.kernel import PROGRAMS, Kernel

#: The command stream, the weights and two scratch areas come before a node's real inputs.
_OWN_INPUTS = 4


def store_programs(kernel: Kernel, converted: bytes, source: bytes) -> None:
    """Cut out what each compiled node stands for. One that cannot be matched fails when run."""
    model = Model.load(converted)
    if (mended := repair(model)) is not model:
        kernel.write(f"{PROGRAMS}/mended-{model.sha256}", mended.data)
    nodes = [
        (graph, op)
        for graph in model.subgraphs
        for op in graph.operators
        if op.name == "ethos-u" and len(op.inputs) >= _OWN_INPUTS
    ]
    original: Model | None = None
    for graph, op in nodes:
        stream, weights = (bytes(graph.tensors[index].data) for index in op.inputs[:2])
        listed = [graph.tensors[n].name for n in op.inputs[_OWN_INPUTS:] + op.outputs if n >= 0]
        path = f"{PROGRAMS}/{program_name(stream, weights, op.index, listed)}"
        # The first word counts: a later source may be the reference for a damaged model.
        if not kernel.exists(path):
            original = original or repair(Model.load(source))
            with contextlib.suppress(ModelError, LookupError):
                kernel.write(path, _program(original, graph, op))


def _program(source: Model, graph: Subgraph, op: Operator) -> bytes:
    """The source's operators that lead to a node's outputs, from the tensors that exist by then.

    The node's own list of inputs does not serve: Vela's nodes also leave tensors for each other
    in their scratch memory. Those are computed again by each node that needs them.
    """
    # State stays inside the part, as it is in the source.
    state = [n for n in op.inputs[_OWN_INPUTS:] if graph.tensors[n].is_variable]
    listed = graph.completed_by(op)
    outputs = [n for n in listed if not graph.tensors[n].is_variable]
    if not outputs:
        return pack_program([], listed, b"")
    earlier = (n for other in graph.operators[: op.index] for n in graph.completed_by(other))
    ready = [n for n in (*graph.inputs, *earlier) if not graph.tensors[n].is_variable]
    # Vela may reorder subgraphs, so the one of the same name is tried first.
    for candidate in sorted(source.subgraphs, key=lambda other: other.name != graph.name):
        originals = _originals(graph, candidate)
        if all(n in originals for n in outputs):
            given = {originals[n]: n for n in ready if n in originals}
            last = [originals[n] for n in outputs]
            read = candidate.inputs_of(candidate.between(given, last))
            first = [n for n in dict.fromkeys([*read, *last]) if n in given]
            part = cut(source, first, last, candidate.index)
            return pack_program([*(given[n] for n in first), *state], listed, part.data)
    raise LookupError


def _originals(graph: Subgraph, source: Subgraph) -> dict[int, int]:
    """The source's index for each tensor of the file: by its name, or its place among the ends."""
    tensors = [tensor for tensor in source.tensors if not tensor.is_constant]
    uses = Counter(tensor.name for tensor in tensors)
    by_name = {tensor.name: tensor.index for tensor in tensors if uses[tensor.name] == 1}
    found = {t.index: by_name[t.name] for t in graph.tensors if t.name in by_name}
    for ours, theirs in ((graph.inputs, source.inputs), (graph.outputs, source.outputs)):
        for index, original in zip(ours, theirs, strict=False):
            if graph.tensors[index].name == source.tensors[original].name:
                found.setdefault(index, original)
    return found
