"""Flatbuffer tables, read with bounds and a budget.

The generated accessors check nothing: a negative offset wraps around, and a small file whose
offsets all point at one long vector expands without limit. They are also several times slower.
"""

from __future__ import annotations

import struct
from typing import Any

#: The limit of the runtime's own verifier; a graph of 7,000 operators has about 60,000.
MAX_TABLES = 1_000_000
#: Numbers in shapes, scales and index lists; a large per-channel model has under a million.
MAX_NUMBERS = 16_000_000

_SCALARS = {code: struct.Struct(f"<{code}") for code in "bBHiIQ"}


class Damaged(Exception):
    """The file breaks the format. The text says how."""

    verdict = "is truncated or damaged"


class Refused(Damaged):
    """The file may be sound, but is beyond what this package takes."""

    verdict = "cannot be used"


class File:
    """The bytes of a flatbuffer, and how much more may be taken out of them."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.view = memoryview(data)
        self._tables = MAX_TABLES
        self._numbers = MAX_NUMBERS
        # Writers may share a string or a shape between tables, but not on this scale.
        self._bytes = 4 * len(data) + (1 << 20)

    def root(self) -> Table:
        return Table(self, self.follow(0))

    def spend(self, *, size: int = 0, numbers: int = 0, tables: int = 0) -> None:
        self._bytes -= size + 4 * tables
        self._numbers -= numbers
        self._tables -= tables
        if self._tables < 0:
            raise Refused(f"it has more than the limit of {MAX_TABLES:,} tables")
        if self._numbers < 0:
            raise Refused(f"its graph has more than the limit of {MAX_NUMBERS:,} numbers")
        if self._bytes < 0:
            raise Damaged("its tables point at the same bytes over and over")

    def check(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.data):
            raise Damaged(f"it refers to byte {start + size:,} but has {len(self.data):,} bytes")

    def scalar(self, code: str, position: int) -> int:
        layout = _SCALARS[code]
        self.check(position, layout.size)
        value: int = layout.unpack_from(self.data, position)[0]
        return value

    def follow(self, position: int) -> int:
        return position + self.scalar("I", position)


class Table:
    """One table. A ``slot`` is a field's position in the schema, from 0."""

    __slots__ = ("_offsets", "file", "position")

    def __init__(self, file: File, position: int) -> None:
        self.file = file
        self.position = position
        vtable = position - file.scalar("i", position)
        size = file.scalar("H", vtable)
        file.check(vtable, size)
        if size < 4 or size % 2:
            raise Damaged(f"the table at byte {position:,} has no layout")
        slots = min((size - 4) // 2, 32)
        self._offsets: tuple[int, ...] = struct.unpack_from(f"<{slots}H", file.data, vtable + 4)

    def slots(self) -> list[int]:
        """The slots that the table fills."""
        return [slot for slot, offset in enumerate(self._offsets) if offset]

    def field(self, slot: int) -> int:
        """Where in the file a field is, or 0 if the table leaves it out."""
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return offset and self.position + offset

    def _vector(self, slot: int, item_size: int) -> tuple[int, int]:
        field = self.field(slot)
        if not field:
            return 0, 0
        start = self.file.follow(field)
        length = self.file.scalar("I", start)
        self.file.check(start + 4, length * item_size)
        return start + 4, length

    def scalar(self, slot: int, code: str) -> int:
        field = self.field(slot)
        return field and self.file.scalar(code, field)

    def table(self, slot: int) -> Table | None:
        field = self.field(slot)
        if not field:
            return None
        self.file.spend(tables=1)
        return Table(self.file, self.file.follow(field))

    def tables(self, slot: int) -> list[Table]:
        start, length = self._vector(slot, 4)
        self.file.spend(tables=length)
        return [Table(self.file, self.file.follow(start + 4 * n)) for n in range(length)]

    def numbers(self, slot: int, code: str = "i") -> tuple[Any, ...]:
        item_size = struct.calcsize(code)
        start, length = self._vector(slot, item_size)
        self.file.spend(size=length * item_size, numbers=length)
        return struct.unpack_from(f"<{length}{code}", self.file.data, start) if length else ()

    def view(self, slot: int) -> memoryview:
        start, length = self._vector(slot, 1)
        return self.file.view[start : start + length]

    def text(self, slot: int) -> str:
        view = self.view(slot)
        self.file.spend(size=len(view))
        return str(view, "utf-8", "replace")
