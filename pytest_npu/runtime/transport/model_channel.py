"""Requests to the child that holds one model, and what it means when no reply comes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from pytest_npu.agent import frames
from pytest_npu.agent.codec import MALFORMED, pack_value, unpack, unpack_value
from pytest_npu.agent.frames import WireError, frame
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost, RuntimeCrash, UsageError
from pytest_npu.findings import Finding, describe
from pytest_npu.runtime.transport import replies
from pytest_npu.runtime.transport.connection import Connection, last_lines
from pytest_npu.text import printable

T = TypeVar("T")

_CLOSE_SECONDS = 10
_KILL_SECONDS = 2


class DelegateError(BoardError):
    """The delegate's library could not be loaded, or would not make a delegate."""


class ModelClosed(UsageError, BoardError):
    """An interpreter was used after ``close()``."""


#: The only errors that a board can make the host raise, by their names on the board.
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(ValueError, TypeError, RuntimeError, IndexError, KeyError, AttributeError),
        *(OverflowError, MemoryError, NotImplementedError, OSError, SystemError),
    )
} | {"DelegateLoadError": DelegateError}


def _remote_error(kinds: list[str], message: str) -> Exception:
    known = next((_ERRORS[kind] for kind in kinds if kind in _ERRORS), RuntimeError)
    return known(printable(message[:20_000]))


@dataclass(frozen=True)
class ReplyTimeouts:
    """The seconds to wait for a reply."""

    call: float
    #: For whatever may compile: loading, allocating, the first inference.
    first: float


class ModelChannel:
    """Requests to one model's process. Replies come in the order of the requests."""

    def __init__(
        self, connection: Connection, model_name: str, timeouts: ReplyTimeouts, restart: bytes = b""
    ) -> None:
        self._connection, self.timeouts = connection, timeouts
        self._model_name = model_name
        self.number, self.mailbox = connection.open_channel(restart)
        #: Makes the error for every request from now on.
        self._ended: Callable[[], BoardError] | None = None
        weakref.finalize(self, connection.orphans.append, self.number).atexit = False

    @property
    def ended(self) -> bool:
        """Whether it was closed, or has already raised the error that ended it."""
        return bool(self._ended)

    @property
    def closed(self) -> bool:
        return bool(self._ended or self._connection.lost or self.mailbox.exited)

    def send(self, request: bytes) -> None:
        if not self._ended:
            self._connection.send(request, self.mailbox)

    def has_reply(self) -> bool:
        """Whether ``receive`` would not have to wait."""
        if not self.mailbox.replies:
            self._connection.check()
        return bool(self.mailbox.replies) or self.closed

    def call(
        self, verb: str, *arguments: Any, doing: str, timeout: float, check: Callable[[Any], T]
    ) -> T:
        __tracebackhide__ = True
        self.send(pack_value(self.number, verb, list(arguments)))
        return self.receive(doing, timeout, check)

    def receive(self, doing: str, timeout: float, check: Callable[[Any], T]) -> T:
        """Return the next reply, passed through ``check``. Raise if it is an error, or absent."""
        __tracebackhide__ = True
        if self._ended:
            raise self._ended()
        mailbox = self.mailbox
        try:
            self._connection.wait(lambda: mailbox.replies or mailbox.exited, timeout)
        except LinkLost as lost:
            raise self._end(LinkLost, str(lost)) from None
        except BaseException:
            # Ctrl-C or a test's time limit. The reply would be taken for that of the next request.
            self._end(BoardError, f"The model was unloaded: {doing} was interrupted.")
            raise
        if not mailbox.replies:
            raise self._died(doing) if mailbox.exited else self._timed_out(doing, timeout)
        try:
            head, arrays = unpack(mailbox.replies.popleft())
            if head == ["outputs"]:
                return check([[array if array.ndim else array[()] for array in arrays], None])
            verb, tree = head
            value = unpack_value(tree, arrays)
            if verb == "value":
                return check(value)
            error = _remote_error(*replies.error(value))
        except (WireError, *MALFORMED) as problem:
            raise self.reject(str(problem)[:300]) from None
        raise error

    def reject(self, reason: str) -> LinkLost:
        self.mailbox.replies.clear()
        return self._connection.reject(WireError(reason))

    def _died(self, doing: str) -> BoardError:
        exit_reason = self.mailbox.exit_reason or "exited"
        remedy = "Report it to the vendor of the runtime or delegate, with this model."
        if "SIGKILL" in exit_reason:
            remedy = (
                "Look in the kernel log: SIGKILL is how Linux ends a process when memory is out."
            )
        finding = Finding("runtime-crash", "error", f"the model's process {exit_reason}", remedy)
        return self._end(RuntimeCrash, f"The runtime {exit_reason} during {doing}.", finding)

    def _timed_out(self, doing: str, timeout: float) -> BoardError:
        self._stop(frames.KILL, _KILL_SECONDS)
        finding = Finding(
            "npu-timeout",
            "error",
            "the runtime hung, though the board still answers",
            "If this model really needs so long, raise `timeouts` in the board's profile.",
            suspected=True,
        )
        return self._end(BoardTimeout, f"No answer after {timeout:g} s of {doing}.", finding)

    def _stop(self, how: int, seconds: float) -> None:
        """Send ``CLOSE`` or ``KILL``, and wait for the process's last output and its exit.

        Until it has exited, it may still hold the NPU.
        """
        self._connection.send(frame(how, self.number))
        with suppress(LinkLost):
            self._connection.wait(lambda: self.mailbox.exited, seconds)

    def _end(self, kind: type[BoardError], headline: str, *findings: Finding) -> BoardError:
        rows = [("model", self._model_name), ("output", last_lines(self.mailbox.output.read()))]
        message = describe(headline, rows, findings)
        self._ended = lambda: kind(message, findings)
        self._connection.drop_channel(self.number)
        self.mailbox.replies.clear()
        return self._ended()

    def close(self) -> None:
        """Ask the model's process to unload and exit. Kill it if it is busy."""
        if self._ended:
            return
        mailbox = self.mailbox
        try:
            if not mailbox.unanswered and not mailbox.exited:
                self._stop(frames.CLOSE, _CLOSE_SECONDS)
                if reason := mailbox.exit_reason:
                    mailbox.print(f"\nWhile unloading, the runtime {reason}.\n".encode())
            if not mailbox.exited:
                self._stop(frames.KILL, _KILL_SECONDS)
        finally:
            message = printable(f"The interpreter of {self._model_name} is closed.")
            self._ended = lambda: ModelClosed(message)
            self._connection.drop_channel(self.number)
