"""Errors that no rule knows. They are reported, so that such a log does not look healthy."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_npu.diagnosis.ranking import EVIDENCE_LINES
from pytest_npu.diagnosis.transcript import Origin, Run
from pytest_npu.findings import Finding, Severity
from pytest_npu.stacks import common
from pytest_npu.stacks.common.remedies import DOCTOR

#: The marks on text that a rule has matched: a rule of severity error, or any other.
FAILURE, EXCUSED = 2, 1

# How loggers and interpreters mark an error: at the start of a line, and behind a prefix.
_EXCEPTION = re.compile(r"(?:Error|Exception)(?<=[a-zA-Z]{6}):")
_LEVEL = re.compile(
    r"(?i:(?:error|fatal(?: error)?|critical|panic) ?[:!]|\[ ?(?:error|fatal|err|e) ?\])"
    r"|ERROR\b|FATAL\b|[EF] ?[:\[]|[EF]\d{4,8} |[EF] [\w/.]{1,200}:\d|E/\w"
    r"|Traceback \(most recent call|[\w.]{0,60}(?:Error|Exception)(?::|$)"
)
_INNER_LEVEL = re.compile(r"(?<![\w=-])(?:ERROR|FATAL)\b(?! ?[:=] ?0\b)|(?<= )E \[|Error: ")
_LEADER = re.compile(r"(?:(?:error|warning|info|[ew]) ?(?::|\[[^\]]{0,160}\]) ?){0,2}")
# Words that suggest an error, except within a name, option or path, or as in "errors: 0".
_TROUBLE = re.compile(
    r"(?<![\w/=-])(?=[acdefhimnrtu])(?<!no )(?<!\b0 )(?<!without )"
    r"(?:errors?|fail(?:s|ed|ures?)?|fatal|faults?|cannot|can't|could not|couldn't|unable to"
    r"|timed out|invalid|denied|abort(?:ed|ing)?|crashed|exception|corrupt(?:ed)?|mismatch|hung"
    r"|hangs?|not (?:found|responding)|no such (?:file|device)|refused|rejected"
    r"|timeout(?=[ .]*$|[,!]| (?:waiting|while|on|in|after|occurred)\b))"
    r"(?![\w/-]|\.\w| ?[:=] ?(?:0(?![\dx])|none\b)| ?[:=]? ?\d+\.\d)"
)
# What a person typed, and Python's words between two tracebacks.
_NOT_OUTPUT = re.compile(
    r"[\w-]{1,32}@[\w.-]{1,64}:\S{0,200}[#$] .{0,160}$|\$ .{0,160}$"
    r"|During handling of the above|The above exception was"
)
_MEANINGS: dict[Severity, tuple[str, str]] = {
    "error": ("an error that no rule knows", f"read the whole log around these lines; {DOCTOR}"),
    "warning": ("lines that look like trouble, and that no rule knows", ""),
    "note": ("other parts of the system report trouble; nothing ties it to the NPU", ""),
}


def unrecognised(run: Run, claimed: bytearray, topics: re.Pattern[str]) -> Iterator[Finding]:
    """Errors in the text that no rule has ``claimed``. ``topics`` matches words for the NPU."""
    quotes: dict[Severity, list[str]] = {severity: [] for severity in _MEANINGS}
    raised = _EXCEPTION.search(run.text) is not None
    end = -1
    for line, origin in run.lines.items():
        start, end = end + 1, end + 1 + len(line)
        marks, folded = claimed[start:end], run.folded[start:end]
        if FAILURE in marks or (raised and line == "Traceback (most recent call last):"):
            continue
        if EXCUSED in marks:
            # A harmless message and its log level are blanked. The rest of the line is checked.
            if leader := _LEADER.fullmatch(folded, 0, marks.index(EXCUSED)):
                marks[: leader.end()] = bytes([EXCUSED]) * leader.end()
            line, folded = _blank(line, marks), _blank(folded, marks)
        level = _LEVEL.match(line) or (origin is Origin.PROGRAM and _INNER_LEVEL.search(line))
        sign = level or _TROUBLE.search(folded)
        if not sign or (not level and _NOT_OUTPUT.match(line)):
            continue
        severity: Severity = "warning" if origin is Origin.PROGRAM else "note"
        if topics.search(run.folded, start, end):
            severity = "warning" if folded.startswith(common.ADVICE_LEVELS) else "error"
        if level and origin is not Origin.LOADER:
            severity = "error"
        if len(quotes[severity]) < EVIDENCE_LINES:
            quotes[severity].append(run.quote(start + sign.start(), start + sign.end()))
    for severity, lines in quotes.items():
        if lines:
            yield Finding("unrecognised", severity, *_MEANINGS[severity], "\n".join(lines))


def _blank(line: str, marks: bytearray) -> str:
    return "".join(" " if mark else char for char, mark in zip(line, marks, strict=True))
