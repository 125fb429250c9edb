"""One stream to the agent, shared by a channel for each loaded model.

There is no background thread: whoever waits for a reply moves the bytes, in both directions.
Of several threads that wait, one polls, without the lock, and wakes the others when bytes arrive.
"""

from __future__ import annotations

import itertools
import os
import select
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pytest_npu.agent import frames
from pytest_npu.agent.frames import Outbox, Splitter, Transcript, WireError, frame
from pytest_npu.board.shell_framing import wait_or_kill
from pytest_npu.errors import LinkLost
from pytest_npu.findings import describe

#: How much of a model's output is kept: half from its start, half from its end.
MAX_OUTPUT = 1 << 20
_POLL_SECONDS = 0.05
_Events = list[tuple[int, int]]


def last_lines(data: bytes, count: int = 12) -> str:
    lines = data[-8192:].decode(errors="replace").splitlines()
    return "\n".join([line[:300] for line in lines if line.strip()][-count:])


class Mailbox:
    """What has arrived from one model's process, which is a child of the agent."""

    def __init__(self) -> None:
        self.replies: deque[bytes] = deque()
        #: How many requests await a reply. A reply that nobody asked for breaks the protocol.
        self.unanswered = 0
        self.output = Transcript(MAX_OUTPUT)
        self.new_output = Transcript(MAX_OUTPUT)
        self.exited = False
        #: How the child ended, in words. Empty for a clean exit.
        self.exit_reason = ""

    def print(self, data: bytes) -> None:
        self.output.add(data)
        self.new_output.add(data)


class Connection:
    """The pipes to the agent's process. It sorts what arrives into each channel's mailbox."""

    def __init__(self, process: subprocess.Popen[bytes], silence_timeout: float) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.process = process
        self.silence_timeout = silence_timeout
        #: Why the connection ended; ``None`` while it works.
        self.lost: str | None = None
        self.stderr = Transcript(1 << 16)
        self.bytes_written = 0
        #: Handles the bytes that arrive. Start-up replaces it until the agent has greeted.
        self.on_data: Callable[[bytes], None] = self.read_frames
        #: Garbage-collected channels, to be dropped later: a finaliser cannot safely send.
        self.orphans: deque[int] = deque()
        self._outbox = Outbox(process.stdin.fileno())
        self._stdout, self._stderr = process.stdout.fileno(), process.stderr.fileno()
        frames.widen(self._stdout)
        self._poll = select.poll()
        self._poll.register(self._stdout, select.POLLIN)
        self._poll.register(self._stderr, select.POLLIN)
        #: A pipe that wakes the polling thread when there is more to write.
        self._wakeup = os.pipe()
        os.set_blocking(self._wakeup[1], False)
        self._poll.register(self._wakeup[0], select.POLLIN)
        self._splitter = Splitter()
        self._mailboxes: dict[int, Mailbox] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        #: The one thread that may poll and read, while any waits.
        self._poller: int | None = None
        self._transferring = False
        #: When the board last sent anything, on any channel.
        self._heard = 0.0
        self._owner = os.getpid()

    def open_channel(self, restart: bytes = b"") -> tuple[int, Mailbox]:
        """Fork a child. With ``restart``, it runs a new Python as that JSON describes."""
        with self._lock:
            while self.orphans:
                self.drop_channel(self.orphans.popleft())
            number = next(self._numbers)
            mailbox = self._mailboxes[number] = Mailbox()
            self.send(frame(frames.SPAWN, number, restart))
            return number, mailbox

    def drop_channel(self, number: int) -> None:
        """Kill its child if that still lives, and ignore whatever more comes from it."""
        with self._lock:
            mailbox = self._mailboxes.pop(number, None)
            if mailbox and not mailbox.exited:
                self.send(frame(frames.KILL, number))

    def send(self, data: bytes, mailbox: Mailbox | None = None) -> None:
        """Queue bytes without waiting. With a mailbox, one reply is expected there."""
        with self._lock:
            if self._usable():
                self._transferring = True
                if mailbox:
                    mailbox.unanswered += 1
                self.bytes_written += len(data)
                if not self._outbox.send(data):
                    self._outbox.flush()
                    if self._poller:
                        with suppress(BlockingIOError):
                            os.write(self._wakeup[1], b"!")
                self._transferring = False

    def wait(self, ready: Callable[[], object], timeout: float) -> bool:
        """Whether ``ready()`` came true in time. Raises ``LinkLost``."""
        began, me = time.monotonic(), threading.get_ident()
        events: _Events | None = None
        try:
            while True:
                with self._lock:
                    if self._poller == me and events is not None and self._usable():
                        self._transfer(events)
                        self._lose_if_silent(began)
                        self._changed.notify_all()
                    if ready():
                        return True
                    if not self._usable():
                        raise self.error()
                    left = max(0, began + timeout - time.monotonic())
                    if not left and events is not None:
                        return False
                    self._poller = self._poller or me
                    if self._poller != me:
                        self._changed.wait(min(_POLL_SECONDS, left))
                        events = []
                        continue
                events = self._events(min(_POLL_SECONDS, left))
        finally:
            if self._poller == me:
                with self._lock:
                    self._poller = None
                    self._changed.notify_all()

    def _lose_if_silent(self, since: float) -> None:
        silence = time.monotonic() - max(self._heard, since)
        # The host itself may have been held up, so the pipe gets one more look.
        if silence > self.silence_timeout and not self._poll.poll(0):
            self._lose(f"the board has been silent for {self.silence_timeout:g} s")

    def check(self) -> bool:
        """Read what has arrived, without waiting. Return whether the connection still works."""
        with self._lock:
            for _ in range(64):
                if not self._usable() or self._poller or not self._transfer(self._events(0)):
                    break
            return not self.lost

    def error(self) -> LinkLost:
        said = last_lines(self.stderr.read())
        return LinkLost(describe(f"Lost the agent on the board: {self.lost}.", [("said", said)]))

    def reject(self, error: WireError) -> LinkLost:
        """Close the connection to a board that broke the protocol, and return the error."""
        with self._lock:
            self._lose(f"it sent what is not a valid reply ({error})")
        return self.error()

    def _usable(self) -> bool:
        if self._transferring:
            # Ctrl-C or an alarm interrupted a transfer, so bytes may be missing from the stream.
            self._lose("a transfer was interrupted")
        return not self.lost

    def _events(self, timeout: float) -> _Events:
        if not self._outbox.waiting:
            return self._poll.poll(timeout * 1000)
        self._poll.register(self._outbox.fd, select.POLLOUT)
        try:
            return self._poll.poll(timeout * 1000)
        finally:
            self._poll.unregister(self._outbox.fd)

    def _transfer(self, events: _Events) -> bool:
        self._transferring = True
        for fd, _ in events:
            if fd == self._outbox.fd:
                self._outbox.flush()
                continue
            data = os.read(fd, frames.READ_SIZE)
            if fd == self._wakeup[0]:
                continue
            if fd == self._stderr:
                self.stderr.add(data)
                if not data:
                    self._poll.unregister(fd)
            elif not data:
                self._lose("the connection ended", patience=1)
            else:
                self._heard = time.monotonic()
                try:
                    self.on_data(data)
                except WireError as error:
                    self.reject(error)
            if self.lost:
                break
        self._transferring = False
        return bool(events)

    def read_frames(self, data: bytes) -> None:
        for kind, number, whole in self._splitter.feed(data):
            if not frames.MESSAGE <= kind <= frames.BEAT:
                raise WireError(f"a frame is of the unknown kind {kind}")
            mailbox = self._mailboxes.get(number)
            if mailbox is None:
                continue
            if kind == frames.MESSAGE:
                if not mailbox.unanswered:
                    raise WireError("nothing was asked")
                mailbox.unanswered -= 1
                mailbox.replies.append(whole)
                if sum(map(len, mailbox.replies)) > 2 * frames.MAX_BODY:
                    raise WireError("its replies are larger than the model's outputs")
            elif kind == frames.OUTPUT:
                mailbox.print(whole[frames.HEADER.size :])
            elif kind == frames.EXIT:
                mailbox.exit_reason = whole[frames.HEADER.size :][:200].decode(errors="replace")
                mailbox.exited = True

    def close(self, patience: float = 3) -> None:
        with self._lock:
            self._lose("it was closed", patience)

    def _lose(self, reason: str, patience: float = 0.2) -> None:
        """Close the agent's input so that it exits. Kill it after ``patience`` seconds."""
        if self.lost or os.getpid() != self._owner:
            return
        self.lost = reason
        self._outbox.waiting.clear()
        self._changed.notify_all()
        for fd in self._wakeup:
            os.close(fd)
        process = self.process
        assert process.stdin and process.stdout and process.stderr
        with suppress(OSError):
            process.stdin.close()
        process.stdout.close()
        wait_or_kill(process, patience)
        os.set_blocking(self._stderr, False)
        with suppress(OSError):
            self.stderr.add(os.read(self._stderr, frames.READ_SIZE))
        process.stderr.close()
