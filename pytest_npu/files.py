"""Reading files that people wrote, and writing files that must never be half there."""

from __future__ import annotations

import os
import re
import secrets
from pathlib import Path

from pytest_npu.errors import UsageError

MIB = 1 << 20
#: How a file starts that Git LFS has not fetched, and what to call it.
LFS_MARK, LFS_POINTER = "version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"
#: A single NUL is padding, as in telnet's line ends or in UTF-16 without a byte order mark.
#: A run of them is kept, so that a file with a zeroed block stays an error.
_PADDING = re.compile(r"\0(?<!\0\0)(?!\0)")


def decode(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that a byte order mark announces, and unify the line ends.

    A byte that is not valid becomes U+FFFD. Nothing is guessed, since statistical detectors take
    some short serial logs for Chinese UTF-16.
    """
    import webencodings

    text = _PADDING.sub("", webencodings.decode(data, "utf-8")[0])
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, what: str, limit: int) -> bytes:
    """Read a file of at most ``limit`` bytes. ``what`` names it in the error."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            too_large = size > limit
            # A read reserves all that it asks for, and a pipe does not say its size.
            data = b"" if too_large else file.read((size or limit) + 1)
    except IsADirectoryError:
        raise UsageError(f"{what} {path} is a folder, not a file") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {what} {path}: {reason}") from None
    if too_large or len(data) > limit:
        raise UsageError(f"{what} {path} is larger than the limit of {limit // MIB} MiB")
    return data


def read_text(path: Path, what: str, limit: int) -> str:
    return decode(read_bytes(path, what, limit))


def write_atomically(path: Path, data: bytes) -> None:
    """Replace ``path`` in one step, so that a kill leaves the old file or the new one."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                os.fchmod(file.fileno(), path.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_dir(name: str) -> Path:
    """The host's cache folder for ``name``; ``PYTEST_NPU_CACHE`` moves all of them."""
    import platformdirs

    folder = Path(os.environ.get("PYTEST_NPU_CACHE") or platformdirs.user_cache_dir("pytest-npu"))
    try:
        (folder / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = f"{error.strerror}; set PYTEST_NPU_CACHE to a folder that can be written"
        raise OSError(error.errno, reason, error.filename) from None
    return folder / name
