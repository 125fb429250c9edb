"""Second copies of a model on the NPU, which show tensors that the shipped file keeps inside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_npu.checks.delegation.anchors import Anchors, Misfit
from pytest_npu.checks.delegation.partitions import from_graph
from pytest_npu.checks.parity.port import Port
from pytest_npu.checks.parity.values import Sample, Values
from pytest_npu.checks.subject import Subject
from pytest_npu.errors import BoardTimeout, ConverterError, LinkLost
from pytest_npu.model import Model, Subgraph
from pytest_npu.model.tflite.edit import expose
from pytest_npu.stacks import compiler_of
from pytest_npu.text import count

if TYPE_CHECKING:
    from pytest_npu.runtime import RemoteInterpreter


class Unavailable(Exception):
    """A copy could not be made or run. That says nothing against the shipped file."""


def reason(error: BaseException) -> str:
    findings = getattr(error, "findings", ())
    text = findings[0].cause if findings else str(error)
    return " ".join(text.split())[:300] or type(error).__name__


@contextmanager
def attempt() -> Iterator[None]:
    try:
        yield
    except (LinkLost, BoardTimeout):
        raise
    except (ConverterError, RuntimeError, ValueError, MemoryError) as error:
        raise Unavailable(reason(error)) from None


@dataclass(frozen=True)
class Probe:
    port: Port
    interpreter: RemoteInterpreter

    def run(self, samples: Sequence[Sample]) -> list[Values]:
        with attempt():
            results = list(self.port.run(self.interpreter, samples))
        if self.interpreter.partitions_lost:
            raise Unavailable("the runtime moved the copy to the CPU")
        return results


def same_structure(graph: Subgraph, other: Subgraph) -> bool:
    def layout(each: Subgraph) -> object:
        return [(op.name, op.inputs, op.outputs) for op in each.operators]

    return graph is other or layout(graph) == layout(other)


def visible(port: Port) -> dict[int, int]:
    """For each source tensor that the shipped file still has, its index there."""
    if same_structure(port.graph, port.target):
        return {tensor.index: tensor.index for tensor in port.graph.tensors}
    compiled = [op.index for op in port.target.operators if op.is_custom]
    try:
        anchors = Anchors(port.target, port.graph, compiled)
    except Misfit:
        return {}
    return {ours: theirs for theirs, ours in reversed(anchors.tensors.items())}


def editable(subject: Subject, port: Port) -> Model:
    """The plain model to make copies from: with the shipped weights, if one has them."""
    index = port.graph.index
    for model in (port.model, subject.converted_from if port.source is subject.source else None):
        if model and any(same_structure(port.graph, g) for g in model.subgraphs[index : index + 1]):
            return model
    return port.source


def constants_differ(first: Model, second: Model) -> bool:
    """Whether two builds of one graph hold other weights, or quantize in other ways."""

    def constants(model: Model) -> list[object]:
        tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors)
        return [(bytes(tensor.data), tensor.scales, tensor.zero_points) for tensor in tensors]

    return first is not second and constants(first) != constants(second)


def open_probe(subject: Subject, port: Port, tensors: Iterable[int], stack: ExitStack) -> Probe:
    """Expose them in the shipped file if it has them all, and else convert its source anew."""
    tensors = [index for index in tensors if index not in port.graph.outputs]
    kept, subgraph = visible(port), port.graph.index
    with attempt():
        if all(index in kept for index in tensors):
            copy = Port.between(port.source, port.model, subgraph, {n: kept[n] for n in tensors})
        elif compiler_of(port.model):
            plain = editable(subject, port)
            copy = Port.between(port.source, plain, subgraph, {n: n for n in tensors})
        else:
            raise Unavailable(f"{port.model.name} and its source name their tensors differently")
        interpreter = stack.enter_context(subject.open_npu(copy.model))
        if interpreter.model is not copy.model:
            copy = Port.between(expose(port.source, tensors, subgraph), interpreter.model, subgraph)
    # Showing a tensor can cost its operator the NPU, and the CPU's results would prove nothing.
    ours, theirs = _layers_on_cpu(interpreter), _layers_on_cpu(subject.interpreter)
    if ours is not None and theirs is not None and ours > theirs and port.model is subject.model:
        raise Unavailable(f"in the copy, {count(ours - theirs, 'more layer')} ran on the CPU")
    return Probe(copy, interpreter)


def _layers_on_cpu(interpreter: RemoteInterpreter) -> int | None:
    if interpreter.nodes is None:
        return None
    graph = interpreter.model.subgraphs[0]
    places = from_graph(interpreter.model, interpreter.nodes, None).partition
    return sum(places[0, op.index] is None for op in graph.operators if graph.macs(op))
