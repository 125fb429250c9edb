"""A run that names no board: tests that need one are skipped, and the summary says so."""

from __future__ import annotations

from typing import NoReturn

import pytest

from pytest_npu.errors import UsageError
from pytest_npu.plugin import compat, markers, options
from pytest_npu.plugin.fixtures import SOURCE
from pytest_npu.text import count

_REASON = "no board is named: pass --board NAME (pytest-npu boards lists them)"
#: Whoever types one of these expects a board to be used.
_NEED_A_BOARD = ("host", "container", "delegate", "flash", "fault", "baseline", "update_baseline")


class NoBoard:
    """Takes the place of ``BoardHooks`` in a run that names no board."""

    def __init__(self, config: pytest.Config) -> None:
        for name in _NEED_A_BOARD:
            if options.on_command_line(config, name):
                raise UsageError(f"{options.flag(name)} needs --board NAME")
        # From addopts it is no error, so that someone with no board can run the other tests.
        runs_models = options.on_command_line(config, "models") and not config.option.collectonly
        if runs_models and options.typed_by_user(config, "models"):
            raise UsageError("--npu-models needs --board NAME (pytest-npu boards lists them)")
        self._required = options.value(config, "require_board")
        self._skipped = 0
        config.stash[SOURCE] = self

    def board(self) -> NoReturn:
        __tracebackhide__ = True
        if self._required:
            pytest.fail(f"npu_require_board is set, and {_REASON}", pytrace=False)
        raise compat.skip(_REASON)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        if markers.needs_board(item):
            self.board()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._skipped += report.skipped and _REASON in str(report.longrepr)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if skipped := self._skipped:
            terminalreporter.line(f"npu: {count(skipped, 'test')} skipped; {_REASON}", yellow=True)
