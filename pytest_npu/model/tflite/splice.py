"""Changing a few tables of a large file without packing it again.

Offsets in a flatbuffer only point forward, so new tables put in front of the old bytes can refer
to all that stays as it was. An edit then costs one copy of the file.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

import flatbuffers
import numpy as np

from pytest_npu.model.tflite.flatbuffer import File, Table

#: The old bytes keep whatever alignment they had, up to this.
_KEPT_ALIGNMENT = 64


class Splice:
    """A new file that ends with an old one. An ``int`` here refers to an object in either."""

    def __init__(self, data: bytes) -> None:
        self.root = File(data).root()
        self._builder = flatbuffers.Builder(len(data) + (1 << 16))
        self._builder.Prep(_KEPT_ALIGNMENT, len(data))
        # A vector's reference is that of its length, which takes the four bytes before the data.
        self._start: int = self._builder.CreateByteVector(data) - 4

    def old(self, table: Table) -> int:
        return self._start - table.position

    def text(self, text: str) -> int:
        return int(self._builder.CreateString(text))

    def numbers(self, values: Sequence[int]) -> int:
        return int(self._builder.CreateNumpyVector(np.array(values, np.int32)))

    def tables(self, tables: Sequence[int]) -> int:
        self._builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self._builder.PrependUOffsetTRelative(table)
        return int(self._builder.EndVector())

    def table(self, objects: Mapping[int, int], scalars: Mapping[int, int]) -> int:
        """A new table of these objects and 32-bit scalars, each by its slot."""
        self._builder.StartObject(max([*objects, *scalars]) + 1)
        for slot, target in objects.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, target, 0)
        for slot, value in scalars.items():
            self._builder.PrependUint32Slot(slot, value, None)
        return int(self._builder.EndObject())

    def changed(self, old: Table, changes: Mapping[int, int], scalars: Sequence[int]) -> int:
        """A copy of a table. Its fields are objects, but for the 32-bit ones in ``scalars``."""
        present = old.slots()
        objects = {
            slot: self._start - old.file.follow(old.field(slot))
            for slot in present
            if slot not in scalars
        }
        for target in objects.values():
            old.file.check(self._start - target, 4)
        kept = {slot: old.scalar(slot, "I") for slot in present if slot in scalars}
        return self.table({**objects, **changes}, kept)

    def finish(self, root: int) -> bytes:
        self._builder.Finish(root, file_identifier=b"TFL3")
        data = self._builder.Output()
        shift = len(data) - self._start
        # Data kept after the flatbuffer is found by its distance from the start of the file.
        stored = [(buffer, 1) for buffer in self.root.tables(4)]
        stored += [(op, 9) for graph in self.root.tables(2) for op in graph.tables(3)]
        for table, slot in stored:
            if (offset := table.scalar(slot, "Q")) > 1:
                struct.pack_into("<Q", data, table.field(slot) + shift, offset + shift)
        return bytes(data)
