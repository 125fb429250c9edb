"""A remote processor, with the rules and words of Linux's ``drivers/remoteproc``."""

from __future__ import annotations

import errno
import os

from .kernel import Kernel

_CRASH_TYPES = {0: "mmufault", 1: "watchdog", 2: "fatal error"}


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class SimRemoteproc:
    """The caller holds the kernel's ``remoteproc`` lock."""

    def __init__(self, kernel: Kernel, index: int) -> None:
        self._kernel = kernel
        self._id = f"remoteproc{index}"
        self._spec = kernel.spec["processors"][index]
        self.name: str = self._spec["name"]

    def get(self, attribute: str) -> str:
        return self._kernel.read(f"/sys/class/remoteproc/{self._id}/{attribute}")

    def _set(self, attribute: str, value: str) -> None:
        mode = 0o444 if self._spec["read_only"] else 0o644
        self._kernel.write(f"/sys/class/remoteproc/{self._id}/{attribute}", f"{value}\n", mode)

    def _count(self, what: str, change: int) -> int:
        path = f"/run/{self._id}-{what}"
        value = change + (int(self._kernel.read(path)) if self._kernel.exists(path) else 0)
        self._kernel.write(path, str(value))
        return value

    def _log(self, *lines: str) -> None:
        self._kernel.log(*(f"remoteproc {self._id}: {line}" for line in lines))

    def store(self, attribute: str, text: str) -> None:
        """A write to one of its sysfs files."""
        if self._spec["read_only"] or attribute == "name":
            raise refusal(errno.EACCES)
        word = text[:-1] if text.endswith("\n") else text
        if attribute == "firmware":
            self.set_firmware(text.partition("\n")[0])
        elif (attribute, word) == ("state", "start"):
            self._start_from_sysfs()
        elif (attribute, word) == ("state", "stop"):
            self.shut_down()
        elif attribute == "recovery" and word in ("enabled", "disabled", "recover"):
            if word != "recover":
                self._set(attribute, word)
            if word != "disabled":
                self._recover()
        elif attribute == "coredump" and word in ("enabled", "disabled", "inline"):
            self._set(attribute, word)
        else:
            if attribute == "state" and word != "detach":
                self._log(f"Unrecognised option: {word}")
            raise refusal(errno.EINVAL)

    def set_firmware(self, name: str) -> None:
        if self.get("state") != "offline" or not name:
            running = self.get("state") != "offline"
            problem = "can't change firmware while running"
            problem = problem if running else "can't provide empty string for firmware name"
            self._kernel.log(f"{self._spec['device']}: {problem}")
            raise refusal(errno.EBUSY if running else errno.EINVAL)
        self._set("firmware", name)

    def _start_from_sysfs(self) -> None:
        try:
            self.boot()
        except OSError as error:
            self._log(f"Boot failed: -{error.errno}")
            raise

    def boot(self) -> None:
        """Each boot is counted, and needs a ``shut_down`` of its own."""
        if not self._count("users", 0):
            self._log(f"powering up {self.name}")
            self._load(announce=True)
        self._count("users", 1)

    def _load(self, announce: bool) -> None:
        name = self.get("firmware")
        try:
            with open(f"{self._kernel.root}/lib/firmware/{name}", "rb") as file:
                image = file.read()
        except OSError:
            self._log(
                f"Direct firmware load for {name} failed with error -2",
                "request_firmware failed: -2",
            )
            raise refusal(errno.ENOENT) from None
        if len(image) < 52 or not image.startswith(b"\x7fELF"):
            self._log("Image is too small" if len(image) < 52 else "Image is corrupted (bad magic)")
            raise refusal(errno.EINVAL)
        if announce:
            self._log(f"Booting fw image {name}, size {len(image)}")
        self._log(f"remote processor {self.name} is now up")
        self._set("state", "running")

    def shut_down(self) -> None:
        if self.get("state") != "running":
            raise refusal(errno.EINVAL)
        if not self._count("users", -1):
            self._stop()

    def _stop(self) -> None:
        self._log(f"stopped remote processor {self.name}")
        self._set("state", "offline")

    def crash(self, kind: int = 1) -> None:
        self._log(f"crash detected in {self.name}: type {_CRASH_TYPES.get(kind, 'unknown')}")
        if self.get("state") != "running":
            return
        self._set("state", "crashed")
        self._log(f"handling crash #{self._count('crashes', 1)} in {self.name}")
        if self.get("recovery") == "enabled":
            self._recover()

    def _recover(self) -> None:
        if self.get("state") != "crashed":
            return
        self._log(f"recovering {self.name}")
        self._stop()
        try:
            self._load(announce=False)
        except OSError:
            self._count("users", -self._count("users", 0))
