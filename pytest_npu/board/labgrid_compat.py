"""Every use of a private name of labgrid.

tests/board/test_labgrid_compat.py checks each one against the installed labgrid, and
pyproject.toml allows only the versions that have passed.
"""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from labgrid import Environment, target_factory
from labgrid.config import Config
from labgrid.driver import ExecutionError, SSHDriver
from labgrid.util import PtxExpect


class CustomLoginDriver(SSHDriver):  # type: ignore[misc]
    """An SSH driver that is activated by its subclass's ``log_in()``, not by labgrid's loop."""

    def _start_own_master(self) -> Any:
        return self.log_in()

    def try_login(self, seconds: int) -> Any:
        """Log in once. After a failure, clear away the process and folder that labgrid leaves."""
        try:
            return self._start_own_master_once(seconds)
        except ExecutionError:
            with self.process:
                self.process.kill()
            shutil.rmtree(self.tmpdir, ignore_errors=True)
            raise


def ssh_program(driver: Any) -> str:
    """The ``ssh`` that this driver runs, which a labgrid environment may replace."""
    return str(driver._ssh)


def replace_console_read(driver: Any, read: Callable[..., bytes]) -> Callable[..., bytes]:
    """Make a console driver get its input from ``read``. Return the function that it replaces."""
    original: Callable[..., bytes] = driver._read
    driver._read = read
    return original


def write_to_console(driver: Any, data: bytes) -> None:
    """Write without the driver's delays and log."""
    driver._write(data)


def clear_console_buffer(driver: Any) -> None:
    """Drop the output that ``expect`` has read but not yet matched."""
    driver._expect = PtxExpect(driver)


def resource_list(resources: Any) -> list[dict[str, Any]]:
    """A target's resources, however the file writes them, as dicts with ``cls`` and ``name``."""
    return list(target_factory._convert_to_named_list(resources))


class ImportOnceEnvironment(Environment):  # type: ignore[misc]
    """An environment that does not run the Python files under ``imports`` a second time.

    Labgrid's pytest plugin reads the same file, and a driver can be registered only once.
    """

    def __attrs_post_init__(self) -> None:
        self.targets: dict[str, Any] = {}
        self.config = Config(self.config_file)
        files = [Path(name) for name in self.config.get_imports() if name.endswith(".py")]
        loaded = [getattr(sys.modules.get(file.stem), "__file__", None) for file in files]
        if not any(it and Path(it).samefile(file) for it, file in zip(loaded, files, strict=True)):
            super().__attrs_post_init__()


class AnyHolderMixin:
    """Lets a ``ClientSession`` use a place that was acquired under another name than its own."""

    def _check_allowed(self, place: Any) -> None:
        """``Place.users_own`` decides this instead."""


class QuietStream:
    """A coordinator's stream of updates that simply ends when its connection breaks.

    Labgrid would log the break to the root logger, and we report it as an error already.
    """

    def __init__(self, call: Any) -> None:
        self._call, self.cancel = call, call.cancel

    async def __aiter__(self) -> AsyncIterator[Any]:
        with contextlib.suppress(Exception):
            async for message in self._call:
                yield message
