"""The lines of a kernel log that another process, device or processor may have caused."""

from __future__ import annotations

import re
from collections.abc import Callable

from pytest_npu.diagnosis.transcript import read_runs
from pytest_npu.stacks import common

#: The kernel reports these in the same words for every process and device.
_UNATTRIBUTED = tuple(
    message
    for rule in common.linux.RULES
    if rule.id in ("out-of-memory", "runtime-crash", "npu-timeout")
    for message in rule.messages
)
_CRASH = re.compile(r"(?:crash detected|handling crash \S+) in ([^\s:]+)")


def without_neighbours(log: str, is_neighbour: Callable[[str], bool]) -> str:
    """``log`` without such lines. ``is_neighbour`` gets the name of each crashed processor."""

    def is_ours(line: str) -> bool:
        if crash := _CRASH.search(line):
            return not is_neighbour(crash[1])
        return not any(run.has(*_UNATTRIBUTED) for run in read_runs(line))

    return "\n".join(filter(is_ours, log.splitlines()))
