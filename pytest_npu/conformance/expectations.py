"""The file of expected outcomes: lines of ``BOARD CASE OUTCOME``, where CASE may be a pattern."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from pytest_npu.errors import UsageError
from pytest_npu.files import MIB, cache_dir, read_text, write_atomically
from pytest_npu.report.wording import CASE_OUTCOMES
from pytest_npu.text import printable, suggest

RIGHT, CPU, WRONG, CRASH, INCONCLUSIVE = "npu-right", "cpu", "npu-wrong", "crash", "inconclusive"
FAILURES = (WRONG, CRASH, INCONCLUSIVE)

VERSION = 1
MAX_BYTES = 16 * MIB
WHAT = "file of expected outcomes"
_NEW_FILE = ("# Expected outcomes of `pytest-npu conformance`: board, case, outcome.", "version 1")


@dataclass(frozen=True)
class Entry:
    """One line of the file: the outcome that a case is expected to have on a board."""

    #: Its number, from 1.
    line: int
    board: str
    case: str
    outcome: str

    @property
    def is_pattern(self) -> bool:
        return any(mark in self.case for mark in "*?[")


@dataclass(frozen=True)
class Expectations:
    """The whole file. Its ``lines`` are kept so that an update preserves comments."""

    path: Path
    lines: tuple[str, ...]
    entries: tuple[Entry, ...]

    @classmethod
    def load(cls, path: Path, *, missing_ok: bool = False) -> Expectations:
        text = "" if missing_ok and not path.exists() else read_text(path, WHAT, MAX_BYTES)
        if not text.strip():
            if missing_ok:
                return cls(path, _NEW_FILE, ())
            raise UsageError(printable(f"{WHAT} {path} is empty; --update-expected fills it"))
        lines = tuple(text.rstrip("\n").split("\n"))
        entries: dict[tuple[str, str], Entry] = {}
        for number, line in enumerate(lines, 1):
            try:
                if entry := _parse(number, line):
                    earlier = entries.setdefault((entry.board, entry.case), entry)
                    if earlier is not entry:
                        raise ValueError(f"line {earlier.line} already lists {entry.case}")
            except ValueError as error:
                raise UsageError(printable(f"{WHAT} {path}, line {number}: {error}")) from None
        return cls(path, lines, tuple(entries.values()))

    @cached_property
    def _exact(self) -> dict[tuple[str, str], Entry]:
        return {(entry.board, entry.case): entry for entry in self.entries if not entry.is_pattern}

    @cached_property
    def _patterns(self) -> list[Entry]:
        return [entry for entry in reversed(self.entries) if entry.is_pattern]

    def find(self, board: str, case: str) -> Entry | None:
        """The line that names this case, or else the last whose pattern fits it."""
        fitting = (e for e in self._patterns if e.board == board and fnmatchcase(case, e.case))
        return self._exact.get((board, case)) or next(fitting, None)

    def unused(self, ran: Iterable[tuple[str, str]]) -> list[Entry]:
        """The lines for these boards that matched no ``(board, case)`` that ran."""
        pairs = list(ran)
        boards, used = {board for board, _ in pairs}, {self.find(*pair) for pair in pairs}
        return [entry for entry in self.entries if entry.board in boards and entry not in used]


def update(path: Path, outcomes: Mapping[tuple[str, str], str]) -> int:
    """Make the file expect these outcomes by ``(board, case)``, and count the changed lines.

    Comments, patterns and the lines of other cases stay. The file is read afresh under a lock,
    since runs on several boards may share it.
    """
    with FileLock(cache_dir("locks") / "conformance.lock"):
        known = Expectations.load(path, missing_ok=True)
        lines, changes = list(known.lines), 0
        for (board, case), outcome in sorted(outcomes.items()):
            entry = known.find(board, case)
            if entry and entry.outcome == outcome:
                continue
            changes += 1
            if entry and not entry.is_pattern:
                text, mark, comment = lines[entry.line - 1].partition("#")
                before, _, after = text.rpartition(entry.outcome)
                lines[entry.line - 1] = f"{before}{outcome}{after}{mark}{comment}"
            else:
                lines.append(f"{board} {case} {outcome}")
        if changes:
            write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
    return changes


def _parse(number: int, line: str) -> Entry | None:
    if re.match(r"(<{7}|={7}|>{7}|\|{7})(\s|$)", line):
        raise ValueError("it has the marks of a merge conflict")
    words = line.partition("#")[0].strip().rsplit(maxsplit=2)
    if len(words) == 2 and words[0] == "version":
        if words[1] != str(VERSION):
            raise ValueError(f"this pytest-npu reads version {VERSION}, not {words[1][:20]}")
    elif len(words) == 3:
        if words[2] not in CASE_OUTCOMES:
            hint = suggest(words[2][:40], CASE_OUTCOMES) or f" Known: {', '.join(CASE_OUTCOMES)}."
            raise ValueError(f"unknown outcome {words[2][:40]!r}.{hint}")
        return Entry(number, *words)
    elif words:
        raise ValueError(f"expected BOARD CASE OUTCOME, not {line[:80]!r}")
    return None
