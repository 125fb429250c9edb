"""Sharing boards among xdist workers: the controller's half and the worker's."""

from __future__ import annotations

import difflib
import shutil
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from pytest_npu.errors import LabError, UsageError
from pytest_npu.plugin import compat
from pytest_npu.plugin.boards import Boards
from pytest_npu.plugin.hooks import BoardHooks
from pytest_npu.plugin.ledger import Ledger
from pytest_npu.plugin.scheduler import BoardScheduling

#: How long a worker queues for a board before it lets others have its test.
_PATIENCE = 10


class PoolController:
    """On xdist's controller: makes the ledger, and installs the scheduler that knows boards."""

    def __init__(self, config: pytest.Config, boards: Boards) -> None:
        self._config, self._boards = config, boards
        self._ledger: Ledger | None = None
        self._workers = 0
        places = config.getoption("tx", None) or ()
        if config.getoption("dist", "no") == "each" or any("popen" not in tx for tx in places):
            raise UsageError(
                "boards are shared among local workers only: use -n, and not --dist each"
            )

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[object]) -> None:
        self._workers = len(specs)
        folder = Path(tempfile.mkdtemp(prefix="pytest-npu-pool-"))
        self._config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        self._ledger = Ledger(folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: compat.XdistNode) -> None:
        assert self._ledger
        given = compat.worker_input(node)
        given.update(npu_ledger=str(self._ledger.folder), npu_dist=self._config.getoption("dist"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self) -> BoardScheduling:
        assert self._ledger
        scheduler = BoardScheduling(
            self._workers, self._boards.counts(), self._ledger, self._mismatch
        )
        scheduler.config = self._config
        return scheduler

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        # The workers find this error, but raising it there would look like a crash.
        if self._ledger and (message := self._ledger.notes.get("usage error")):
            raise pytest.UsageError(message)

    def _mismatch(self, one: Sequence[str], other: Sequence[str]) -> None:
        lines = [
            "Workers collected different tests:",
            *difflib.unified_diff(one, other, lineterm=""),
        ]
        report = pytest.CollectReport("xdist", "failed", "\n".join(lines), [])
        self._config.hook.pytest_collectreport(report=report)


class _Filler(pytest.Item):
    """Lets a worker start its last test. It is reported only if tearing down fails there."""

    def runtest(self) -> None:
        raise AssertionError("a filler is never run")


class PoolWorker:
    """On an xdist worker: gets each test's board, or hands the test back to the scheduler."""

    def __init__(self, config: pytest.Config, boards: Boards, hooks: BoardHooks) -> None:
        given = compat.worker_input(config)
        self._boards, self._hooks = boards, hooks
        self._ledger = Ledger(Path(given["npu_ledger"]))
        self._dist = given["npu_dist"]
        self._item2index: dict[pytest.Item, int] = {}
        self._runs_here = True
        boards.slot = int("".join(filter(str.isdigit, given["workerid"])) or 0)
        boards.name2aside = {name: self._ledger.aside(name) for name in boards.name2kind}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._item2index = {item: index for index, item in enumerate(session.items)}
        if message := self._boards.missing_location(session.items):
            self._ledger.notes["usage error"] = message
        self._ledger.write_plan([(self._kind(item), self._group(item)) for item in session.items])

    def _kind(self, item: pytest.Item) -> str | None:
        return None if item.get_closest_marker("skip") else self._boards.kind_of(item)

    def _group(self, item: pytest.Item) -> str | None:
        if self._dist == "loadgroup":
            marks = item.iter_markers("xdist_group")
            names = (mark.args[0] if mark.args else mark.kwargs.get("name", "-") for mark in marks)
            return "_".join(sorted(map(str, names))) or None
        scope = item.parent.nodeid if item.parent else None
        return {"loadfile": item.nodeid.partition("::")[0], "loadscope": scope}.get(self._dist)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        session.items.append(_Filler.from_parent(session, name="fixtures"))
        try:
            return (yield)
        finally:
            session.items.pop()

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_first(self, item: pytest.Item) -> Generator[None, object, object]:
        self._runs_here = not isinstance(item, _Filler) and not self._hands_back(item)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if self._runs_here:
            return None
        # The previous test left its fixtures set up for this one, which does not run here.
        call = pytest.CallInfo.from_call(
            lambda: compat.tear_down(item.session, nextitem), "teardown"
        )
        if call.excinfo:
            item.ihook.pytest_runtest_logreport(
                report=pytest.TestReport.from_item_and_call(item, call)
            )
        return True

    def _hands_back(self, item: pytest.Item) -> bool:
        from pytest_npu.plugin.keeper import Busy

        kind = self._kind(item)
        if kind is None or item.config.option.setupplan:
            return False
        self._boards.release(but=kind)
        if self._ledger.is_given_up(kind):
            return False
        error = self._hooks.prepare(item, _PATIENCE)
        if not isinstance(error, LabError):
            return False
        self._ledger.refuse(self._item2index[item], "busy" if isinstance(error, Busy) else "gone")
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        # The controller may end this process soon after it hears that the session is over.
        self._boards.release()
