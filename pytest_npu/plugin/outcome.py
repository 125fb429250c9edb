"""The run as a whole: its header, its end on SIGTERM, and its exit status."""

from __future__ import annotations

import signal
import threading
from collections.abc import Mapping
from typing import Any, NoReturn

import pytest

from pytest_npu.errors import EXIT_LAB
from pytest_npu.plugin.boards import Boards
from pytest_npu.text import printable


class Outcome:
    """The controller's hooks that announce the boards and choose the exit status."""

    def __init__(self, config: pytest.Config, boards: Boards) -> None:
        self._config, self._boards = config, boards
        self._announced: set[str] = set()
        self._lab_errors = self._other_failures = 0
        boards.on_ready = self._announce
        # A CI runner cancels with SIGTERM. Boards are then returned and reports written.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _interrupt)
            config.add_cleanup(_restore_sigterm)

    def pytest_report_header(self) -> list[str]:
        lines = []
        for name, kind in self._boards.name2kind.items():
            request = kind.request
            parts = (
                name + (" (SIMULATED)" if request.profile.simulated else ""),
                not request.profile.simulated and request.profile.description,
                request.host and f"at {request.host}",
                request.faults and f"with fault {', '.join(request.faults)}",
            )
            lines.append(printable(f"npu: {', '.join(str(part) for part in parts if part)}"))
        return lines

    def _announce(self, unit: str, info: Mapping[str, Any]) -> None:
        """Print a board's versions once. The header cannot, as no board is up by then."""
        parts = (
            info["model"] or info["soc"],
            *(info[key] and f"{label} {info[key]}" for key, label in _LABELS.items()),
            info["runtime"],
            info["delegate"] and info["delegate"].rpartition("/")[2],
            info["firmware"],
            *(f"{name} {value}" for name, value in info["versions"].items()),
        )
        mark = " (SIMULATED)" if info["simulated"] else ""
        line = f"{unit}{mark} is up: {', '.join(filter(None, parts))}"
        if line not in self._announced and self._config.get_verbosity() >= 0:
            self._announced.add(line)
            self._boards.say(line)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        tests = () if self._config.option.collectonly else session.items
        if message := self._boards.missing_location(tests):
            raise pytest.UsageError(message)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._other_failures += report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry = getattr(report, "npu", {})
        if entry.get("board"):
            self._announce(entry["unit"], entry["board"])
        if report.failed and entry.get("lab_error"):
            self._lab_errors += 1
        elif report.failed:
            self._other_failures += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Under xdist, -x ends with the status of an interrupt.
        gave_up = 0 < (self._config.option.maxfail or 0) <= self._lab_errors
        failed = session.exitstatus == pytest.ExitCode.TESTS_FAILED or gave_up
        if failed and self._lab_errors and not self._other_failures:
            session.exitstatus = EXIT_LAB


_LABELS = {
    "revision": "revision",
    "bsp": "BSP",
    "kernel": "kernel",
    "container": "container",
    "python": "Python",
}


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt("SIGTERM")


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
