"""The board's programs that need the kernel: ``tee``, and the keeper that stays behind it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import select
import shutil
import sys
import time

from .kernel import DEVICE_LOCK, Kernel, end_processes
from .remoteproc import SimRemoteproc, refusal

_TICK = 0.1
_REMOTEPROC = re.compile(r"/sys/(class|kernel/debug)/remoteproc/remoteproc(\d+)/(\w+)")


def store(kernel: Kernel, path: str, text: str) -> None:
    """A write to one of the kernel's files."""
    if not kernel.exists(path):
        raise refusal(errno.EACCES if kernel.exists(os.path.dirname(path)) else errno.ENOENT)
    match = _REMOTEPROC.fullmatch(path)
    if path == "/dev/kmsg":
        kernel.log(*re.sub(r"^<\d+>", "", text).splitlines())
    elif path == "/proc/sysrq-trigger":
        if text.startswith("c"):
            reason = "Kernel panic - not syncing: sysrq triggered crash"
            kernel.panic("sysrq: Trigger a crash", reason)
        elif text.startswith(("b", "o")):
            kernel.halt()
    elif match:
        processor = SimRemoteproc(kernel, int(match[2]))
        with kernel.locked("remoteproc"):
            if match[3] != "crash":
                processor.store(match[3], text)
            elif text.strip().isdecimal():
                processor.crash(int(text))
            else:
                raise refusal(errno.EINVAL)
    elif os.stat(kernel.root + path).st_mode & 0o200 and os.path.isfile(kernel.root + path):
        kernel.write(path, f"{text.strip()}\n")
    else:
        raise refusal(errno.EACCES)


def tee(root: str, *words: str) -> int:
    kernel, data, status = Kernel(root), sys.stdin.buffer.read(), 0
    sys.stdout.buffer.write(data)
    for word in words:
        if word.startswith("-"):
            continue
        path = os.path.abspath(word)
        try:
            if path.startswith((f"{root}/sys/", f"{root}/proc/", f"{root}/dev/kmsg")):
                if data:
                    store(kernel, path[len(root) :], data.decode(errors="replace"))
            else:
                with open(path, "ab" if "-a" in words else "wb") as file:
                    file.write(data)
        except OSError as error:
            print(f"tee: {word}: {error.strerror}", file=sys.stderr)
            status = 1
    return status


def halt(root: str) -> int:
    Kernel(root).panic("reboot: System halted")
    return 0


def keep(root: str) -> int:
    """Run the kernel's timer until the host is gone, however it ended; then clear up."""
    idle_since = time.time()
    while not select.select([0], [], [], _TICK)[0]:
        # The board may be off, or be going off.
        with contextlib.suppress(OSError, ValueError):
            idle_since = _suspend_when_idle(root, idle_since)
    remove(root)
    return 0


def _suspend_when_idle(root: str, idle_since: float) -> float:
    """Neutron's driver stops its processor a while after the last user has gone."""
    with open(root + DEVICE_LOCK, "rb") as device:
        try:
            fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return time.time()
        idle_since = max(idle_since, os.fstat(device.fileno()).st_mtime)
        kernel = Kernel(root)
        delay = kernel.spec["suspend_delay"]
        if delay and time.time() - idle_since >= delay:
            with kernel.locked("remoteproc"):
                SimRemoteproc(kernel, 0).shut_down()
    return idle_since


def remove(root: str) -> None:
    end_processes(root)
    shutil.rmtree(root, ignore_errors=True)


def main() -> None:
    name, *words = sys.argv[1:]
    sys.exit(tee(*words) if name == "tee" else {"halt": halt, "keep": keep}[name](*words))
