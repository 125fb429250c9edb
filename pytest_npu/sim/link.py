"""A link to a simulated board: commands run on the host, with the board's paths moved."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from shlex import quote

from pytest_npu.board.link import CommandResult, Link
from pytest_npu.errors import BoardError, LinkLost
from pytest_npu.sim.machine import Machine
from pytest_npu.sim.onboard.kernel import ROOT_VARIABLE
from pytest_npu.sim.tree import BIN, PYTHON_PATH

_END = r"(?![\w.-])"
_BOARD_PATH = re.compile(
    rf"""(?<![\w./*?~}}\])-])
    (?: /(?:sys|etc|lib/firmware|lib/modules){_END}
      | /proc{_END}(?!/(?:self|uptime|[\d$]|\[0-9|["']\$))
      | /dev{_END}(?!/(?:null|zero|full|u?random|std(?:in|out|err)|fd|tty|pts|shm){_END})
      | /usr/lib{_END}(?!/python)
      | /(?:tmp|root|home|opt){_END}(?P<name>/[^/\s'";&|<>()]+)?
    )""",
    re.VERBOSE,
)
#: The shell's own redirection would bypass the kernel, and ``tee`` does not.
_KERNEL_WRITE = re.compile(r"""(?<![2&>])1?>>?\s*(["']?/(?:sys/|proc/sys|dev/kmsg)[^\s;&|()<>]*)""")


class SimLink(Link):
    """It dies with the board. ``carrier`` reaches the machine that holds the tree."""

    def __init__(self, machine: Machine, carrier: Link) -> None:
        self._machine, self._carrier = machine, carrier
        self._root = machine.root
        self._closed = False

    @property
    def alive(self) -> bool:
        return not self._closed and self._machine.kernel.up

    def _require_alive(self) -> None:
        if not self.alive:
            raise LinkLost("the link to the board ended: the board does not answer")

    def _move(self, match: re.Match[str]) -> str:
        # What the host has under these, such as a test's tmp_path, stays within reach.
        shared = match["name"] and os.path.lexists(match[0])
        return match[0] if shared else self._root + match[0]

    def _on_host(self, text: str) -> str:
        return _BOARD_PATH.sub(self._move, text)

    def _on_board(self, text: str) -> str:
        return text.replace(f"{self._root}/", "/")

    def _wrap(self, command: str) -> str:
        self._require_alive()
        root = self._root
        command = self._on_host(_KERNEL_WRITE.sub(r"| tee \1 >/dev/null", command))
        # A new shell, since only a process's first environment marks it as the board's.
        return (
            f'export {ROOT_VARIABLE}={root} PATH="{root}{BIN}:$PATH" TMPDIR={root}/tmp '
            f'PYTHONPATH="{root}{PYTHON_PATH}${{PYTHONPATH:+:$PYTHONPATH}}"; '
            f"cd {root}/root && exec sh -c {quote(command)}"
        )

    def _path(self, remote: str) -> str:
        return self._on_host(remote) if remote.startswith("/") else f"{self._root}/root/{remote}"

    # The board's root user is the host's ordinary one, so ``root`` is never passed on.
    def spawn(self, command: str, *, root: bool = False) -> subprocess.Popen[bytes]:
        return self._carrier.spawn(self._wrap(command))

    def run(self, command: str, *, timeout: float = 30, root: bool = False) -> CommandResult:
        wrapped = self._wrap(command)
        try:
            result = self._carrier.run(wrapped, timeout=timeout)
        except BoardError as error:
            said = str(error).replace(f"`{wrapped:.80}`", f"`{command:.80}`")
            raise type(error)(self._on_board(said)) from None
        self._require_alive()
        stdout, stderr = self._on_board(result.stdout), self._on_board(result.stderr)
        return CommandResult(result.returncode, stdout, stderr)

    def put(self, local: Path, remote: str, *, timeout: float = 600) -> None:
        self._require_alive()
        self._carrier.put(local, self._path(remote), timeout=timeout)

    def get(self, remote: str, local: Path, *, timeout: float = 600) -> None:
        self._require_alive()
        self._carrier.get(self._path(remote), local, timeout=timeout)

    def close(self) -> None:
        self._closed = True
        self._carrier.close()
