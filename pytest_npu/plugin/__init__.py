"""The pytest plugin. Every pytest run loads this module, so the rest waits until it is needed."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from types import ModuleType
from typing import Any

import pytest

from pytest_npu.errors import LabError, UsageError
from pytest_npu.plugin import fixtures, markers, options
from pytest_npu.plugin.arguments import (  # noqa: F401
    pytest_cmdline_main,
    pytest_load_initial_conftests,
)
from pytest_npu.plugin.no_board import NoBoard


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    name2plugin: dict[str, Any] = dict(pluginmanager.list_name_plugin())
    others = [plugin for name, plugin in name2plugin.items() if not name.endswith("conftest.py")]
    pluginmanager.register(_fixtures_besides(others))
    # Loaded by a conftest.py, we have missed the hook in which the options are declared.
    if len(others) < len(name2plugin):
        options.declare(name2plugin["pytestconfig"], parser)


def _fixtures_besides(plugins: Iterable[object]) -> ModuleType:
    """Our fixtures, less those that would displace one of the same name in an earlier plugin."""
    kind = type(fixtures.npu_board)  # Which class that is depends on pytest's version.
    members = (vars(plugin).items() for plugin in plugins if isinstance(plugin, ModuleType))
    taken = {name for pairs in members for name, member in pairs if type(member) is kind}
    module = ModuleType(fixtures.__name__)
    for name, member in vars(fixtures).items():
        if type(member) is kind and name not in taken:
            setattr(module, name, member)
    return module


def pytest_configure(config: pytest.Config) -> None:
    markers.declare(config)
    if config.option.help or config.option.markers:
        return
    try:
        for plugin in _plugins(config):
            config.pluginmanager.register(plugin)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def _plugins(config: pytest.Config) -> Generator[object]:
    named = bool(options.value(config, "board"))
    if named:
        from pytest_npu.plugin.boards import Boards
        from pytest_npu.plugin.hooks import BoardHooks
        from pytest_npu.plugin.outcome import Outcome
        from pytest_npu.plugin.pool import PoolController, PoolWorker

        boards = Boards.of(config)
        hooks = BoardHooks(config, boards)
        yield from (boards, hooks)
        if hasattr(config, "workerinput"):
            yield PoolWorker(config, boards, hooks)
        else:
            yield from (PoolController(config, boards), Outcome(config, boards))
    else:
        yield NoBoard(config)
    if options.value(config, "require_board"):
        from pytest_npu.plugin.require_board import RequireBoard

        yield RequireBoard(config, boards if named else None)
    if globs := options.paths(config, "models"):
        from pytest_npu.plugin.suites import ModelSuites

        yield ModelSuites(config, [str(glob) for glob in globs])
    reports = options.paths(config, "report")
    if (named or options.on_command_line(config, "report")) and not hasattr(config, "workerinput"):
        from pytest_npu.plugin.reporter import Reporter

        baseline = options.path(config, "baseline") if named else None
        yield Reporter(
            config, reports, baseline, named and options.value(config, "update_baseline")
        )


def pytest_sessionstart(session: pytest.Session) -> None:
    try:
        options.check_ini_keys(session.config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """``-n auto`` is one worker for each board."""
    if not options.value(config, "board") or config.option.collectonly:
        return None
    from pytest_npu.plugin.boards import Boards

    try:
        counts = list(Boards.of(config).counts().values())
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    except LabError:
        return 1
    return None if None in counts else sum(filter(None, counts))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    for node in report.result:
        try:
            if isinstance(node, pytest.Item):
                markers.check(node)
        except UsageError as error:
            return pytest.CollectReport(collector.nodeid, "failed", f"{node.nodeid}: {error}", [])
    return report
