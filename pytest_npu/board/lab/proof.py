"""Whether the running system is a given image.

The root file system's superblock and the kernel's version must both be found in the image. Two
reproducible builds can share both, so we also write a stamp file into the old root, and check
that the flash removed it. A new stamp then records the image, so that a later run can skip the
flash. A read-only root can hold no stamp, and is compared with the image byte for byte instead.
"""

from __future__ import annotations

import math
import secrets
import subprocess
from shlex import quote

from pytest_npu.board.lab.disk import HEAD, SECTOR, STAMP, filesystem, never_written
from pytest_npu.board.lab.image import Image
from pytest_npu.board.link import Link
from pytest_npu.board.shell_framing import end_process
from pytest_npu.errors import BoardTimeout

_STAMP_VERSION = 1
#: Where the real root is mounted; under an overlay or OSTree it is not at ``/``.
_ROOTS = ("/", "/sysroot", "/rom", "/media/rfs/ro", "/media/root-ro")
#: Changes when system software is added, removed or replaced. Python's own caches do not count.
_SYSTEM = (
    "stat -c %Z / >/dev/null && cd / && "
    "find bin boot lib opt sbin usr -xdev -name __pycache__ -prune -o ! -type d "
    "-exec stat -c '%n %s %Y %Z' {} + 2>/dev/null | sort | sha256sum"
)


class RunningSystem:
    """The system that a board runs now. ``own_check`` is the profile's ``lab.image_check``."""

    def __init__(self, link: Link, own_check: str | None) -> None:
        self._link, self._own_check = link, own_check
        # A later mount hides an earlier one at the same point.
        lines = link.run("cat /proc/self/mountinfo").stdout.splitlines()
        mounts = {fields[4]: fields for fields in map(str.split, lines) if "-" in fields[5:]}
        self._root_type = mounts["/"][mounts["/"].index("-") + 1] if "/" in mounts else "unknown"
        # Major number 0 is for file systems that have no block device.
        roots = (at for at in _ROOTS if at in mounts and not mounts[at][2].startswith("0:"))
        root = next(roots, None)
        self._device_number = mounts[root][2] if root else None
        self._stamp = quote(f"{(root or '').rstrip('/')}/{STAMP}")

    def provably_is(self, image: Image) -> bool:
        """Whether it was flashed with ``image``, and its software has not changed since."""
        stamp = self._read_stamp()
        return (
            image.digest in stamp
            and self.difference(image) is None
            and stamp == self._stamp_for(image)
        )

    def mark_as_old(self) -> str:
        """Leave a mark that only a flash of this very file system removes."""
        mark = f"{_STAMP_VERSION} replacing {secrets.token_hex(8)}"
        self._write_stamp(mark)
        return mark

    def record_flash(self, image: Image) -> bool:
        """Record a proven flash, if the root can be written."""
        stamp = self._stamp_for(image)
        return stamp is not None and self._write_stamp(stamp)

    def difference_after_flash(self, image: Image, mark: str | None) -> str | None:
        """``mark`` is from ``mark_as_old``, if the board was up before the flash."""
        stamp = self._read_stamp()
        if stamp and (stamp == mark or not image.contents.stamped):
            return "the board runs a system that was there before the flash"
        return self.difference(image)

    def difference(self, image: Image) -> str | None:
        """Say how this system differs from ``image``, or return ``None`` if it matches."""
        if self._own_check:
            result = self._link.run(self._own_check, root=True, timeout=300)
            said = (result.stdout + result.stderr).strip()[-300:]
            return None if result.ok else f"lab.image_check ended with {result.returncode}: {said}"
        if not self._device_number:
            return f"the root file system ({self._root_type}) is on no disk"
        device, head, complaint = self._root_head()
        if len(head) < HEAD:
            return f"the root device {device} cannot be read, which needs root: {complaint}"
        found = filesystem(head)
        if not found or found not in image.contents.filesystems:
            return (
                f"the root on {device} is {found or self._root_type}, and the image holds "
                f"{', '.join(image.contents.filesystems)}"
            )
        kernel = self._link.run("cat /proc/version").stdout.strip()
        if image.contents.kernels and kernel not in image.contents.kernels:
            return f"the kernel is '{kernel}', and the image holds '{image.contents.kernels[0]}'"
        if never_written(head) and not self._holds(device, image, found):
            return f"the read-only root on {device} has the image's superblock, but other contents"
        return None

    def _holds(self, device: str, image: Image, found: str) -> bool:
        start, size = image.contents.filesystems[found]
        # On a board with no clock, fsck corrects the times in ext4's first block.
        skipped = 4096 if found.startswith("ext4") else 0
        # Under dm-verity the device ends before its partition does.
        sectors = self._link.run(f"cat /sys/dev/block/{self._device_number}/size").stdout
        spans, wanted = image.written(start + skipped, start + min(size, int(sectors) * SECTOR))
        reads = []
        for first, last in spans:
            block = math.gcd(first - start, last - first, 1 << 20)
            reads.append(f"{block} {(first - start) // block} {(last - first) // block}\n")
        # The kernel changes its cached copy of a journal; but not every dd can read past the cache.
        for flag in ("iflag=direct", ""):
            copy = f"dd if={quote(device)} bs=$b skip=$s count=$n {flag} 2>/dev/null"
            script = f"while read b s n; do {copy}; done | sha256sum"
            if self._output(script, "".join(reads), 3600)[0].startswith(wanted.encode()):
                return True
        return False

    def _root_head(self) -> tuple[str, bytes, str]:
        uevent = f"/sys/dev/block/{self._device_number}/uevent"
        device = "/dev/" + self._link.run(f"sed -n s/^DEVNAME=//p {quote(uevent)}").stdout.strip()
        return device, *self._output(f"dd if={quote(device)} bs={HEAD} count=1", "", 60)

    def _output(self, command: str, feed: str, seconds: float) -> tuple[bytes, str]:
        # A login script may print first.
        mark = secrets.token_hex(8)
        process = self._link.spawn(f"printf {mark}; {command}", root=True)
        try:
            output, complaint = process.communicate(feed.encode(), seconds)
        except subprocess.TimeoutExpired:
            raise BoardTimeout(f"reading the root device did not end in {seconds} s") from None
        finally:
            end_process(process)
        return output.partition(mark.encode())[2], complaint.decode(errors="replace").strip()

    def _stamp_for(self, image: Image) -> str | None:
        system = self._link.run(_SYSTEM, root=True, timeout=600)
        return f"{_STAMP_VERSION} {image.digest} {system.stdout[:64]}" if system.ok else None

    def _read_stamp(self) -> str:
        return self._link.run(f"cat {self._stamp}", root=True).stdout.strip()

    def _write_stamp(self, text: str) -> bool:
        # The power may be cut right after.
        command = f"echo {quote(text)} > {self._stamp} && sync"
        return self._link.run(command, root=True, timeout=300).ok
