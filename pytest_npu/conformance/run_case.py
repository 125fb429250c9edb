"""Trying one case on a board, whose NPU stays powered from one case to the next."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

from pytest_npu.conformance.cases import Case
from pytest_npu.conformance.expectations import CPU, CRASH, INCONCLUSIVE, RIGHT, WRONG
from pytest_npu.diagnosis import is_proof, most_relevant, rank
from pytest_npu.errors import BoardError, CheckFailed, ConverterError, NpuError
from pytest_npu.findings import Finding, describe
from pytest_npu.model import Model
from pytest_npu.model.tflite.probe import probe_model
from pytest_npu.runtime import Agent, RemoteInterpreter
from pytest_npu.session.board import Board
from pytest_npu.session.loading import plan_for_npu
from pytest_npu.session.npu_model import LiveObservation

_PARITY = {"passed": RIGHT, "failed": WRONG, "inconclusive": INCONCLUSIVE}


@dataclass(frozen=True)
class CaseResult:
    """The outcome of one case."""

    outcome: str
    #: One line, for a table.
    detail: str
    #: All that is known of a failure.
    message: str = ""
    findings: tuple[Finding, ...] = ()


class Bench:
    """A board set up for cases.

    Some drivers power the NPU down soon after the last model is closed, and may panic on one of
    thousands of power-ups. So one model stays loaded throughout.
    """

    def __init__(self, board: Board) -> None:
        self._board = board
        self._holder: tuple[Agent, RemoteInterpreter] | None = None

    @property
    def _convert(self) -> bool | None:
        board = self._board
        return board.stack.needs_conversion(board.profile, board.info) or None

    def hold_power(self) -> None:
        """Keep the built-in model loaded. If it cannot be loaded, no case could be."""
        board = self._board
        if self._holder and self._holder[0] is board.agent and not self._holder[1].closed:
            return
        self.close()
        # It is loaded outside the test's log, or it would count among the case's models.
        plan, remote = plan_for_npu(board, probe_model(), convert=self._convert), None
        try:
            remote = board.agent.open(plan.model, plan.options)
            self._holder = board.agent, remote
            remote.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            output = remote.output if remote else getattr(error, "output", "")
            self.close()
            raise board.log.explain(error, plan.rows, output, plan.hints) from None

    def close(self) -> None:
        if self._holder:
            self._holder[1].close()
        self._holder = None

    def attempt(self, case: Case, model: Model) -> CaseResult:
        """Errors of the lab and of usage are raised; those of the board are the result."""
        board = self._board
        try:
            with closing(board.load(model, convert=self._convert)) as npu:
                board.log.judged.append(observation := npu.observe())
                result = _measure(observation, case, model)
        except (RuntimeError, ValueError, ConverterError) as error:
            findings = error.findings if isinstance(error, NpuError) else ()
            if isinstance(error, NpuError) and not isinstance(error, BoardError | ConverterError):
                raise
            return CaseResult(CRASH, str(error).partition("\n")[0], str(error), findings)
        # A driver may report a failure only in its log, and still return right or stale results.
        if proof := most_relevant(filter(is_proof, rank(board.log.evidence().findings))):
            message = describe("The board reported a failure.", (), proof)
            return CaseResult(CRASH, f"{proof[0].id}: {proof[0].cause}", message, tuple(proof))
        return result


def _measure(observation: LiveObservation, case: Case, model: Model) -> CaseResult:
    placed = observation.delegation
    if placed.npu_ops is None and placed.uses_npu is not False:
        finding = Finding("delegation-unknown", "error", placed.doubt, evidence=placed.seen)
        message = describe("It is not known where the operator ran.", (), [finding])
        return CaseResult(INCONCLUSIVE, placed.doubt, message, (finding,))
    if not placed.npu_ops:
        return CaseResult(CPU, next((op.reason for op in placed.cpu_ops), ""))
    parity = observation.compare(case.samples(model), repeats=2)
    try:
        observation.require_npu()
    except CheckFailed as failure:
        return CaseResult(CPU, failure.findings[0].cause)
    return CaseResult(_PARITY[parity.status], parity.summary, parity.message, parity.findings)
