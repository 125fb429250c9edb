"""The value of ``--npu-host``."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_npu.errors import UsageError

#: The password for SSH and sudo comes from here, since other users can read a command line.
PASSWORD_VARIABLE = "PYTEST_NPU_PASSWORD"

_FORM = re.compile(
    r"(?:(?P<user>\w[\w.@$-]*)@)?"
    r"(?:(?:(?P<name>\w[\w.+-]*)|\[(?P<bracketed>[\w:][\w:.%-]*)\])(?::(?P<port>[0-9]{1,5}))?"
    r"|(?P<bare>[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%-]*))"
)


@dataclass(frozen=True)
class Address:
    """Where ssh finds a board. A part that the user left out is ``None``."""

    host: str
    user: str | None = None
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Address:
        """Read ``[user@]host[:port]``. An IPv6 address takes brackets before a port."""
        text = text.strip().removeprefix("ssh://")
        if ":" in text.rpartition("@")[0]:
            raise UsageError(f"--npu-host takes no password; set {PASSWORD_VARIABLE} instead")
        match = _FORM.fullmatch(text)
        if not match or not 0 < int(match["port"] or 22) < 65536:
            raise UsageError(f"--npu-host must be [user@]host[:port] or local, not {text!r}")
        host = match["name"] or match["bracketed"] or match["bare"]
        return cls(host, match["user"], int(match["port"]) if match["port"] else None)
