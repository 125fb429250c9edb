"""A simulated board's power switch and serial console, as labgrid drivers."""

from __future__ import annotations

import time
from typing import Any

from labgrid.driver import Driver
from labgrid.driver.consoleexpectmixin import ConsoleExpectMixin
from labgrid.protocol import ConsoleProtocol, PowerProtocol
from pexpect import TIMEOUT

from pytest_npu.sim.machine import Machine


class SimPowerDriver(Driver, PowerProtocol):  # type: ignore[misc]
    """A labgrid power switch for a simulated board."""

    def __init__(self, target: Any, machine: Machine) -> None:
        self._machine = machine
        self._powered = True
        super().__init__(target, None)

    def on(self) -> None:
        self._powered = True
        self._machine.power_on()

    def off(self) -> None:
        self._powered = False
        self._machine.power_off()

    def cycle(self) -> None:
        self.off()
        self.on()

    def get(self) -> bool:
        return self._powered or self._machine.kernel.up


class SimConsoleDriver(ConsoleExpectMixin, Driver, ConsoleProtocol):  # type: ignore[misc]
    """Shows the boot and the kernel's messages. It echoes what is typed, and has no shell."""

    txdelay, txchunk = 0.0, 1

    def __init__(self, target: Any, machine: Machine) -> None:
        self._machine = machine
        self._position = 0
        super().__init__(target, None)

    def _read(self, size: int = 1, timeout: float = 0, max_size: int | None = None) -> bytes:
        deadline = time.monotonic() + timeout
        while not (data := self._machine.read_console(self._position)[:max_size]):
            if time.monotonic() >= deadline:
                raise TIMEOUT(f"Timeout of {timeout:.2f} seconds exceeded")
            time.sleep(0.01)
        self._position += len(data)
        return data

    def _write(self, data: bytes) -> int:
        self._machine.kernel.print(*data.decode(errors="replace").splitlines())
        return len(data)
