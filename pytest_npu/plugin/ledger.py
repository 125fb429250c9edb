"""A folder through which the processes of one xdist run tell each other about boards."""

from __future__ import annotations

import json
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from pytest_npu.files import write_atomically

#: The kind of board that a test needs, or ``None`` if it needs none.
KindName = str | None
#: Why a worker handed a test back: every board is in use, or none works.
Refusal = Literal["busy", "gone"]


class Notes(MutableMapping[str, str]):
    """A mapping with a file for each key, so that processes need no lock to share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, key: str) -> Path:
        return self._folder / f"_{quote(key, safe='')}"

    def __getitem__(self, key: str) -> str:
        try:
            return self._file(key).read_bytes().decode()
        except FileNotFoundError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, text: str) -> None:
        write_atomically(self._file(key), text.encode(errors="replace"))

    def __delitem__(self, key: str) -> None:
        self._file(key).unlink()

    def __iter__(self) -> Iterator[str]:
        return (unquote(file.name[1:]) for file in sorted(self._folder.glob("_*")))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Ledger:
    """What the workers and the scheduler tell each other, besides xdist's own messages."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes = Notes(folder)

    def aside(self, kind: str) -> Notes:
        """The boards of this kind that the run has stopped using, each with the reason."""
        return Notes(self.folder / f"aside-{quote(kind, safe='')}")

    def write_plan(self, plan: Sequence[tuple[KindName, str | None]]) -> None:
        self.notes["plan"] = json.dumps(plan)

    def plan(self) -> list[tuple[KindName, str | None]]:
        """For each test, its kind of board and the group that must stay on one worker."""
        return [(kind, group) for kind, group in json.loads(self.notes["plan"])]

    def refuse(self, index: int, refusal: Refusal) -> None:
        self.notes[f"refused {index}"] = refusal

    def refusal(self, index: int) -> Refusal | None:
        """Why the test that just ended was handed back, if it was."""
        note = self.notes.pop(f"refused {index}", None)
        return None if note is None else "busy" if note == "busy" else "gone"

    def give_up(self, kind: str) -> None:
        """No worker can get this kind, so its tests must now be run and end as errors."""
        self.notes[f"given up {kind}"] = ""

    def is_given_up(self, kind: str) -> bool:
        return f"given up {kind}" in self.notes
