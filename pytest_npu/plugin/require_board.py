"""``--npu-require-board``: a run fails if it skipped every test that needs one of its boards."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_npu.plugin import compat, markers
from pytest_npu.text import count, printable

if TYPE_CHECKING:
    from pytest_npu.plugin.boards import Boards

_MENTIONS_US = re.compile(
    rb"\b(pytest_npu|[nc]pu_interpreter|npu_(session|board|app)|remoteproc)\b"
)


class RequireBoard:
    """Counts the skipped tests of each board.

    It notes the board on each report, because xdist's controller sees only reports.
    """

    def __init__(self, config: pytest.Config, boards: Boards | None) -> None:
        self._config, self._boards = config, boards
        #: By board and test, why the test was skipped; ``None`` if it was not.
        self._board2skips: dict[str, dict[str, str | None]] = defaultdict(dict)
        self._complaints: list[str] = []

    def _board_of(self, item: pytest.Item) -> str | None:
        if item.stash.get(markers.FOR_OTHER_BOARDS, False):
            return None
        if self._boards:
            return self._boards.kind_of(item)
        return "a board" if markers.needs_board(item) else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        report.npu_needs = self._board_of(item)  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # If a test gets its fixture with getfixturevalue(), only its record names the board.
        board = getattr(report, "npu_needs", None) or getattr(report, "npu", {}).get("profile")
        if board and report.when != "teardown":
            self._board2skips[board][report.nodeid] = _reason_for_skipping(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A module that skips itself, as ``importorskip`` does, never shows its tests."""
        path = self._config.rootpath / report.fspath
        if report.skipped and path.is_file() and _MENTIONS_US.search(path.read_bytes()):
            for board in self._boards.name2kind if self._boards else ["a board"]:
                self._board2skips[board][report.nodeid] = _reason_for_skipping(report)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if compat.worker_input(self._config) or session.exitstatus:
            return
        for board, test2reason in self._board2skips.items():
            if None not in test2reason.values():
                reasons = list(dict.fromkeys(filter(None, test2reason.values())))
                self._complaints.append(
                    f"--npu-require-board fails the run: every test that needs {board} was "
                    f"skipped ({count(len(test2reason), 'test')}): {'; '.join(reasons[:3])}"
                )
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for complaint in self._complaints:
            terminalreporter.line(printable(f"npu: {complaint}"), red=True)


def _reason_for_skipping(report: pytest.TestReport | pytest.CollectReport) -> str | None:
    if not report.skipped:
        return None
    if (
        isinstance(report, pytest.TestReport)
        and (expected := compat.xfail_reason(report)) is not None
    ):
        # An expected failure counts as run, unless it never started, as with run=False.
        return None if report.when == "call" else f"xfail {expected}"
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return reason.removeprefix("Skipped: ")
