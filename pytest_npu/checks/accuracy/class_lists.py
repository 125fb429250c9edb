"""Text files of classes: a number for each sample, ``NAME CLASS`` lines, or the classes' names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_npu.checks.accuracy.labels import line_error
from pytest_npu.checks.accuracy.names import normalized
from pytest_npu.errors import UsageError
from pytest_npu.files import MIB, read_text

#: A name, which may have spaces or quotes, then the last field of the line.
_ROW = re.compile(r"""["']?(.*?[^\s,;"'])["']?[\s,;]+["']?([^\s,;"']+)["']?[\s,;]*""")
_WHOLE = re.compile(r"([0-9]{1,18})(?:\.0*)?")
_NUMBERED = re.compile(r"([0-9]{1,6}):?\s+(.+)")
_MAX_LINE = 4096


@dataclass(frozen=True)
class ClassFile:
    """The lines of such a file that are not empty, by their numbers."""

    path: Path
    lines: dict[int, str]

    @classmethod
    def read(cls, path: Path) -> ClassFile:
        lines = enumerate(map(str.strip, read_text(path, "labels", 64 * MIB).split("\n")), 1)
        return cls(path, {number: line for number, line in lines if line.strip(",; \t")})

    def first_naming(self, files: Sequence[str]) -> int | None:
        """The number of the first line that gives a class to one of these files."""
        names = {normalized(name) for name in files}
        stems = {name.rpartition(".")[0] for name in names}
        for number, (name, last) in self._rows().items():
            name = normalized(name).replace("\\", "/").rpartition("/")[2]
            if name in names or (
                stems & {name, name.rpartition(".")[0]} and _WHOLE.fullmatch(last)
            ):
                return number
        return None

    def names_a_folder(self, files: Sequence[str]) -> bool:
        """Whether a line, its first word or the rest of it is a folder in one of these paths."""
        folders = {part for file in files for part in normalized(file).split("/")[:-1]}
        lines = map(normalized, self.lines.values())
        return any(folders & {line, *re.split(r"[\s,:]+", line, maxsplit=1)} for line in lines)

    def _rows(self) -> dict[int, tuple[str, str]]:
        """The lines that have a name and a last field."""
        lines = {n: " ".join(line.split("\t")) for n, line in self.lines.items()}
        found = {n: len(line) < _MAX_LINE and _ROW.fullmatch(line) for n, line in lines.items()}
        return {number: (match[1], match[2]) for number, match in found.items() if match}

    def by_position(self) -> list[int]:
        words = [(number, word) for number, line in self.lines.items() for word in line.split()]
        for number, word in words:
            if not word.isdecimal():
                raise line_error(
                    self.path,
                    number,
                    f"expected a class number, not {word!r:.40}. Lines of NAME CLASS must name the "
                    "input files, and names of classes the folders that those are in",
                )
        return [int(word) for _, word in words]

    def by_name(self, first: int) -> tuple[list[str], list[int]]:
        """The names and their classes. ``first`` is the first line that names an input.

        Lines above it that give no class are a heading.
        """
        rows, name2class = self._rows(), dict[str, int]()
        for number, line in self.lines.items():
            name, last = rows.get(number, ("", ""))
            if whole := _WHOLE.fullmatch(last):
                if name2class.setdefault(name, int(whole[1])) != int(whole[1]):
                    raise line_error(self.path, number, f"{name!r:.200} has another class above")
            elif number >= first and not line.startswith("#"):
                cause = f"expected a file's name and a class number, not {line!r:.80}"
                raise line_error(self.path, number, cause)
        return list(name2class), list(name2class.values())

    def class_names(self) -> list[str]:
        """A name on each line, in the model's order or after its number."""
        numbered = [match for line in self.lines.values() if (match := _NUMBERED.fullmatch(line))]
        number2name = {int(match[1]): match[2] for match in numbered}
        if len(number2name) == len(self.lines) > 0:
            return [number2name.get(n, str(n)) for n in range(max(number2name) + 1)]
        for place, number in enumerate(self.lines, 1):
            if place != number:
                cause = "it is empty, which leaves the numbers of the classes below it in doubt"
                raise line_error(self.path, place, cause)
        return list(self.lines.values())


def folder_classes(files: Sequence[str], names: Sequence[str], where: str) -> list[int | None]:
    """The class of each file, by the nearest folder around it that has a class's name.

    A folder may also have just the first word, as for ImageNet's ``n01440764 tench``.
    """
    whole: dict[str, list[int]] = {}
    first: dict[str, list[int]] = {}
    for number, name in enumerate(map(normalized, names)):
        whole.setdefault(name, []).append(number)
        first.setdefault(re.split(r"[\s,]", name)[0], []).append(number)
    name2numbers = first | whole
    found: list[int | None] = []
    for file in files:
        folder = next(
            (part for part in normalized(file).split("/")[-2::-1] if part in name2numbers), None
        )
        if folder is not None and len(numbers := name2numbers[folder]) > 1:
            raise UsageError(f"{where}: the folder {folder!r} fits classes {numbers}")
        found.append(None if folder is None else name2numbers[folder][0])
    return found
