"""Changing a few tables of a large file without packing it again.

Offsets in a flatbuffer only point forward, so new tables put in front of the old bytes can refer
to all that stays as it was. An edit then costs one copy of the file.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping, Sequence

import flatbuffers
import numpy as np

from pytest_npu.model.tflite.flatbuffer import File, Table

#: The old bytes keep whatever alignment they had, up to this.
_KEPT_ALIGNMENT = 64
#: For each kind of table, the ``struct`` code of each slot that holds a number and not an object.
MODEL = {0: "I"}
SUBGRAPH = {5: "I"}
SIGNATURE = {4: "I"}
TENSOR = {1: "B", 2: "I", 5: "B", 8: "B", 10: "I"}
OPERATOR = {0: "I", 3: "B", 6: "B", 11: "B", 13: "I"}


class Splice:
    """A new file that ends with an old one. An ``int`` here refers to an object in either.

    The builder counts back from the end of the new part, so the old objects have negative numbers.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self.root = data, File(data).root()
        self._builder = flatbuffers.Builder()
        self._builder.Prep(_KEPT_ALIGNMENT, 0)

    def old(self, table: Table) -> int:
        return -table.position

    def vector(self, data: bytes) -> int:
        self._builder.Prep(_KEPT_ALIGNMENT, len(data))
        return int(self._builder.CreateByteVector(data))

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

    def changed(
        self, old: Table, changes: Mapping[int, int | None], scalars: Mapping[int, str]
    ) -> int:
        """A copy of a table, with these slots changed; ``None`` leaves one out."""
        fields: dict[int, int | None] = {}
        for slot in sorted(set(old.slots()) - changes.keys()):
            if slot in scalars:
                fields[slot] = old.scalar(slot, scalars[slot])
            else:
                old.file.check(target := old.file.follow(old.field(slot)), 4)
                fields[slot] = -target
        kept = {slot: value for slot, value in {**fields, **changes}.items() if value is not None}
        # The file is little-endian, so a byte can be stored as a wider number.
        numbers = {slot: kept.pop(slot) for slot in scalars if slot in kept}
        return self.table(kept, numbers)

    def finish(self, root: int) -> bytes:
        self._builder.Finish(root, file_identifier=b"TFL3")
        front = self._builder.Output()
        # Unlike a bytearray, this gives its bytes up without copying them.
        file = io.BytesIO(b"".join([front, self._data]))
        # Data kept after the flatbuffer is found by its distance from the start of the file.
        stored = [(buffer, 1) for buffer in self.root.tables(4)]
        stored += [(op, 9) for graph in self.root.tables(2) for op in graph.tables(3)]
        for table, slot in stored:
            if (offset := table.scalar(slot, "Q")) > 1:
                file.seek(table.field(slot) + len(front))
                file.write(struct.pack("<Q", offset + len(front)))
        return file.getvalue()
