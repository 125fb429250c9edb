"""Separates a command's output from whatever else a shell prints, by marks around it."""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterable

from pytest_npu.board.link import CommandResult
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost
from pytest_npu.files import MIB

MAX_OUTPUT = 64 * MIB
_CHUNK = 1 << 16


class _Stream:
    """Passes on what lies between a start mark and an end mark, and keeps the status after it."""

    def __init__(self, token: str, sink: Callable[[bytes], object]) -> None:
        self._start, self._end = f"<{token}>".encode(), f"</{token}>".encode()
        self._sink = sink
        self._inside = False
        self.pending = b""
        self.status: int | None = None

    def feed(self, data: bytes) -> None:
        self.pending += data
        if not self._inside:
            _, found, rest = self.pending.partition(self._start)
            self._inside, self.pending = bool(found), rest if found else self.pending[-2000:]
        if not self._inside:
            return
        body, found, rest = self.pending.partition(self._end)
        if found and len(rest) >= 3:
            self._sink(body)
            self.status = int(rest[:3]) if rest[:3].isdigit() else 255
        else:
            cut = max(0, len(self.pending) - len(self._end) - 3)
            self._sink(self.pending[:cut])
            self.pending = self.pending[cut:]


class FramedCommand:
    """A command, wrapped so that banners and chatty login scripts stay out of its output."""

    def __init__(self, command: str, *, reads_input: bool = False) -> None:
        self._command = command
        self._token = token = secrets.token_hex(8)
        # The marks are printed in parts, so that a shell that echoes its input cannot fake them.
        self.script = (
            f"printf '<%s>' {token}; printf '<%s>' {token} >&2; "
            f"sh -c {shlex.quote(command)}{'' if reads_input else ' </dev/null'}; "
            f"printf '</%s>%03d' {token} $?; printf '</%s>000' {token} >&2\n"
        )
        self.stdout, self.stderr = bytearray(), bytearray()

    def complete(
        self,
        process: subprocess.Popen[bytes],
        send: Iterable[bytes],
        timeout: float,
        *,
        close_input: bool = False,
        sink: Callable[[bytes], object] | None = None,
    ) -> CommandResult:
        """Write ``send`` to the process, and read until the command has ended with a status.

        With ``sink``, standard output goes there and not into the result.
        """
        assert process.stdin and process.stdout and process.stderr
        out = _Stream(self._token, sink or self.stdout.extend)
        err = _Stream(self._token, self.stderr.extend)
        chunks, unsent = iter(send), b""
        deadline = time.monotonic() + timeout
        os.set_blocking(process.stdin.fileno(), False)
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdin, selectors.EVENT_WRITE)
            selector.register(process.stdout, selectors.EVENT_READ, out)
            selector.register(process.stderr, selectors.EVENT_READ, err)
            while out.status is None or err.status is None:
                self._check(selector, err, deadline, timeout)
                for key, _ in selector.select(min(60, deadline - time.monotonic())):
                    if key.data:
                        key.data.feed(data := os.read(key.fd, _CHUNK))
                        if not data or key.data.status is not None:
                            selector.unregister(key.fileobj)
                        continue
                    try:
                        if unsent := unsent or next(chunks, b""):
                            unsent = unsent[os.write(key.fd, unsent) :]
                            continue
                    except BlockingIOError:
                        continue
                    except BrokenPipeError:
                        pass
                    selector.unregister(key.fileobj)
                    if close_input:
                        process.stdin.close()
        stdout, stderr = self.stdout.decode(errors="replace"), self.stderr.decode(errors="replace")
        return CommandResult(out.status, stdout, stderr)

    def _check(
        self, selector: selectors.BaseSelector, err: _Stream, deadline: float, timeout: float
    ) -> None:
        what = f"`{self._command:.80}`"
        if not any(key.data for key in selector.get_map().values()):
            said = (self.stderr + err.pending)[-500:].decode(errors="replace").strip()
            raise LinkLost(f"the link to the board ended during {what}{said and ': '}{said}")
        if time.monotonic() > deadline:
            raise BoardTimeout(f"the board did not finish {what} within {timeout:g} s")
        if len(self.stdout) + len(self.stderr) > MAX_OUTPUT:
            raise BoardError(f"{what} printed more than the limit of {MAX_OUTPUT // MIB} MiB")


def end_process(process: subprocess.Popen[bytes], grace: float = 0.5) -> None:
    """End a process from ``Link.spawn``: by closing its input, then by killing its group."""
    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
        with contextlib.suppress(OSError):
            pipe.close()
    wait_or_kill(process, grace)


def wait_or_kill(process: subprocess.Popen[bytes], grace: float) -> None:
    """Give a process ``grace`` seconds to end, then kill it and its group."""
    try:
        process.wait(grace)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            process.kill()
            process.wait(5)


def as_group_leader(words: Iterable[str]) -> str:
    """A shell command that runs ``words`` in a process group of their own, where it can.

    Dropbear leaves a command in the group of the connection, or even of the server. Whoever
    kills a group must therefore name it as ``-$$``, and never as ``0``.
    """
    # As the last command, setsid could itself lead a group, and would then fork and not wait.
    lead = 'command -v setsid >/dev/null || exec "$@"; setsid "$@"; exit'
    return f"set -- {shlex.join(words)}; {lead}"
