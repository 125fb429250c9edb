"""Finding the operator that a converter fails on, by converting ever smaller parts of the model."""

from __future__ import annotations

import shlex
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_npu.checks.parity.replay import folder_for
from pytest_npu.errors import ConverterError, ModelError
from pytest_npu.files import write_atomically
from pytest_npu.findings import describe
from pytest_npu.model import Model, Subgraph
from pytest_npu.stacks.convert import ConverterRunError, FailedRun

#: How many kinds of operator are tried alone, to see whether the converter takes anything.
_CONTROLS = 4


@dataclass(frozen=True)
class _FailingPart:
    graph: Subgraph
    operators: range
    model: Model
    run: FailedRun


@dataclass
class _Search:
    model: Model
    #: How the whole model failed. A part that fails in another way does not count.
    problem: str
    convert: Callable[[Model], object]
    say: Callable[[str], None]
    #: Each part that fails lies within the one before.
    smallest: _FailingPart | None = None
    any_converted: bool = False

    def attempt(self, graph: Subgraph, operators: range) -> _FailingPart | None:
        self.say(f"blame: converting operators {operators[0]} to {operators[-1]}")
        try:
            part = self.model.format.cut_operators(self.model, operators, graph.index)
            self.convert(part)
            self.any_converted = True
        except ConverterRunError as error:
            if error.run.problem == self.problem:
                return _FailingPart(graph, operators, part, error.run)
        except ModelError:
            pass
        return None

    def fails(self, graph: Subgraph, operators: range) -> bool:
        found = self.attempt(graph, operators)
        self.smallest = found or self.smallest
        return found is not None

    def narrow(self, graph: Subgraph) -> None:
        """The shortest failing start of the graph, and then the shortest failing end of that."""
        count = len(graph.operators)
        if not (count and self.fails(graph, range(count))):
            return
        end = 1 + bisect_left(range(1, count), True, key=lambda n: self.fails(graph, range(n)))
        if end > 1 and not self.fails(graph, range(end - 1, end)):
            bisect_left(range(1, end - 1), True, key=lambda n: not self.fails(graph, range(n, end)))

    def run(self) -> _FailingPart | None:
        # A loop fails with its body, which usually comes later in the file.
        for graph in reversed(self.model.subgraphs):
            self.narrow(graph)
            if self.smallest:
                kinds = {op.name: op.index for op in graph.operators}
                for index in list(kinds.values())[-_CONTROLS:]:
                    if not self.any_converted:
                        self.attempt(graph, range(index, index + 1))
                break
        return self.smallest


def blame_converter(
    model: Model,
    failed: FailedRun,
    convert: Callable[[Model], object],
    artifacts: Path,
    say: Callable[[str], None],
) -> str:
    """Write the smallest part that fails as ``model`` did, and return a message about it."""
    try:
        search = _Search(model.format.repair(model), failed.problem, convert, say)
        part = search.run()
        if part is None:
            return (
                "No operator is to blame: cut out of the file, they do not fail in that way. The "
                "cause may be the file's signatures or metadata, or it may come and go."
            )
        folder, command = _write(part, model, artifacts)
    except (ConverterError, ModelError, OSError) as error:
        return f"The search for the operator failed: {error}"
    ops = [part.graph.operators[index] for index in part.operators]
    first, last = ops[0], ops[-1]
    headline = f"{first.name} {first.index} is the first operator that the converter fails on"
    if ops[1:]:
        headline = f"The smallest range that fails is operators {first.index} to {last.index}"
    remedy = "send that folder to the converter's vendor; until it is fixed, reshape the operator"
    if not search.any_converted:
        headline = "No part of the model could be converted, so no operator stands out"
        remedy = "check the converter's installation and arguments, with this smallest part"
    tensors = ", ".join(part.graph.tensors[n].name for n in last.outputs if n >= 0)
    rows = [
        ("tensor", tensors + (f", in subgraph {part.graph.index}" if part.graph.index else "")),
        ("range", ", ".join(op.name for op in ops) if 1 < len(ops) <= 8 else ""),
        ("files", str(folder)),
        ("command", command),
        ("remedy", remedy),
    ]
    return describe(f"{headline}.", rows)


def _write(part: _FailingPart, whole: Model, artifacts: Path) -> tuple[Path, str]:
    mark = f"op{part.operators[0]}-{part.model.sha256[:8]}"
    folder = folder_for(artifacts.absolute(), "converter", whole, mark)
    path = folder / f"model{whole.format.suffix}"
    command = shlex.join(part.run.command_for(path))
    write_atomically(path, part.model.data)
    write_atomically(folder / "command.txt", f"{command}\n".encode(errors="surrogateescape"))
    write_atomically(folder / "converter.log", f"{part.run.log}\n{part.run.problem}\n".encode())
    return folder, command
