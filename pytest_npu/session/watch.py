"""All that happens on a board during one test: its logs, its errors and the models in use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pytest_npu.board.remoteproc import Scope
from pytest_npu.diagnosis import diagnose, rank, without_neighbours
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost, NpuError
from pytest_npu.findings import Finding, describe
from pytest_npu.session.unread import HandedResult
from pytest_npu.session.use import Use

if TYPE_CHECKING:
    from pytest_npu.model import Model
    from pytest_npu.runtime import RemoteInterpreter
    from pytest_npu.session.board import Board
    from pytest_npu.session.interpreter import NpuInterpreter

ABOUT_DELEGATION = ("cpu-fallback", "low-delegation", "model-not-converted", "not-quantized")
#: The graph has the last word on delegation, and an unknown message alone proves no failure.
_NOT_PROOF = ("unrecognised", "cpu-fallback", "low-delegation", "model-not-converted")
_BOARD_LOST = Finding(
    "board-lost",
    "error",
    "the board stopped answering: it lost power or its network, or its kernel died",
    "Look at the serial console. If only this model does it, report it to the board's vendor.",
)


def is_proof(finding: Finding) -> bool:
    """Whether this line of a log is enough to fail a test."""
    return finding.severity == "error" and finding.id not in _NOT_PROOF


@dataclass(frozen=True)
class Logs:
    output: str
    kernel: str
    console: str


@dataclass(frozen=True)
class Evidence:
    """A test's logs, with what they mean and what its models said as they were loaded."""

    logs: Logs
    findings: tuple[Finding, ...]


class Watch:
    def __init__(self, board: Board, name: str) -> None:
        self._board = board
        self.name = name
        #: Failures of the board that were raised to the test, which may have caught them.
        self.errors: list[BaseException] = []
        #: The test deals with the board's failures itself.
        self.forgiven = False
        #: The kernel's log as the test last read it through ``remoteproc``, if it did.
        self.events_read: str | None = None
        #: Failures that were returned to the test, which must look at them.
        self.handed: list[HandedResult] = []
        self.not_loaded: list[Model] = []
        #: What a pass does not prove, beside the caveats of each model.
        self.caveats: list[str] = []
        #: The options of ``requires_parity``, which hears every inference.
        self.audit: Mapping[str, Any] | None = None
        self.remoteprocs = Scope(lambda: board.link, self._events, (("board", board.info.label),))
        self._npu2use: dict[NpuInterpreter, Use] = {}
        self._npu2invocations: dict[NpuInterpreter, int] = {}
        self._remotes: list[RemoteInterpreter] = []
        self._npu_output = self._cpu_output = ""
        self._kernel: list[str] = []
        self._kernel_whole = True
        self._console_mark = board.rig.console_mark()
        self.after_restart()
        for interpreter in board.interpreters:
            interpreter._join(self)

    def before_restart(self) -> None:
        self._read_kernel()

    def after_restart(self) -> None:
        board = self._board
        self._snapshot = board.kernel_log.snapshot()
        self._counters = board.stack.counters(board.link, board.profile)

    def follow(self, remote: RemoteInterpreter) -> None:
        """Count what a model's process prints from now on as this test's."""
        self._remotes.append(remote)

    def expect(self, npu: NpuInterpreter, invocations: int) -> None:
        """Note a model from an earlier test, which this one uses only if it invokes it."""
        self._npu2invocations[npu] = invocations

    def use(self, npu: NpuInterpreter) -> Use:
        if npu not in self._npu2use:
            self._npu2use[npu] = Use(npu, self._npu2invocations.get(npu, 0))
        return self._npu2use[npu]

    def uses(self) -> list[Use]:
        for npu, before in self._npu2invocations.items():
            if npu._invocations > before:
                self.use(npu)
        return list(self._npu2use.values())

    def _read_kernel(self) -> None:
        board = self._board
        if board.trouble == _BOARD_LOST.id:
            self._kernel_whole = False
            return
        try:
            snapshot = board.kernel_log.snapshot(timeout=20)
        except BoardError as error:
            self._kernel_whole = False
            if not board.trouble:
                self.errors.append(self.explain(LinkLost(str(error)), self.remoteprocs.rows))
            return
        lines, whole = snapshot.since(self._snapshot)
        self._snapshot = snapshot
        self._kernel += lines
        self._kernel_whole &= whole

    def logs(self) -> Logs:
        """Everything printed during the test so far."""
        self._read_kernel()
        for remote in self._remotes:
            if remote.options.delegate:
                self._npu_output += remote.take_output()
            else:
                self._cpu_output += remote.take_output()
        self._remotes = [remote for remote in self._remotes if not remote.closed]
        return Logs(
            self._npu_output + self._cpu_output,
            "".join(f"{line}\n" for line in self._kernel),
            self._board.rig.console(self._console_mark) or "",
        )

    def _events(self) -> tuple[str, bool]:
        logs = self.logs()
        self.events_read = logs.kernel + ("" if self._kernel_whole else logs.console)
        return self.events_read, self.saw_everything

    @property
    def saw_everything(self) -> bool:
        """Whether all that the kernel logged was seen, in its log or on the console."""
        return self._kernel_whole or self._board.rig.console(self._console_mark) is not None

    def own_findings(self, logs: Logs) -> list[Finding]:
        """``findings``, without the lines that another process or processor may have caused."""
        npus = self._board.remoteproc()
        # With no processor of the expected name, or an NPU of no known kind, any may be the NPU's.
        known = npus.present if npus.name else self._board.stack.name != "generic"

        def is_neighbour(name: str) -> bool:
            used = name in self.remoteprocs.used or f"powering up {name}" in logs.kernel
            return known and name != npus.name and not used

        kernel, console = (without_neighbours(t, is_neighbour) for t in (logs.kernel, logs.console))
        return self.findings(Logs(logs.output, kernel, console))

    def findings(self, logs: Logs, more: str = "") -> list[Finding]:
        """What the logs mean. A model that was meant for the CPU is no fallback."""
        text = "\n".join((self._npu_output, more, logs.kernel, logs.console))
        found = list(diagnose(text, [self._board.stack]).findings) if text.strip() else []
        if any(finding.id == "kernel-panic" for finding in found):
            self._board.trouble = self._board.trouble or "kernel-panic"
        return found

    def evidence(self) -> Evidence:
        logs = self.logs()
        of_loading = (finding for use in self.uses() for finding in use.npu._findings)
        return Evidence(logs, (*self.findings(logs), *of_loading))

    def kernel_evidence(self, logs: Logs) -> list[str]:
        board, counters = self._board, self._counters
        with contextlib.suppress(BoardError):
            if not board.trouble:
                counters = board.stack.counters(board.link, board.profile)
        return board.stack.kernel_evidence(self._counters, counters, logs.kernel, self._npu_output)

    def explain(
        self,
        error: BaseException,
        rows: Iterable[tuple[str, str]],
        output: str = "",
        hints: Iterable[Finding] = (),
    ) -> BoardError:
        """The error with its cause, from all the logs. It keeps its class where that is ours."""
        board = self._board
        if isinstance(error, LinkLost):
            board.trouble = _BOARD_LOST.id
        own = list(error.findings) if isinstance(error, NpuError) else []
        headline, _, detail = str(error).strip().partition("\n")
        if not isinstance(error, NpuError):
            headline, detail = f"The model failed on the board: {headline}", ""
        found = self.findings(self.logs(), f"{output}\n{'' if own else error}")
        if isinstance(error, BoardTimeout) or any(
            finding.id == "npu-timeout" for finding in found if is_proof(finding)
        ):
            board.trouble = board.trouble or "npu-timeout"
        lost = board.trouble == _BOARD_LOST.id
        own += [_BOARD_LOST] if lost and not any(f.id == "kernel-panic" for f in found) else []
        findings = telling(rank([*found, *own, *hints]))
        said = "\n".join((output.strip() or detail).splitlines()[-8:])
        kind = type(error) if isinstance(error, BoardError) else BoardError
        return kind(describe(headline, [*rows, ("output", said)], findings), findings)


def telling(findings: Iterable[Finding]) -> list[Finding]:
    """The findings worth a place in a failure's message."""
    return [finding for finding in findings if finding.severity != "note"][:4]
