"""Models kept on the board between runs, named by their hash."""

from __future__ import annotations

import os
import stat
import zlib
from contextlib import suppress

_FALLBACKS = ("/tmp", "/var/tmp", "/dev/shm")


def _private_folder() -> str | None:
    """A folder that only this user can write to, in the first temporary folder that allows it."""
    for parent in (os.environ.get("TMPDIR"), *_FALLBACKS):
        if not parent:
            continue
        path = os.path.join(parent, f"pytest-npu-models-{os.geteuid()}")
        with suppress(OSError):
            with suppress(FileExistsError):
                os.mkdir(path, 0o700)
            found = os.lstat(path)
            ours = found.st_uid == os.geteuid() and not found.st_mode & 0o022
            if stat.S_ISDIR(found.st_mode) and ours and os.access(path, os.W_OK):
                return path
    return None


class BoardModelCache:
    """A folder of model files. If the disk is full or read-only, models are sent each time.

    Files are dated by the host's clock, because a board's may start from 1970 at every boot.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._folder = _private_folder() if limit else None

    def get(self, name: str, size: int, crc: int, now: float) -> bytes | None:
        if self._folder is None:
            return None
        path = os.path.join(self._folder, name)
        with suppress(OSError), open(path, "rb") as file:
            data = file.read(size + 1)
            # A power cut can leave a file of the right name and length with holes in it.
            if len(data) == size and zlib.crc32(data) == crc:
                os.utime(path, (now, now))
                return data
        return None

    def put(self, name: str, data: bytes, now: float) -> None:
        if self._folder is None or len(data) > self._limit:
            return
        partial = os.path.join(self._folder, f"{name}.{os.getpid()}.partial")
        try:
            if self._make_room(self._folder, len(data)):
                with open(partial, "wb") as file:
                    file.write(data)
                os.utime(partial, (now, now))
                os.replace(partial, os.path.join(self._folder, name))
        except OSError:
            with suppress(OSError):
                os.unlink(partial)

    def _make_room(self, folder: str, size: int) -> bool:
        """Drop the models unused for longest. The cache never takes over half the free space."""
        files = []
        for entry in os.scandir(folder):
            with suppress(FileNotFoundError):  # Another agent may share the folder.
                found = entry.stat()
                files.append((found.st_mtime, found.st_size, entry.path))
        used = sum(length for _, length, _ in files)
        disk = os.statvfs(folder)
        limit = min(self._limit, (used + disk.f_bavail * disk.f_frsize) // 2)
        if size > limit:
            return False
        for _, length, path in sorted(files):
            if used + size <= limit:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= length
        return True
