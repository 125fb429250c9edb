"""A link made of shells that stay open, since starting one costs more than most commands."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from shlex import quote

from pytest_npu.board.link import CommandResult, Link
from pytest_npu.board.shell_framing import FramedCommand, as_group_leader, end_process
from pytest_npu.errors import BoardError, LinkLost, UsageError
from pytest_npu.files import MIB

#: ``cat`` feeds the shell. When the host disconnects it ends, and the process group is killed.
_RELAY = 'PATH="$PATH:/usr/sbin:/sbin"; { cat; kill -9 -$$; } | { sh; kill -9 -$$; }'
_SHELL = as_group_leader(["sh", "-c", _RELAY])
_BACKGROUND = re.compile(r"(?<![&<>|])&(?![&>])")
_SUDO_WITH_PASSWORD = "sudo -k -S -p '' "


class ShellLink(Link):
    """The base of the SSH and local links. A subclass only says how to start a command."""

    def __init__(self, password: str | None = None, env: Mapping[str, str] | None = None) -> None:
        self._password = password
        self._env = env
        self._root2shell: dict[bool, subprocess.Popen[bytes]] = {}
        self._retired: list[subprocess.Popen[bytes]] = []
        self._lock = threading.RLock()
        self._closed = False

    @abstractmethod
    def _argv(self, command: str) -> list[str]:
        """The host's command line that runs ``command`` in a POSIX shell on the board."""

    def spawn(self, command: str, *, root: bool = False) -> subprocess.Popen[bytes]:
        if self._closed:
            raise LinkLost("the link to the board is closed")
        _refuse_nul(command)
        sudo = self._sudo if root else ""
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            self._argv(f"exec {sudo}sh -c {quote(command)}" if sudo else command),
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=self._env,
            start_new_session=True,
        )
        if sudo == _SUDO_WITH_PASSWORD and process.stdin:
            process.stdin.write(f"{self._password}\n".encode())
        return process

    @cached_property
    def _sudo(self) -> str:
        """The prefix that runs a command as root. Empty if we are root, or sudo is refused."""
        if self.run('test "$(id -u)" = 0 || ! command -v sudo').ok:
            return ""
        if self.run("sudo -k -n true").ok:
            return "sudo -n "
        if self._password is None:
            return ""
        secret = [f"{self._password}\n".encode()]
        return _SUDO_WITH_PASSWORD if self._once(f"{_SUDO_WITH_PASSWORD}true", secret).ok else ""

    def run(self, command: str, *, timeout: float = 30, root: bool = False) -> CommandResult:
        _refuse_nul(command)
        with self._lock:
            root = root and bool(self._sudo)
            shell = self._root2shell.pop(root, None)
            if shell and shell.poll() is not None:
                end_process(shell)
                shell = None
            shell = shell or self.spawn(_SHELL, root=root)
            framed = FramedCommand(command)
            try:
                result = framed.complete(shell, [os.fsencode(framed.script)], timeout)
            except BaseException:
                end_process(shell)
                raise
            if _BACKGROUND.search(command):
                self._retire(shell)
            else:
                self._root2shell[root] = shell
            return result

    def _retire(self, shell: subprocess.Popen[bytes]) -> None:
        """Leave a shell to its background job, whose output must not mix with later commands'."""
        # An SSH server allows ten channels, so the oldest jobs give way.
        while len(self._retired) >= 4:
            end_process(self._retired.pop(0))
        self._retired.append(shell)
        for pipe in filter(None, (shell.stdout, shell.stderr)):
            threading.Thread(target=_drain, args=[os.dup(pipe.fileno())], daemon=True).start()

    def _once(
        self,
        command: str,
        send: Iterable[bytes] = (),
        timeout: float = 30,
        sink: Callable[[bytes], object] | None = None,
    ) -> CommandResult:
        framed = FramedCommand(command, reads_input=True)
        process = self.spawn(framed.script)
        try:
            return framed.complete(process, send, timeout, close_input=True, sink=sink)
        finally:
            end_process(process)

    def put(self, local: Path, remote: str, *, timeout: float = 600) -> None:
        try:
            file = local.open("rb")
        except OSError as error:
            raise UsageError(f"cannot read {local}: {error.strerror}") from None
        with file:
            stat = os.fstat(file.fileno())
            result = self._once(
                f'to={quote(_operand(remote))}; [ -d "$to" ] && to="$to"/{quote(local.name)}; '
                f'part="$to.$$.part"; cat > "$part" && [ $(wc -c < "$part") = {stat.st_size} ] '
                f'&& chmod {stat.st_mode & 0o777:o} "$part" && mv -f "$part" "$to" '
                '|| { rm -f "$part"; exit 1; }',
                iter(lambda: file.read(MIB // 16), b""),
                timeout,
            )
        if not result.ok:
            reason = result.stderr.strip() or "it arrived with another size"
            raise BoardError(f"cannot copy {local} to {remote} on the board: {reason}")

    def get(self, remote: str, local: Path, *, timeout: float = 600) -> None:
        if local.is_dir():
            local /= remote.rpartition("/")[2]
        partial = local.parent / f".{local.name}.{os.getpid()}.partial"
        try:
            with partial.open("wb") as file:
                result = self._once(f"cat {quote(_operand(remote))}", (), timeout, file.write)
            if not result.ok:
                raise BoardError(f"cannot copy {remote} from the board: {result.stderr.strip()}")
            partial.replace(local)
        except OSError as error:
            raise UsageError(f"cannot write {local}: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def close(self) -> None:
        self._closed = True
        shells = [*self._root2shell.values(), *self._retired]
        self._root2shell, self._retired = {}, []
        for shell in shells:
            end_process(shell)


class LocalLink(ShellLink):
    """The machine that pytest runs on. ``env`` is laid over this process's environment."""

    def __init__(self, env: Mapping[str, str] | None = None, password: str | None = None) -> None:
        super().__init__(password, None if env is None else {**os.environ, **env})

    def _argv(self, command: str) -> list[str]:
        return ["/bin/sh", "-c", command]


def _refuse_nul(command: str) -> None:
    if "\0" in command:
        raise UsageError("a command or path cannot hold a NUL character")


def _operand(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _drain(descriptor: int) -> None:
    with open(descriptor, "rb", buffering=0) as pipe:
        while pipe.read(MIB):
            pass
