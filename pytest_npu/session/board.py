"""One kind of board in use: the unit that is held, its link, and the agent on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_npu.board.container import ContainerLink
from pytest_npu.board.info import BoardInfo
from pytest_npu.board.kernel_log import KernelLog
from pytest_npu.board.link import Link
from pytest_npu.board.probe import read_info
from pytest_npu.board.remoteproc import Remoteproc
from pytest_npu.board.rig import Request, Rig
from pytest_npu.errors import BoardError, LabError, LinkLost, UsageError
from pytest_npu.runtime import Agent
from pytest_npu.session.interpreter import BoardInterpreter, NpuInterpreter
from pytest_npu.session.loading import ModelLike, plan_for_cpu, plan_for_npu, read_model
from pytest_npu.session.settings import Settings
from pytest_npu.session.watch import Watch
from pytest_npu.stacks import get_stack


class Board:
    """Outlives power cycles, and even a change of unit, so that fixtures can hold on to it."""

    rig: Rig
    info: BoardInfo
    kernel_log: KernelLog
    #: What is happening in the present test.
    watch: Watch

    def __init__(self, request: Request, settings: Settings) -> None:
        self.profile, self.say = request.profile, request.say
        self.settings = settings
        self.stack = get_stack(self.profile.stack)
        #: The interpreters that their owners have not closed.
        self.interpreters: list[BoardInterpreter] = []
        #: Why the board must be restarted before the next test.
        self.trouble: str | None = None
        self._link: Link | None = None
        self._container: ContainerLink | None = None
        self._agent: Agent | None = None

    def attach(self, rig: Rig, bring_up: Callable[[], Link], *, check: bool = True) -> None:
        """Take up a unit by one of its rig's ways to Linux. Any failure is the lab's."""
        self.detach()
        self.rig, self.trouble = rig, "it did not come up"
        self._link = link = bring_up()
        self.kernel_log = KernelLog(link)
        try:
            info = read_info(link, self.profile)
        except BoardError as error:
            raise LabError(f"{rig.name} does not answer: {error}") from None
        self.info = replace(info, container=self.settings.container or self.profile.container)
        if check:
            self._refuse_another_soc()
        # A board with no runtime is up all the same: loading a model will name the cause.
        with contextlib.suppress(BoardError):
            versions = dict(self.stack.versions(self.runtime_link, self.profile))
            bsp = versions.pop("bsp", info.bsp)
            self.info = replace(self.info, bsp=self.profile.bsp or bsp, versions=versions)
            if check:
                _ = self.agent
        self.trouble = None

    def _refuse_another_soc(self) -> None:
        wanted, found = self.profile.compatible, self.info.compatible
        if wanted and not set(wanted) & set(found):
            has = f"its device tree lists {', '.join(found)}" if found else "it has no device tree"
            raise LabError(
                f"{self.rig.name} is not the SoC of profile {self.profile.name}: {has}, and the "
                f"profile needs {' or '.join(wanted)}. Check the host's address and --board."
            )

    def restart(self, bring_up: Callable[[], Link]) -> None:
        """Power-cycle or flash the unit at a test's wish."""
        self.watch.before_restart()
        try:
            self.attach(self.rig, bring_up)
        except UsageError:
            # The wish was refused before the board was touched.
            self.attach(self.rig, self.rig.bring_up)
            raise
        self.watch.after_restart()

    def detach(self) -> None:
        """End all that runs on the unit. The link is the rig's to close."""
        if self._agent:
            self._agent.close()
        if self._container:
            self._container.close()
        self._link = self._container = self._agent = None
        for interpreter in self.interpreters:
            interpreter._may_reload = True

    @property
    def link(self) -> Link:
        """To the board's own OS."""
        if self._link is None:
            raise LinkLost(f"no {self.profile.name} board is up")
        return self._link

    @property
    def runtime_link(self) -> Link:
        """To where the runtime is: a container, or the board's own OS."""
        if self.info.container and not self._container:
            self._container = ContainerLink(self.link, self.profile, self.info.container)
        return self._container or self.link

    @property
    def agent(self) -> Agent:
        """Started on first use, and again if it has died."""
        if self._agent and self._agent.alive:
            return self._agent
        if self._agent:
            self._agent.close()
        self._agent = agent = Agent.start(
            self.runtime_link.spawn,
            python=self.profile.python,
            prefix=self.profile.command_prefix,
            cache_mib=self.profile.cache_mib,
            call_timeout=self.profile.timeouts.call,
            first_timeout=self.profile.timeouts.first_inference,
        )
        self.info = replace(self.info, python=agent.python, runtime=agent.runtime)
        return agent

    def begin(self, name: str = "") -> Watch:
        """Start watching a test. Raises ``BoardError`` if the board does not answer."""
        self.watch = Watch(self, name)
        return self.watch

    def remoteproc(self) -> Remoteproc:
        spec = self.profile.remoteproc
        return Remoteproc(self.watch.remoteprocs, spec.name if spec else None)

    def interpreter(self, model: ModelLike, **options: Any) -> NpuInterpreter:
        __tracebackhide__ = True
        given = read_model(self, model, options.pop("name", None))
        try:
            return NpuInterpreter(self, plan_for_npu(self, given, **options))
        except Exception:
            self.watch.not_loaded.append(given)
            raise

    def cpu_interpreter(self, model: ModelLike, **options: Any) -> BoardInterpreter:
        __tracebackhide__ = True
        return BoardInterpreter(self, plan_for_cpu(self, model, **options))
