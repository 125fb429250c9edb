"""Reading what the kernel shows of an NPU's work."""

from __future__ import annotations

import re
from itertools import takewhile

_AWAKE = " (no proof of a job)"


def interrupt_counts(table: str, pattern: str) -> dict[str, int]:
    """Totals over all cores for the rows of ``/proc/interrupts`` that match ``pattern``."""
    counts: dict[str, int] = {}
    for row in table.splitlines():
        number, _, rest = row.partition(":")
        words = rest.split()
        per_core = list(takewhile(str.isdecimal, words))
        if number.strip().isdecimal() and re.search(pattern, " ".join(words[len(per_core) :])):
            name = f"interrupts of {words[-1]}"
            counts[name] = counts.get(name, 0) + sum(map(int, per_core))
    return counts


def boots(kernel_log: str, remoteproc: str) -> list[str]:
    """Evidence that the kernel started that processor, as it does when the NPU is opened."""
    times = kernel_log.count(f"remote processor {remoteproc} is now up")
    return [only_awake(f"boots of {remoteproc}: +{times}")] if times else []


def only_awake(evidence: str) -> str:
    """Mark a line as no proof of work, because merely opening the device causes it too."""
    return evidence + _AWAKE


def shows_work(evidence: str) -> bool:
    return not evidence.endswith(_AWAKE)
