"""``pytest-npu run``: does this program use the NPU, and get the CPU's answers from it?"""

from __future__ import annotations

import argparse
import contextlib

from pytest_npu.app.arguments import check_seconds
from pytest_npu.app.handles import NpuApp
from pytest_npu.app.observation import ProgramObservation, compared
from pytest_npu.checks.observation import Observation
from pytest_npu.checks.table import get_check
from pytest_npu.errors import BoardError, CheckFailed, UsageError
from pytest_npu.findings import describe
from pytest_npu.session.connect import add_board_arguments, open_board, request_from
from pytest_npu.session.log import TestLog
from pytest_npu.session.requirements import Requirements, caveats
from pytest_npu.text import count, printable, shortened


def configure(parser: argparse.ArgumentParser) -> None:
    add_board_arguments(parser)
    add = parser.add_argument
    add("--file", action="append", default=[], help="copy this to the program's working folder")
    add("--model", action="append", default=[], help="the host's copy of a model on the board")
    add("--min-ratio", metavar="R", type=float, help="the share that the NPU must take, 0 to 1")
    add("--by", choices=("ops", "macs"), default="ops", help="what that is a share of")
    add("--seconds", type=float, help="stop a program that never ends after so long")
    add("words", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="and its arguments")


def run(args: argparse.Namespace) -> int:
    words = args.words[args.words[:1] == ["--"] :]
    if not words:
        raise UsageError("give the command after --, such as: -- python3 detect.py")
    check_seconds(**{"--seconds": args.seconds})
    wanted = get_check("delegation").parse({"min_ratio": args.min_ratio, "by": args.by})
    requirements = Requirements({} if args.min_ratio is None else {"delegation": [wanted]})
    with contextlib.ExitStack() as stack:
        # No agent is started: a program needs none, and importing the runtime takes seconds.
        opening = open_board(request_from(args), container=args.npu_container, agent=False)
        log = (board := stack.enter_context(opening)).log
        try:
            try:
                NpuApp(board, stack).run(
                    words, files=args.file, models=args.model, seconds=args.seconds
                )
            finally:
                if output := log.logs().output.strip():
                    print(f"{printable(shortened(output))}\n", flush=True)
            _judge(requirements, log)
        except (CheckFailed, BoardError) as error:
            print(error)
            return 1
        print(_summary(log))
    return 0


def _models(log: TestLog) -> list[ProgramObservation]:
    return [seen for seen in log.observations if isinstance(seen, ProgramObservation)]


def _judge(requirements: Requirements, log: TestLog) -> None:
    """Raise for a poor share or wrong results. A comparison that cannot tell is a caveat."""
    requirements.judge(log)
    for seen in _models(log):
        for parity in seen.measure_parity(None, {}):
            if parity.status == "failed":
                parity.require()
            elif not parity.passed and seen.watched:
                seen.caveats.append(f"parity is inconclusive: {parity.findings[0].cause}")


def _headline(models: list[ProgramObservation]) -> str:
    """It claims no more than was shown of every model."""
    if any(seen.delegation.uses_npu is False for seen in models):
        return "The program passed, since --min-ratio 0 allows a run on the CPU"
    if not all(seen.delegation.uses_npu for seen in models):
        return "The program passed, since --min-ratio 0 allows an unknown share"
    if not all(seen.vouched for seen in models):
        return "The NPU worked, but nothing shows on which of the program's models"
    if not all(seen.inferences for seen in models):
        return f"The delegate took {count(len(models), 'model')}, but no inference is proven"
    if not all(seen.parity for seen in models):
        return "The program used the NPU"
    coverage = compared(sum(s.sampled for s in models), sum(s.inferences for s in models))
    return f"The program used the NPU, and its results match the CPU's ({coverage})"


def _summary(log: TestLog) -> str:
    models, found = _models(log), caveats(log)
    headline = _headline(models)
    headline += f", with {count(len(found), 'caveat')}." if found else "."
    rows = [*log.rows, *(row for seen in models for row in _rows(seen))]
    return describe(headline, [*rows, *(("caveat", caveat) for caveat in found)])


def _rows(seen: Observation) -> list[tuple[str, str]]:
    ran = count(seen.inferences, "inference") if seen.counts_inferences else ""
    parity = seen.parity.summary if seen.parity is not None else ""
    return [
        ("model", seen.name),
        ("on NPU", seen.delegation.summary),
        *seen.delegation.cpu_rows(4),
        ("ran", f"{ran}, median {seen.latency.summary}" if seen.latency else ran),
        ("parity", parity),
    ]
