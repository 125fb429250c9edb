"""Frames: how bytes are cut into messages, at both ends of the wire."""

from __future__ import annotations

import fcntl
import os
import struct
from collections import deque
from contextlib import suppress

#: A mark, the kind, the channel (one for each loaded model) and the length of the body.
HEADER = struct.Struct("<3sBII")
MARK = b"\xf5NP"
MAX_BODY = 256 << 20
READ_SIZE = 1 << 16
BEAT_SECONDS = 1.0

#: The kinds of frame. The first three go to the board, the last three come from it.
SPAWN, CLOSE, KILL, MESSAGE, OUTPUT, EXIT, BEAT = range(7)


class WireError(Exception):
    """The other end sent what this protocol does not allow."""


def frame(kind: int, channel: int, body: bytes = b"") -> bytes:
    return HEADER.pack(MARK, kind, channel, len(body)) + body


class Splitter:
    """Cuts a stream into frames. It holds only what has arrived, whatever a header promises."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._lacking = 0
        self._last = (-1, b"", 0, 0)

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """The kind, the channel and all the bytes of each frame that ``data`` completes."""
        if self._parts:
            self._parts.append(data)
            self._lacking -= len(data)
            if self._lacking > 0:
                return []
            data, self._parts = b"".join(self._parts), []
        size, header, kind, channel = self._last
        if len(data) == size and data.startswith(header):  # Usually it repeats the last header.
            return [(kind, channel, data)]
        frames = []
        start, size = 0, len(data)
        while start < size:
            end = start + HEADER.size
            if end <= size:
                mark, kind, channel, length = HEADER.unpack_from(data, start)
                if mark != MARK:
                    raise WireError(f"{data[start : start + 60]!r} is not the start of a frame")
                if length > MAX_BODY:
                    raise WireError(
                        f"a frame of {length} bytes is over the limit of {MAX_BODY >> 20} MiB"
                    )
                end += length
            if end > size:
                self._parts, self._lacking = [data[start:]], end - size
                break
            frames.append((kind, channel, data[start:end]))
            self._last = (end - start, data[start : start + HEADER.size], kind, channel)
            start = end
        return frames


class Outbox:
    """Writes to a pipe without ever waiting for its reader."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.waiting: deque[memoryview] = deque()
        os.set_blocking(fd, False)
        widen(fd)

    def send(self, data: bytes) -> bool:
        """Return whether all was written at once. The rest is left for ``flush``."""
        written = 0
        if not self.waiting:
            try:
                written = os.write(self.fd, data)
            except (BlockingIOError, ConnectionError):
                written = 0
            if written == len(data):
                return True
        self.waiting.append(memoryview(data)[written:])
        return False

    def flush(self) -> None:
        """Write as much of ``waiting`` as fits. With no reader left it is dropped."""
        waiting = self.waiting
        try:
            while waiting:
                written = os.write(self.fd, waiting[0])
                if written < len(waiting[0]):
                    waiting[0] = waiting[0][written:]
                    return
                waiting.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            waiting.clear()


def widen(fd: int) -> None:
    """Let a pipe hold a few images, so that its reader does not wait for its writer's turn."""
    set_pipe_size = 1031  # Linux's F_SETPIPE_SZ, which Python names only from 3.10.
    with suppress(OSError):
        fcntl.fcntl(fd, set_pipe_size, 1 << 19)


def write_all(fd: int, data: bytes) -> None:
    done = os.write(fd, data)
    while done < len(data):
        done += os.write(fd, memoryview(data)[done:])


class Transcript:
    """The start and the end of a stream of text, however long it grows."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        # Trimming only at twice the limit keeps its cost in proportion to the input.
        if len(self._kept) > 4 * self._half:
            self._trim()

    def _trim(self) -> None:
        excess = len(self._kept) - 2 * self._half
        if excess > 0:
            del self._kept[self._half : self._half + excess]
            self._dropped += excess

    def read(self) -> bytes:
        self._trim()
        gap = b"\n[%d bytes left out]\n" % self._dropped if self._dropped else b""
        return bytes(self._kept[: self._half] + gap + self._kept[self._half :])

    def take(self) -> bytes:
        """Return the text and clear it."""
        data = self.read()
        self._kept.clear()
        self._dropped = 0
        return data

    def __bool__(self) -> bool:
        return bool(self._kept)
