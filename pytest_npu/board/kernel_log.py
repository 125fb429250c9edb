"""The kernel's log, and which of its lines are new.

Lines are matched by their text. Time stamps may be off, and the board's clock may read 1970.
"""

from __future__ import annotations

from dataclasses import dataclass

from pytest_npu.board.link import Link

_READ = "read id < /proc/sys/kernel/random/boot_id; echo $id; dmesg"


@dataclass(frozen=True)
class Snapshot:
    """The kernel log at one moment."""

    boot_id: str
    #: ``None`` when this user may not read the log.
    lines: tuple[str, ...] | None

    def since(self, earlier: Snapshot) -> tuple[tuple[str, ...], bool]:
        """The lines after ``earlier``, and whether they are all that was logged since."""
        old, new = earlier.lines, self.lines
        if old is None or new is None:
            return (), False
        if self.boot_id != earlier.boot_id or not old:
            return new, True
        # The ring buffer drops old lines, and may cut the first one that it keeps.
        for skip in (0, 1):
            if kept := _overlap(old, new[skip:]):
                return new[skip + kept :], True
        return new, False


def _overlap(old: tuple[str, ...], new: tuple[str, ...]) -> int:
    """The length of the longest end of ``old`` that ``new`` starts with."""
    for size in range(min(len(old), len(new)), 0, -1):
        if new[size - 1] == old[-1] and new[0] == old[-size] and new[:size] == old[-size:]:
            return size
    return 0


class KernelLog:
    """Reads a board's ``dmesg``, as root if the user alone may not."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._root = False

    def snapshot(self, timeout: float = 30) -> Snapshot:
        result = self._link.run(_READ, timeout=timeout, root=self._root)
        if not result.ok and not self._root:
            self._root = True
            return self.snapshot(timeout)
        boot_id, _, text = result.stdout.partition("\n")
        return Snapshot(boot_id, tuple(text.splitlines()) if result.ok else None)

    def read(self) -> str | None:
        """The whole log, or ``None`` when it may not be read."""
        lines = self.snapshot().lines
        return None if lines is None else "".join(f"{line}\n" for line in lines)
