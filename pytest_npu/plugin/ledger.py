"""A folder through which the processes of one xdist run tell each other about boards."""

from __future__ import annotations

import json
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from pytest_npu.files import write_atomically
from pytest_npu.plugin.scheduler import Kind, Refusal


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


class FolderLedger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._notes = Notes(folder)

    def aside(self, kind: str) -> Notes:
        return Notes(self.folder / f"aside-{quote(kind, safe='')}")

    def write_plan(self, plan: Sequence[tuple[Kind, str | None]]) -> None:
        self._notes["plan"] = json.dumps(plan)

    def plan(self) -> list[tuple[Kind, str | None]]:
        return [(kind, group) for kind, group in json.loads(self._notes["plan"])]

    def write_usage_error(self, message: str) -> None:
        self._notes["usage error"] = message

    def usage_error(self) -> str | None:
        return self._notes.get("usage error")

    def refuse(self, index: int, refusal: Refusal) -> None:
        self._notes[f"refused {index}"] = refusal

    def refusal(self, index: int) -> Refusal | None:
        note = self._notes.pop(f"refused {index}", None)
        return None if note is None else "busy" if note == "busy" else "gone"

    def give_up(self, kind: str) -> None:
        self._notes[f"given up {kind}"] = ""

    def is_given_up(self, kind: str) -> bool:
        return f"given up {kind}" in self._notes
