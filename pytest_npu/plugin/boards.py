"""The kinds of board that a run names, and which tests run on which."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_npu.board.catalog import known_profiles, load_profile
from pytest_npu.board.control import Request
from pytest_npu.board.profile import Profile
from pytest_npu.errors import LabError, UsageError
from pytest_npu.plugin import compat, markers, options
from pytest_npu.plugin.fixtures import KIND
from pytest_npu.session.connect import make_request, provider_for
from pytest_npu.session.settings import Settings
from pytest_npu.stacks import get_stack
from pytest_npu.text import printable, suggest

if TYPE_CHECKING:
    from pytest_npu.plugin.keeper import BoardKeeper

_KEY = pytest.StashKey["Boards"]()


@dataclass(frozen=True)
class Kind:
    """One ``--board``: how to get such a board, and how to use it. A lab may have many."""

    request: Request
    settings: Settings

    @property
    def located(self) -> bool:
        """Whether the options say where such a board is."""
        request = self.request
        return any((request.profile.simulated, request.host, request.lg_env, request.coordinator))


class Boards:
    """The kinds of board that the run names. Creating it checks the options but uses no board."""

    @classmethod
    def of(cls, config: pytest.Config) -> Boards:
        if _KEY not in config.stash:
            config.stash[_KEY] = cls(config)
        return config.stash[_KEY]

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._name2profile: dict[str, Profile] = {}
        for wanted in options.value(config, "board"):
            is_path = "/" in wanted or wanted.endswith((".yaml", ".yml"))
            profile = load_profile(
                options.anchored(config, "board", wanted) if is_path else wanted, config.rootpath
            )
            if self._name2profile.setdefault(profile.name, profile) != profile:
                raise UsageError(f"two different profiles are named {profile.name}")
            get_stack(profile.stack)
            config.stash.setdefault(markers.BOARD_NAMES, set()).update(markers.names_of(profile))
        self.name2kind = {name: self._kind(name) for name in self._name2profile}
        self.name2keeper: dict[str, BoardKeeper] = {}
        #: Called with a board's name and versions whenever it is ready for a test.
        self.on_ready: Callable[[str, Mapping[str, Any]], None] | None = None
        #: This worker's number, and the boards given up for each kind. ``PoolWorker`` sets both.
        self.slot = 0
        self.name2aside: dict[str, MutableMapping[str, str]] = {n: {} for n in self.name2kind}

    def _kind(self, name: str) -> Kind:
        config, profile = self._config, self._name2profile[name]
        request = make_request(
            profile,
            host=self._for_board("host", name),
            lg_env=config.getoption("lg_env", None),
            coordinator=config.getoption("lg_coordinator", None),
            faults=options.value(config, "fault"),
            delegate=self._for_board("delegate", name),
            timeout=options.value(config, "timeout"),
            say=self.say,
        )
        if request.faults or profile.simulated:
            # Making the provider checks the faults and the simulator's options.
            with contextlib.suppress(LabError):
                provider_for(request)
        image, bootloader = self._path_for("flash", name), self._path_for("bootloader", name)
        if bootloader and not image:
            raise UsageError("--npu-bootloader needs --npu-flash IMAGE")
        if image and not config.option.collectonly and not compat.worker_input(config):
            from pytest_npu.board.lab.image import Image

            Image.open(image, bootloader, self.say)
        converter = self._for_board("converter", name)
        if converter and options.anchored(config, "converter", converter).exists():
            converter = str(options.anchored(config, "converter", converter))
        wait = options.value(config, "wait")
        settings = Settings(
            root=config.rootpath,
            artifacts=options.path(config, "artifacts") or config.rootpath / Settings.artifacts,
            container=self._for_board("container", name),
            convert=options.value(config, "convert"),
            converter=converter,
            strict=options.value(config, "strict"),
            strict_versions=options.value(config, "strict_versions"),
            blame=options.value(config, "blame"),
            image=image,
            bootloader=bootloader,
            wait=Settings.wait if wait is None else wait,
        )
        return Kind(request, settings)

    def _path_for(self, option: str, name: str) -> Path | None:
        text = self._for_board(option, name)
        return None if text is None else options.anchored(self._config, option, text)

    def _for_board(self, option: str, name: str) -> str | None:
        """The last ``VALUE`` or ``BOARD=VALUE`` that is meant for this board."""
        config, flag, found = self._config, options.flag(option), None
        typed = options.on_command_line(config, option)
        # A plain value in the ini file applies only to the board that the ini file names.
        in_ini = [os.path.basename(text) for text in options.in_ini(config, "board")]
        ours = typed or not in_ini or name in [re.sub(r"\.ya?ml$", "", text) for text in in_ini]
        for text in options.value(config, option):
            board, equals, value = (part.strip() for part in text.partition("="))
            if not (value if equals else board):
                raise UsageError(f"{flag} is empty")
            if board in self._name2profile and equals:
                found = value if board == name else found
            elif equals and re.fullmatch(r"[\w.-]+", board) and not os.path.exists(text):
                if typed or board not in known_profiles(config.rootpath):
                    hint = suggest(board, self._name2profile)
                    raise UsageError(f"{flag} is for {board!r}, which --board does not name.{hint}")
            elif len(self._name2profile) > 1 and (typed or len(in_ini) != 1):
                raise UsageError(f"with several boards, write {flag} BOARD=VALUE")
            elif ours:
                found = text
        return found

    def counts(self) -> dict[str, int | None]:
        """How many workers each kind can keep busy. If the lab is down, one reports that."""
        name2count: dict[str, int | None] = dict.fromkeys(self.name2kind, 1)
        for name, kind in self.name2kind.items():
            with contextlib.suppress(LabError):
                count = provider_for(kind.request).count() if kind.located else 1
                name2count[name] = None if count is None else max(1, count)
        return name2count

    def missing_location(self, items: Iterable[pytest.Item]) -> str:
        """The error to show if one of these tests needs a real board with no host or lab."""
        for item in () if self._config.option.setupplan else items:
            kind = self.name2kind.get(self.kind_of(item) or "")
            if kind and not kind.located and not compat.is_skipped(item):
                try:
                    provider_for(kind.request)
                except UsageError as error:
                    return str(error)
        return ""

    def keeper(self, name: str) -> BoardKeeper:
        from pytest_npu.plugin.keeper import BoardKeeper

        if name not in self.name2keeper:
            kind = self.name2kind[name]
            keeper = BoardKeeper(kind.request, kind.settings, self.slot, self.name2aside[name])
            self.name2keeper[name] = keeper
        return self.name2keeper[name]

    def release(self, *, but: str | None = None) -> None:
        with contextlib.ExitStack() as stack:
            for name, keeper in self.name2keeper.items():
                if name != but:
                    stack.callback(keeper.release)

    def say(self, line: str) -> None:
        """Show progress now, whatever pytest is capturing."""
        text = printable(f"npu: {line}")
        terminal = self._config.pluginmanager.getplugin("terminalreporter")
        with compat.uncaptured(self._config):
            if compat.worker_input(self._config) or terminal is None:
                print(text, file=sys.__stderr__, flush=True)
            else:
                terminal.write_line(text)
                terminal.flush()

    def kind_of(self, item: pytest.Item) -> str | None:
        """The kind of board that a test asks for, by a fixture or a marker."""
        if not markers.needs_board(item):
            return None
        return str(compat.parameter(item, KIND) or next(iter(self.name2kind)))

    def key_of(self, item: pytest.Item, name: str) -> str:
        """A test's id without its board, so that it does not depend on how many are named."""
        # The node id will not do, because xdist before 3.9 adds the test's group to it.
        start = f"{item.parent.nodeid}::" if item.parent else ""
        if compat.parameter(item, KIND) is None:
            return f"{start}{item.name}"
        function, _, ids = item.name.removesuffix("]").partition("[")
        rest = f"-{ids}-".replace(f"-{name}-", "-", 1)[1:-1]
        return f"{start}{function}[{rest}]" if rest else f"{start}{function}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if len(self.name2kind) > 1:
            if KIND not in metafunc.fixturenames and markers.ours(metafunc.definition):
                metafunc.fixturenames.append(KIND)
            if KIND in metafunc.fixturenames:
                metafunc.parametrize(KIND, list(self.name2kind), indirect=True, scope="session")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        result = yield
        for item in items:
            if name := self.kind_of(item):
                with options.usage_errors(f"{item.nodeid}: "):
                    markers.check(item)
                    self._apply_markers(item, self.name2kind[name].request)
        return result

    def _apply_markers(self, item: pytest.Item, request: Request) -> None:
        names = markers.names_of(request.profile)
        for mark in markers.ours(item):
            reason = mark.kwargs.get("reason")
            if mark.name == "only_on" and not names.intersection(mark.args):
                item.stash[markers.FOR_OTHER_BOARDS] = True
                item.add_marker(pytest.mark.skip(reason or f"only on {', '.join(mark.args)}"))
            elif mark.name == "xfail_on" and names.intersection(mark.args):
                reason = reason or f"known to fail on {', '.join(mark.args)}"
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
            elif mark.name == "npu_fault" and request.profile.simulated:
                provider_for(request).check_faults(mark.args)
            elif mark.name == "npu_fault":
                item.add_marker(pytest.mark.skip("npu_fault needs a simulated board"))

    def pytest_unconfigure(self) -> None:
        self.release()
