"""A run that names no board: tests that need one are skipped, and the summary says so."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import pytest

from pytest_npu.errors import UsageError
from pytest_npu.plugin import markers, options
from pytest_npu.plugin.fixtures import SOURCE
from pytest_npu.text import count

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_REASON = "no board is named: pass --board NAME (pytest-npu boards lists them)"
#: Whoever types one of these expects a board to be used.
_NEED_A_BOARD = ("host", "container", "delegate", "flash", "fault", "baseline", "update_baseline")


class NoBoard:
    def __init__(self, config: pytest.Config) -> None:
        for name in _NEED_A_BOARD:
            if options.on_command_line(config, name):
                raise UsageError(f"{options.flag(name)} needs --board NAME")
        # In addopts it is the project's setting, and whoever has no board may still run the rest.
        typed = {str(arg).partition("=")[0] for arg in config.invocation_params.args}
        runs_models = options.on_command_line(config, "models") and not config.option.collectonly
        if runs_models and "--npu-models" in typed:
            raise UsageError("--npu-models needs --board NAME (pytest-npu boards lists them)")
        self._required = options.value(config, "require_board")
        config.stash[SOURCE] = self

    def board(self) -> NoReturn:
        __tracebackhide__ = True
        if self._required:
            pytest.fail(f"npu_require_board is set, and {_REASON}", pytrace=False)
        raise pytest.skip.Exception(_REASON, _use_item_location=True)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        if markers.needs_board(item):
            self.board()

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        reports = terminalreporter.stats.get("skipped", ())
        if skipped := sum(_REASON in str(report.longrepr) for report in reports):
            terminalreporter.line(f"npu: {count(skipped, 'test')} skipped; {_REASON}", yellow=True)
