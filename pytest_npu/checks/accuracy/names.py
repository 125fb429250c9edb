"""Pairing files with the labels that name them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import pairwise

from pytest_npu.errors import UsageError


def normalized(name: str) -> str:
    """macOS stores an accented letter as two characters, and spreadsheets have other spaces."""
    return unicodedata.normalize("NFKC", name)


class NameIndex:
    """Names as label files give them: with or without folders and a suffix, with either slash."""

    def __init__(self, names: Sequence[str], suffixes: Collection[str], where: str) -> None:
        self._names, self._suffixes, self._where = names, suffixes, where
        self._stem2entries: dict[str, list[tuple[int, list[str], str]]] = {}
        for position, name in enumerate(names):
            parts, suffix = self._split(name)
            self._stem2entries.setdefault(parts[-1], []).append((position, parts, suffix))

    def pair(self, files: Sequence[str]) -> list[int | None]:
        """For each file, the position of its name. A name that could mean two files is an error."""
        found = [self._find(file) for file in files]
        position2file: dict[int, str] = {}
        for file, position in zip(files, found, strict=True):
            if position is not None and position2file.setdefault(position, file) != file:
                raise UsageError(
                    f"{self._where}: {self._names[position]!r} fits both "
                    f"{position2file[position]!r} and {file!r}"
                )
        return found

    def _find(self, file: str) -> int | None:
        ours, our_suffix = self._split(file)
        ranked = []
        for position, parts, suffix in self._stem2entries.get(ours[-1], ()):
            shared = min(len(parts), len(ours))
            if parts[-shared:] == ours[-shared:]:
                ranked.append(((shared, parts == ours, suffix == our_suffix), position))
        ranked.sort(reverse=True)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            first, second = (self._names[position] for _, position in ranked[1::-1])
            raise UsageError(f"{self._where}: both {first!r} and {second!r} name the file {file!r}")
        return ranked[0][1] if ranked else None

    def _split(self, name: str) -> tuple[list[str], str]:
        parts = re.split(r"[/\\]+", normalized(name))
        *folders, last = [part for part in parts if part not in ("", ".")] or [""]
        stem, dot, suffix = last.rpartition(".")
        known = (dot + suffix).lower() in self._suffixes
        return [*folders, stem if known else last], suffix.lower() if known else ""


def out_of_numeric_order(names: Sequence[str]) -> tuple[str, str] | None:
    """Two neighbours such as ``img19`` and ``img2``, if the names are sorted as text."""

    def numeric(name: str) -> list[list[str | int]]:
        pieces = (re.split(r"([0-9]+)", part) for part in name.split("/"))
        return [[int(x) if n % 2 else x for n, x in enumerate(piece)] for piece in pieces]

    def without_numbers(name: str) -> str:
        return re.sub(r"[0-9]+", "0", name)

    if list(names) not in (sorted(names), sorted(names, key=lambda name: name.split("/"))):
        return None
    wrong = [(a, b) for a, b in pairwise(names) if numeric(a) > numeric(b)]
    return min(wrong, key=lambda pair: len(set(map(without_numbers, pair))), default=None)
