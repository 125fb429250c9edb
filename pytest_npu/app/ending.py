"""How a program failed, by its exit status or by an exception that it did not catch."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from pytest_npu.errors import BoardError
from pytest_npu.findings import Finding

_STATUS_HINTS = {
    126: "Check that the program is executable, and built for the board.",
    127: "Name a program from `files` as ./NAME, and check that the board has its libraries.",
}
_TRACEBACK = re.compile(
    r'Traceback \(most recent call last\):\r?\n  File ".*", line \d+, in (?P<frame>\S+)\r?\n'
    r"(?: .*\n)*+(?P<exception>.+)"
)
#: A traceback starts at the frame that caught it. These are the outermost frames of a script, of
#: ``python -m``, of a thread and of a child process.
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap_inner", "_bootstrap")
#: The words of libstdc++ and of libc++.
_TERMINATE = re.compile(
    r"(?:terminate called (?:after throwing|without an active)"
    r"|terminating (?:with|due to) uncaught).*(?:\n +what\(\):.*)?"
)


def uncaught_exception(output: str) -> str:
    """The lines that name the first exception that nothing caught, or nothing."""
    for match in _TRACEBACK.finditer(output):
        # SIGINT is a usual way to stop a script.
        if match["frame"] in _OUTERMOST and match["exception"].strip() != "KeyboardInterrupt":
            return match["exception"].strip()[:300]
    return found[0][:600] if (found := _TERMINATE.search(output)) else ""


def failure(headline: str, status: int, exception: str) -> BoardError:
    """The error for a program that has ended. ``headline`` may be empty."""
    how = f"ended with status {status}"
    if status - 128 in list(signal.Signals):
        how += f" ({signal.Signals(status - 128).name})"
    cause = f"the command {how}"
    remedy = _STATUS_HINTS.get(status, "See its output. check=False allows any status.")
    if exception and not status:
        how = "did not catch an exception"
        cause = "its output has an uncaught exception, though the command's status does not show it"
        remedy = "See its output. A pipe or a thread can hide a crash. check=False allows this."
    finding = Finding("program-failed", "error", cause, remedy, exception)
    return BoardError(headline or f"The program {how}.", [finding])


def demote_own_exception(finding: Finding, output: str) -> Finding:
    """The program's exception is no second cause, so a finding that only quotes it is a note."""
    if finding.id != "unrecognised" or not uncaught_exception(output):
        return finding
    # The diagnosis evens out white space, and cuts a long line short with dots.
    raised = " ".join(" ".join(m["exception"] for m in _TRACEBACK.finditer(output)).split())
    if all(line.strip(".") in raised for line in finding.evidence.splitlines()):
        return replace(finding, severity="note", cause="the program's own exception", remedy="")
    return finding
