"""Second copies of a model on the NPU, which show tensors that the shipped file keeps inside."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from pytest_npu.checks.delegation.anchors import Anchors, Misfit
from pytest_npu.checks.parity.entry_point import EntryPoint
from pytest_npu.checks.parity.values import Sample, Values, reason
from pytest_npu.checks.subject import Subject
from pytest_npu.errors import BoardTimeout, ConverterError, LinkLost, RuntimeCrash
from pytest_npu.model import Model, Subgraph
from pytest_npu.runtime.executor import Executor
from pytest_npu.stacks import compiler_of
from pytest_npu.text import count

T = TypeVar("T")


class Unavailable(Exception):
    """A copy could not be made or run. That says nothing against the shipped file."""

    def __init__(self, why: str, *, final: bool = False) -> None:
        super().__init__(why)
        #: Neither more room nor a smaller copy would help, or trying could harm the board.
        self.final = final


@contextmanager
def attempt() -> Iterator[None]:
    try:
        yield
    except (LinkLost, BoardTimeout):
        raise
    except (ConverterError, RuntimeError, ValueError, MemoryError) as error:
        final = isinstance(error, ConverterError | RuntimeCrash)
        raise Unavailable(reason(error), final=final) from None


class Room:
    """Lets copies take turns with the shipped file, on an NPU that holds only one of them."""

    def __init__(self, subject: Subject, stack: ExitStack) -> None:
        self._executor, self._stack, self._made = subject.executor, stack, False

    def retrying(self, work: Callable[[], T]) -> T:
        """If ``work`` fails, do it again with the shipped file unloaded until the stack closes."""
        __tracebackhide__ = True
        try:
            return work()
        except (LinkLost, BoardTimeout, RuntimeCrash):
            raise
        except (Unavailable, RuntimeError, ValueError, MemoryError) as error:
            if self._made or getattr(error, "final", False):
                raise
            if not (reload := self._executor.unload()):
                raise
        self._made = True
        self._stack.callback(reload)
        return work()


class Shipped:
    """Where the shipped file runs: in the test's own executor, unless that would change it."""

    def __init__(self, subject: Subject, entry: EntryPoint, stack: ExitStack) -> None:
        self._subject, self._entry, self._stack = subject, entry, stack
        self._copy: Executor | None = None

    def executor_for(self, samples: Sequence[Sample]) -> Executor:
        __tracebackhide__ = True
        if self._copy is None and not self._leave_it_as_it_is(samples):
            copy = Room(self._subject, self._stack).retrying(self._subject.reopen)
            self._copy = self._stack.enter_context(copy)
        return self._copy or self._subject.executor

    def _leave_it_as_it_is(self, samples: Sequence[Sample]) -> bool:
        entry, executor = self._entry, self._subject.executor
        if entry.source.stateful or executor.closed:
            return False
        shapes = entry.shapes(executor)
        return all([a.shape for a in entry.feed(sample).values()] == shapes for sample in samples)


@dataclass(frozen=True)
class Probe:
    """A loaded copy of the model that has some inner tensors as further outputs."""

    entry: EntryPoint
    executor: Executor

    def run(self, samples: Sequence[Sample]) -> list[Values]:
        with attempt():
            results = list(self.entry.run(self.executor, samples))
        if self.executor.partitions_lost:
            raise Unavailable("the runtime moved the copy to the CPU")
        return results


def same_structure(graph: Subgraph, other: Subgraph) -> bool:
    def layout(each: Subgraph) -> object:
        return [(op.name, op.inputs, op.outputs) for op in each.operators]

    return graph is other or layout(graph) == layout(other)


def visible(entry: EntryPoint) -> dict[int, int]:
    """For each source tensor that the shipped file still has, its index there."""
    if same_structure(entry.graph, entry.target):
        return {tensor.index: tensor.index for tensor in entry.graph.tensors}
    compiled = [op.index for op in entry.target.operators if op.is_custom]
    try:
        anchors = Anchors(entry.target, entry.graph, compiled)
    except Misfit:
        return {}
    return {ours: theirs for theirs, ours in reversed(anchors.tensors.items())}


def editable(subject: Subject, entry: EntryPoint) -> Model:
    """The plain model to make copies from: with the shipped weights, if one has them."""
    graph, index = entry.graph, entry.graph.index
    for model in (entry.model, subject.converted_from if entry.source is subject.source else None):
        if model and index < len(model.subgraphs) and same_structure(graph, model.subgraphs[index]):
            return model
    return entry.source


def constants_differ(first: Model, second: Model) -> bool:
    """Whether two builds of one graph hold other weights, or quantize in other ways."""

    def constants(model: Model) -> list[object]:
        tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors)
        return [(zlib.crc32(tensor.data), tensor.scales, tensor.zero_points) for tensor in tensors]

    return first is not second and constants(first) != constants(second)


def open_probe(
    subject: Subject, entry: EntryPoint, tensors: Iterable[int], stack: ExitStack
) -> Probe:
    """Expose them in the shipped file if it has them all, and else convert its source anew."""
    tensors = [index for index in tensors if index not in entry.graph.outputs]
    kept, source, subgraph = visible(entry), entry.source, entry.graph.index
    with attempt():
        if all(index in kept for index in tensors):
            copy = EntryPoint.between(source, entry.model, subgraph, {n: kept[n] for n in tensors})
        elif compiler_of(entry.model):
            plain = editable(subject, entry)
            copy = EntryPoint.between(source, plain, subgraph, {n: n for n in tensors})
        else:
            why = f"{entry.model.name} and its source name their tensors differently"
            raise Unavailable(why, final=True)
        executor = stack.enter_context(subject.open_npu(copy.model))
        if executor.model is not copy.model:
            exposed = source.format.expose(source, tensors, subgraph)
            copy = EntryPoint.between(exposed, executor.model, subgraph)
    # Showing a tensor can cost its operator the NPU, and the CPU's results would prove nothing.
    ours, theirs = _layers_on_cpu(executor), _layers_on_cpu(subject.executor)
    if ours is not None and theirs is not None and ours > theirs and entry.model is subject.model:
        raise Unavailable(f"in the copy, {count(ours - theirs, 'more layer')} ran on the CPU")
    return Probe(copy, executor)


def _layers_on_cpu(executor: Executor) -> int | None:
    placement = executor.placement
    if placement is None and compiler_of(executor.model):
        placement = []  # The layers that a converter leaves in the file are the CPU's.
    if placement is None:
        return None
    graph, on_npu = executor.model.subgraphs[0], set[int]().union(*placement)
    return sum(op.index not in on_npu for op in graph.operators if graph.macs(op))
