"""The cases of the parity benchmark, and running one of them."""

import contextlib
import math
import shlex
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fixtures.parity import bad_op, damaged, layers
from pytest_npu.errors import CheckFailed
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import repair
from pytest_npu.stacks import compiler_of

BOARDS = ("sim-imx95", "sim-imx95-bsp6.12", "sim-imx93", "sim-imx8mp")
#: One board that takes the file as it is, and one that takes it through a converter.
BLAME_BOARDS = BOARDS[:2]
SEEDS = 20
MESA_STEPS = 6
MIN_COSINE = 0.99


@dataclass(frozen=True)
class Case:
    path: Path
    board: str
    #: ``healthy``, ``frozen-output``, ``zero-output``, ``bad-op`` or ``damaged``.
    kind: str
    #: The seed of a healthy case, or the index of the operator that is broken.
    number: int = 0

    @property
    def key(self):
        return f"{self.path.stem} {self.board} {self.kind} {self.number}"


@cache
def load(path):
    return repair(Model.load(path))


def quantized_models(folders):
    """Plain quantized models, the cheapest first."""
    paths = [path for folder in folders for path in sorted(Path(folder).glob("*.tflite"))]
    paths = [path for path in paths if load(path).quantized and not compiler_of(load(path))]
    return sorted(paths, key=lambda path: macs(load(path)))


def macs(model):
    return sum(map(model.subgraphs[0].macs, model.subgraphs[0].operators))


def cases(path, seeds=SEEDS):
    """In an order that lets each reference be computed once."""
    ops = layers(load(path))
    yield from (Case(path, b, kind) for b in BOARDS for kind in ("frozen-output", "zero-output"))
    yield from (Case(path, board, "bad-op", op.index) for board in BLAME_BOARDS for op in ops)
    for op in dict.fromkeys(ops[n] for n in (0, len(ops) // 2, -1) if ops):
        yield from (Case(path, board, "damaged", op.index) for board in BLAME_BOARDS)
    yield from (Case(path, board, "healthy", seed) for seed in range(seeds) for board in BOARDS)


def run(case, board):
    """One row of results. ``applies`` is false if the NPU runs none of what the fault breaks."""
    source = load(case.path)
    op = source.subgraphs[0].operators[case.number] if case.kind in ("bad-op", "damaged") else None
    faults = {"healthy": [], "damaged": [], "bad-op": op and [bad_op(source, op)]}
    board.control.set_faults(faults.get(case.kind, [case.kind]))
    board.begin(case.key)
    model = damaged(source, op) if case.kind == "damaged" else source
    with board.interpreter(model, source=source, convert=_converts(board)) as npu:
        delegated = npu.delegation.delegated
        if not (delegated and (case.kind != "bad-op" or (0, op.index) in delegated)):
            return {"applies": False}
        # A search starts with the default check, so that need not be run twice.
        culprit = None
        with contextlib.suppress(CheckFailed):
            culprit = npu.blame() if case.kind == "bad-op" else None
        seed = case.number if case.kind == "healthy" else 0
        parity = culprit.parity if culprit else npu.compare(seed=seed)
        row = {
            "applies": True,
            "status": parity.status,
            "limit_used": parity.to_record()["limit_used"],
            "built_up": "it built up" in parity.message,
            "steps_fail": (parity.max_steps or 0) > MESA_STEPS,
            "cosine_fail": parity.cosine < MIN_COSINE,
        }
        if case.kind == "healthy" and case.number == 0:
            row["deep"] = npu.compare(deep=True).status
        elif case.kind == "bad-op" and parity.status == "failed":
            row |= _score(culprit, board, source, op)
        elif case.kind == "bad-op":
            row["deep"] = npu.compare(deep=True).status
    shutil.rmtree(board.settings.artifacts, ignore_errors=True)
    return row


def _converts(board):
    return bool(board.stack.needs_conversion(board.profile, board.info))


def _score(culprit, board, source, op):
    allowed = 2 * math.log2(len(source.subgraphs[0].operators)) + 4
    on_faulty = _reproduce(board, culprit)
    board.control.set_faults([])
    return {
        "named": culprit.exact and culprit.index == op.index,
        "loads": culprit.loads,
        "in_budget": culprit.loads <= allowed,
        "reproduces": (on_faulty, _reproduce(board, culprit)) == (1, 0),
    }


def _reproduce(board, culprit):
    script = culprit.reproducer.with_name("run.py")
    return board.link.run(shlex.join(["python3", str(script)]), timeout=300).returncode
