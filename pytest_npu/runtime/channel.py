"""Requests to the child that holds one model, and what it means when no reply comes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pytest_npu.agent import frames
from pytest_npu.agent.codec import MALFORMED, pack_value, unpack, unpack_value
from pytest_npu.agent.frames import WireError, frame
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost, RuntimeCrash, UsageError
from pytest_npu.findings import Finding, describe
from pytest_npu.runtime import replies
from pytest_npu.runtime.connection import Connection, last_lines
from pytest_npu.text import printable

T = TypeVar("T")

_CLOSE_SECONDS = 10
_KILL_SECONDS = 2


class DelegateError(BoardError):
    """The delegate's library could not be loaded, or would not make a delegate."""


class Closed(UsageError, BoardError):
    """An interpreter was used after ``close()``."""


#: All that a board can make the host raise.
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(ValueError, TypeError, RuntimeError, IndexError, KeyError, AttributeError),
        *(OverflowError, MemoryError, NotImplementedError, OSError, SystemError, DelegateError),
    )
}


def _remote_error(kinds: list[str], message: str) -> Exception:
    known = next((_ERRORS[kind] for kind in kinds if kind in _ERRORS), RuntimeError)
    return known(printable(message[:20_000]))


class Channel:
    """Replies come in the order of the requests."""

    def __init__(self, connection: Connection, model_name: str, restart: bytes = b"") -> None:
        self._connection = connection
        self._model_name = model_name
        self.number, self.mailbox = connection.open_channel(restart)
        #: Makes the error for every request from now on.
        self._ended: Callable[[], BoardError] | None = None
        weakref.finalize(self, connection.orphans.append, self.number).atexit = False

    @property
    def ended(self) -> bool:
        """Whether it is closed, and has said so."""
        return bool(self._ended)

    @property
    def closed(self) -> bool:
        return bool(self._ended or self._connection.lost) or self.mailbox.fate is not None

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
        """The next reply, passed through ``check``; or the error that it holds or amounts to."""
        __tracebackhide__ = True
        if self._ended:
            raise self._ended()
        mailbox = self.mailbox
        try:
            self._connection.wait(lambda: mailbox.replies or mailbox.fate is not None, timeout)
        except LinkLost as lost:
            raise self._end(LinkLost, str(lost)) from None
        except BaseException:
            # Ctrl-C or a test's time limit. The reply would be taken for that of the next request.
            self._end(BoardError, f"The model was unloaded: {doing} was interrupted.")
            raise
        if not mailbox.replies:
            raise self._timed_out(doing, timeout) if mailbox.fate is None else self._died(doing)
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
        fate = self.mailbox.fate or "exited"
        remedy = "Report it to the vendor of the runtime or delegate, with this model."
        if "SIGKILL" in fate:
            remedy = (
                "Look in the kernel log: SIGKILL is how Linux ends a process when memory is out."
            )
        finding = Finding("runtime-crash", "error", f"the model's process {fate}", remedy)
        return self._end(RuntimeCrash, f"The runtime {fate} during {doing}.", finding)

    def _timed_out(self, doing: str, timeout: float) -> BoardError:
        self._kill()
        finding = Finding(
            "npu-timeout",
            "error",
            "the runtime hung, though the board still answers",
            "If this model really needs so long, raise `timeouts` in the board's profile.",
            suspected=True,
        )
        return self._end(BoardTimeout, f"No answer after {timeout:g} s of {doing}.", finding)

    def _kill(self) -> None:
        """And wait a little, for its last output and for it to let go of the device."""
        self._connection.send(frame(frames.KILL, self.number))
        with suppress(LinkLost):
            self._connection.wait(lambda: self.mailbox.fate is not None, _KILL_SECONDS)

    def _end(self, kind: type[BoardError], headline: str, *findings: Finding) -> BoardError:
        rows = [("model", self._model_name), ("output", last_lines(self.mailbox.output.read()))]
        message = describe(headline, rows, findings)
        self._ended = lambda: kind(message, findings)
        self._connection.drop_channel(self.number)
        self.mailbox.replies.clear()
        return self._ended()

    def close(self) -> None:
        """Unload the model, in good order unless its process is busy."""
        if self._ended:
            return
        mailbox = self.mailbox
        try:
            if not mailbox.owed and mailbox.fate is None:
                self._connection.send(frame(frames.CLOSE, self.number))
                with suppress(LinkLost):
                    self._connection.wait(lambda: mailbox.fate is not None, _CLOSE_SECONDS)
                if mailbox.fate:
                    mailbox.print(f"\nWhile unloading, the runtime {mailbox.fate}.\n".encode())
            if mailbox.fate is None:
                self._kill()
        finally:
            message = printable(f"The interpreter of {self._model_name} is closed.")
            self._ended = lambda: Closed(message)
            self._connection.drop_channel(self.number)
