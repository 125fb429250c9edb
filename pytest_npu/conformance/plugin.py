"""The suite's own pytest plugin: its options, its cases, and the gates on a whole run."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_npu.conformance import expectations
from pytest_npu.conformance.cases import Case, choose_cases
from pytest_npu.conformance.expectations import INCONCLUSIVE, RIGHT, WRONG, Expectations
from pytest_npu.errors import UsageError
from pytest_npu.plugin import compat, options
from pytest_npu.plugin.fixtures import KIND
from pytest_npu.report.output import check_writable
from pytest_npu.text import count, printable

SETUP = pytest.StashKey["Setup"]()
#: The start of each test's id, which must not depend on where the package is installed.
_NODE = "conformance"
_SUITE = Path(__file__).with_name("suite.py")
_UNUSED_SHOWN = 10


@dataclass(frozen=True)
class Setup:
    """What the command line asks for: the cases, and the file of expected outcomes."""

    cases: list[Case]
    expected: Expectations | None
    update: bool

    @classmethod
    def from_config(cls, config: pytest.Config) -> Setup:
        option = config.option
        if not (options.value(config, "board") or option.collectonly):
            raise UsageError("conformance needs --board NAME (pytest-npu boards lists them)")
        path, update = option.conformance_expected, option.conformance_update_expected
        if update and not path:
            raise UsageError("--update-expected needs --expected FILE")
        expected = Expectations.load(Path(path), missing_ok=update) if path else None
        if expected and update:
            check_writable(expected.path, expectations.WHAT)
        chosen = option.conformance_model, option.conformance_operator, option.conformance_quick
        return cls(choose_cases(*chosen), expected, update)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "set by `pytest-npu conformance`, which explains them")
    for name in ("quick", "update-expected"):
        group.addoption(f"--conformance-{name}", action="store_true")
    for name in ("model", "operator"):
        group.addoption(f"--conformance-{name}", action="append", default=[])
    group.addoption("--conformance-expected")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    with options.usage_errors():
        _leave_out_the_project(config)
        config.stash[SETUP] = setup = Setup.from_config(config)
    config.pluginmanager.register(FirstError())
    if not compat.worker_input(config):
        config.pluginmanager.register(Gates(config, setup))


def _leave_out_the_project(config: pytest.Config) -> None:
    """Use the project's settings to reach its boards, but not its models or its baseline."""
    for name in ("models", "baseline", "update_baseline"):
        if options.typed_by_user(config, name):
            instead = "it has --expected FILE and --model FILE"
            raise UsageError(f"conformance takes no {options.flag(name)}: {instead}")
        options.ignore(config, name)


def pytest_pycollect_makemodule(
    module_path: Path, parent: pytest.Collector
) -> pytest.Module | None:
    if module_path.resolve() != _SUITE.resolve():
        return None
    return pytest.Module.from_parent(parent, path=module_path, nodeid=_NODE)


class FirstError:
    """After a case fails in setup, skips its board's other cases, so the error shows once."""

    def __init__(self) -> None:
        self._board2test: dict[object, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # A rerun of the case that failed is not skipped.
        first = self._board2test.pop(compat.parameter(item, KIND), item.name)
        if first != item.name:
            self._board2test[compat.parameter(item, KIND)] = first
            raise compat.skip(f"see the error of {first}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "setup" and report.failed:
            self._board2test[compat.parameter(item, KIND)] = item.name
        return report


class Gates:
    """Gathers the outcomes on the controller, and fails a board whose NPU ran no case."""

    def __init__(self, config: pytest.Config, setup: Setup) -> None:
        self._config, self._setup = config, setup
        self._outcomes: dict[tuple[str, str], str] = {}
        #: Boards that had a lab error, so that some of their cases did not run.
        self._lost: set[str] = set()
        self._notes: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry = getattr(report, "npu", None) or {}
        if entry.get("lab_error"):
            self._lost.add(entry["profile"])
        elif case := entry.get("conformance"):
            self._outcomes[entry["profile"], case["case"]] = case["outcome"]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        if any(self._config.getoption(name) for name in ("collectonly", "setuponly", "setupplan")):
            return result
        boards = {board for board, _ in self._outcomes}
        alive = {board for (board, _), got in self._outcomes.items() if got in (RIGHT, WRONG)}
        unsure = {board for (board, _), got in self._outcomes.items() if got == INCONCLUSIVE}
        for board in sorted(boards - alive - self._lost):
            how = " with a conclusive result" if board in unsure else ""
            self._fail(
                f"some_case_ran_on_the_npu[{board}]",
                f"No case ran on the NPU of {board}{how}. If it should take one of these "
                "operators, `pytest-npu doctor` says why it does not; it may need --npu-convert.",
            )
        if not boards and session.testscollected and not session.testsfailed:
            self._fail("some_case_ran_on_the_npu", "No case ran on the NPU: all were skipped.")
        if expected := self._setup.expected:
            if self._setup.update:
                self._update(expected.path, alive)
            else:
                self._note_unlisted(expected, boards)
            self._note_unused(expected, boards)
        return result

    def _fail(self, name: str, message: str) -> None:
        """Fail as a test does, so that every kind of report shows it."""
        nodeid, location = f"{_NODE}::{name}", (_NODE, None, name)
        for when in ("setup", "call", "teardown"):
            report = pytest.TestReport(nodeid, location, {}, "passed", None, when)
            if when == "call":
                report.outcome, report.longrepr = "failed", printable(message)
            self._config.hook.pytest_runtest_logreport(report=report)

    def _update(self, path: Path, boards: set[str]) -> None:
        # A board whose NPU did nothing is broken, and that must not become what is expected.
        outcomes = {key: outcome for key, outcome in self._outcomes.items() if key[0] in boards}
        try:
            changes = expectations.update(path, outcomes)
        except (OSError, UsageError) as error:
            self._fail("update_expected", f"Could not write {path}: {error}")
        else:
            self._notes.append(f"{count(changes, 'line')} written to {path}")

    def _note_unlisted(self, expected: Expectations, boards: set[str]) -> None:
        for board in sorted(boards - {entry.board for entry in expected.entries}):
            self._notes.append(f"{expected.path} has no line for {board}.")

    def _note_unused(self, expected: Expectations, boards: set[str]) -> None:
        option = self._config.option
        if option.conformance_quick or option.conformance_operator:
            return
        unused = expected.unused((board, case.id) for board in boards for case in self._setup.cases)
        if unused:
            shown = [f"  line {entry.line}: {entry.case}" for entry in unused[:_UNUSED_SHOWN]]
            self._notes += [f"{count(len(unused), 'line')} of {expected.path} fit no case:", *shown]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for note in self._notes:
            terminalreporter.line(printable(note))
