"""The pytest plugin. Every pytest run loads this module, so it imports the rest only on demand."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from types import ModuleType
from typing import Any

import pytest

from pytest_npu.errors import LabError, UsageError
from pytest_npu.plugin import compat, fixtures, markers, options
from pytest_npu.plugin.arguments import (  # noqa: F401
    pytest_cmdline_main,
    pytest_load_initial_conftests,
)
from pytest_npu.plugin.no_board import NoBoard


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    name2plugin: dict[str, Any] = dict(pluginmanager.list_name_plugin())
    others = [plugin for name, plugin in name2plugin.items() if not name.endswith("conftest.py")]
    pluginmanager.register(_fixtures_besides(others))
    # If a conftest.py loads this plugin, the hook that declares the options has already run.
    if len(others) < len(name2plugin):
        options.declare(name2plugin["pytestconfig"], parser)


def _fixtures_besides(plugins: Iterable[object]) -> ModuleType:
    """A module with our fixtures, except those whose name one of these plugins already uses."""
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
    with options.usage_errors():
        for plugin in _plugins(config):
            config.pluginmanager.register(plugin)


def _plugins(config: pytest.Config) -> Generator[object]:
    named, is_worker = bool(options.value(config, "board")), bool(compat.worker_input(config))
    if named:
        from pytest_npu.plugin.boards import Boards
        from pytest_npu.plugin.hooks import BoardHooks
        from pytest_npu.plugin.outcome import Outcome
        from pytest_npu.plugin.pool import PoolController, PoolWorker

        boards = Boards.of(config)
        hooks = BoardHooks(config, boards)
        yield from (boards, hooks)
        if is_worker:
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
    if (named or options.on_command_line(config, "report")) and not is_worker:
        from pytest_npu.plugin.reporter import Reporter

        reports = options.paths(config, "report")
        baseline = options.path(config, "baseline") if named else None
        update = named and options.value(config, "update_baseline")
        yield Reporter(config, reports, baseline, update)


def pytest_sessionstart(session: pytest.Session) -> None:
    with options.usage_errors():
        options.check_ini_keys(session.config)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """``-n auto`` is one worker for each board."""
    if not options.value(config, "board") or config.option.collectonly:
        return None
    from pytest_npu.plugin.boards import Boards

    with options.usage_errors():
        try:
            counts = list(Boards.of(config).counts().values())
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
