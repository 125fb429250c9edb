"""What the parity check costs the host.

Times are processor times of this process and of the host's agent, so the load of the machine and
the simulated board's own work do not count.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.measure import Result, cpu_seconds, middle, span
from benchmarks.wire import LARGE, large
from fixtures.parity import sim_board
from pytest_npu.model import Model
from pytest_npu.runtime import host_agent


def _host_seconds() -> float:
    time.sleep(0.5)  # So that no process ends while the tree is read.
    return time.process_time() + cpu_seconds(host_agent().connection.process.pid)


def _cost(work: Callable[[], object]) -> float:
    before = _host_seconds()
    work()
    return _host_seconds() - before


def _reference_seconds(model: Model, runs: int) -> float:
    reference = OpResolverType.BUILTIN_REF
    interpreter = Interpreter(model_content=model.data, experimental_op_resolver_type=reference)
    interpreter.allocate_tensors()
    interpreter.invoke()
    return _cost(lambda: [interpreter.invoke() for _ in range(runs)])


def default_check(folder: Path) -> Iterator[Result]:
    model, firsts, repeats = large(), [], []
    with (
        mock.patch.dict(os.environ, PYTEST_NPU_CACHE=str(folder / "parity-cache")),
        sim_board("sim-imx95", folder / "parity-artifacts") as board,
        board.interpreter(model) as npu,
    ):
        samples = npu.assert_parity(repeats=0).samples
        for seed in range(1, 6):
            check = partial(npu.assert_parity, seed=seed, repeats=0)
            first, repeat, reference = (
                _cost(check),
                _cost(check),
                _reference_seconds(model, samples),
            )
            firsts.append((first, reference))
            repeats.append((repeat, reference))
    for work, rounds, goal in (
        (f"The default parity check of {model.name}", firsts, 2),
        ("The same check again", repeats, 1),
    ):
        ours, theirs = middle(rounds)
        baseline = f"its {samples} reference inferences: {span(theirs)}"
        ratio = ours / theirs
        # A stand-in computes so little that the check's fixed costs are all that shows.
        target = (f"at most {goal}x", ratio <= goal) if model.name == LARGE else ()
        yield Result(work, span(ours), baseline, f"{ratio:.2f}x", *target)
