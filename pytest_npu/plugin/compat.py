"""Every use of a private or undocumented name of pytest or xdist.

Everyone who has this package installed loads it in each pytest run. So whatever a run without a
board calls here falls back to something harmless if the name is gone or has changed.
tests/plugin/test_compat.py checks each use against the installed versions, and each fallback.

One use is elsewhere: ``pytest_npu/__init__.py`` reads ``_must_rewrite`` before this can be loaded.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pytest

#: xdist's ``WorkerController``. The scheduler uses its ``shutting_down``, ``send_runtest_some``
#: and ``shutdown``.
XdistNode = Any
_unless_changed = suppress(ImportError, AttributeError, TypeError, KeyError, ValueError)


def declared_options(parser: pytest.Parser) -> set[str]:
    """The flags that have been declared so far, and the names under which they are stored."""
    with _unless_changed:
        found = [option for g in (parser._anonymous, *parser._groups) for option in g.options]
        return {name for option in found for name in (*option.names(), option.dest)}
    return set()


def declared_ini_keys(parser: pytest.Parser) -> set[str]:
    with _unless_changed:
        return set(parser._inidict)
    return set()


def unknown_ini_keys(config: pytest.Config) -> list[str]:
    with _unless_changed:
        return sorted(config._get_unknown_ini_keys())
    return []


def look_for_conftests_in(config: pytest.Config, paths: list[str]) -> None:
    """Correct the paths from which pytest is about to load the first ``conftest.py`` files."""
    with _unless_changed:
        config.known_args_namespace.file_or_dir = paths


def root_and_ini(config: pytest.Config) -> tuple[Path, Path | None]:
    """The root folder and ini file that pytest would choose now that it knows every option."""
    with _unless_changed:
        from _pytest.config.findpaths import determine_setup

        given = {
            "inifile": config.option.inifilename,
            "override_ini": None,
            "args": config.option.file_or_dir,
            "rootdir_cmd_arg": config.option.rootdir,
            "invocation_dir": config.invocation_params.dir,
        }
        wanted = inspect.signature(determine_setup).parameters
        root, ini, *_ = determine_setup(**{name: given[name] for name in wanted})
        return root, ini
    return config.rootpath, config.inipath


def worker_input(config_or_node: object) -> Any:
    """The dict that xdist's controller sends to a worker, or ``None`` outside a worker."""
    return getattr(config_or_node, "workerinput", None)


def collect(collector: pytest.Collector) -> Iterable[Any]:
    """The tests of a collector that pytest did not find itself, passed through the usual hooks."""
    with _unless_changed:
        return collector.session.genitems(collector)
    return collector.collect()


def parameter(item: pytest.Item, name: str) -> Any:
    """The value with which a test was parametrized, or ``None``."""
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def parameter_marks(item: pytest.Item) -> Sequence[pytest.Mark]:
    """The markers that come from ``pytest.param(marks=...)``."""
    return getattr(getattr(item, "callspec", None), "marks", ())


def fixture_values(item: pytest.Item) -> Iterable[object]:
    return dict(getattr(item, "funcargs", {})).values()


def is_skipped(item: pytest.Item) -> bool:
    """Whether a ``skip`` or ``skipif`` marker will skip this test."""
    with suppress(Exception, pytest.fail.Exception):  # A wrong skipif is that test's own error.
        from _pytest.skipping import evaluate_skip_marks

        return evaluate_skip_marks(item) is not None
    return False


def skip(reason: str) -> BaseException:
    """An exception that skips a test, and is reported at the test's line and not at ours."""
    with _unless_changed:
        return pytest.skip.Exception(reason, _use_item_location=True)
    return pytest.skip.Exception(reason)


def tear_down(session: pytest.Session, next_item: pytest.Item | None) -> None:
    """Finish the fixtures that the next test does not share."""
    session._setupstate.teardown_exact(next_item)


def uncaptured(config: pytest.Config) -> AbstractContextManager[None]:
    """A context in which output goes straight to the terminal."""
    capture = config.pluginmanager.getplugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else nullcontext()


def xfail_reason(report: pytest.TestReport) -> str | None:
    """``None`` unless the test xfailed or xpassed."""
    return getattr(report, "wasxfail", None)


def fail_despite_xfail(report: pytest.TestReport) -> None:
    if vars(report).pop("wasxfail", None) is not None:
        report.outcome = "failed"


def crash(report: pytest.TestReport) -> Any:
    """The object whose ``message`` the short summary and JUnit show for a failure, or ``None``."""
    return getattr(report.longrepr, "reprcrash", None)


def failure_without_traceback(item: pytest.Item, error_name: str, text: str) -> Any:
    """A report's ``longrepr`` that shows only ``text`` and the place of the test."""
    from _pytest._code.code import ReprEntry, ReprExceptionInfo, ReprFileLocation, ReprTraceback

    path, line = item.location[0], (item.location[1] or 0) + 1
    rows = [f"E   {row}" for row in text.splitlines()]
    entry = ReprEntry(rows, None, None, ReprFileLocation(path, line, error_name), "long")
    traceback = ReprTraceback([entry], None, "long")
    return ReprExceptionInfo(reprtraceback=traceback, reprcrash=ReprFileLocation(path, line, text))


def add_junit_properties(config: pytest.Config, properties: Iterable[tuple[str, object]]) -> None:
    """Add properties to the suite in ``--junitxml``, and write that finished file again."""
    plugins: set[Any] = config.pluginmanager.get_plugins()
    for writer in (plugin for plugin in plugins if hasattr(type(plugin), "add_global_property")):
        with _unless_changed:
            for name, value in properties:
                writer.add_global_property(name, value)
            writer.pytest_sessionfinish()
