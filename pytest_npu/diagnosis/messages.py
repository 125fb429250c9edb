"""The message language of :mod:`pytest_npu.stacks.rules`, compiled to search in linear time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, cached_property

FIELD = re.compile(r"\{(\w+)\}")
_TOKEN = re.compile(r"(\*|#|\{\w+\}|^\^|\$$)")
_WORD = r"[^\s'\"`]"
_FIXED = {"#": r"(?<!\d)[-+]?+(?:0x[0-9a-f]{1,32}+|\d{1,32}+)", "^": "^", "$": "$"}


def fold(text: str) -> str:
    """Lower the case, and keep every character at its index."""
    return text.replace("\u0130", "I").lower()


class Message:
    """One message of a rule. It searches text that is folded, with single spaces."""

    def __init__(self, source: str) -> None:
        # Literals stand at the even indices, tokens at the odd ones.
        self._parts = _TOKEN.split(" ".join(source.split()))
        #: Text that every match contains. Most messages are ruled out by it, and never compiled.
        self.anchor = fold(max(self._parts[::2], key=len)).strip()

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        # A wildcard and what follows it form an atomic group, so the search cannot backtrack.
        groups = [""]
        for index, part in enumerate(self._parts):
            if index % 2 == 0:
                # A space matches a line end too: terminals and mail programs wrap lines.
                groups[-1] += r"[ \n]".join(map(re.escape, fold(part).split(" ")))
            elif part in _FIXED:
                groups[-1] += _FIXED[part]
            elif part == "*":
                groups.append(".{0,160}?")
            else:
                start = "" if any(self._parts[:index]) else r"(?<![^\s'\"`(])"
                lazy = "?" if any(self._parts[index + 1 :]) else ""
                groups.append(f"{start}(?P<{part[1:-1]}>{_WORD}{{1,255}}{lazy})")
        return re.compile(groups[0] + "".join(f"(?>{group})" for group in groups[1:]), re.M)

    def finditer(self, folded: str) -> Iterator[re.Match[str]]:
        return self._pattern.finditer(folded)


@cache
def message(source: str) -> Message:
    return Message(source)
