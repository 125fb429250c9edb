"""Timing work against its baseline, and saying whether a target is met."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

#: The seconds of some work, and of its baseline.
Round = tuple[float, float]


@dataclass(frozen=True)
class Result:
    work: str
    measured: str
    baseline: str
    ratio: str
    target: str = ""
    #: ``None`` where there is no target.
    met: bool | None = None


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def cpu_seconds(pid: int | str = "self") -> float:
    """The processor time of a process, of its children that have ended, and of those that run."""
    total = 0.0
    with contextlib.suppress(OSError):  # It may end meanwhile.
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        total = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(map(cpu_seconds, children.read_text().split()))
    return total


def middle(rounds: Iterable[Round]) -> Round:
    """The round whose ratio is the median."""
    ranked = sorted(rounds, key=lambda times: times[0] / times[1])
    return ranked[len(ranked) // 2]


def in_turns(rounds: int, work: Callable[[], float], baseline: Callable[[], float]) -> Round:
    """Measure both back to back in each round, taking turns to go first; give the middle round.

    A shared core changes speed by half from one second to the next. Each side's own median could
    come from a different speed, whereas the two sides of one round mostly meet the same.
    """
    found = []
    for turn in range(rounds):
        step = -1 if turn % 2 else 1
        ours, theirs = [measure() for measure in (work, baseline)[::step]][::step]
        found.append((ours, theirs))
    return middle(found)


def typical(action: Callable[[], object], times: int) -> Callable[[], float]:
    return lambda: statistics.median(seconds(action) for _ in range(times))


def mean_of_ten(measure: Callable[[], float]) -> Callable[[], float]:
    """For a tenth of some work: ten of them last as long as the whole, and meet as much noise."""
    return lambda: statistics.mean(measure() for _ in range(10))


def span(value: float) -> str:
    """Seconds, to three figures."""
    number, unit = (value * 1e3, "ms") if abs(value) < 0.9995 else (value, "s")
    return f"{number:.3g} {unit}"


def scaling(work: str, whole: float, tenth: float) -> Result:
    ratio = whole / tenth
    return Result(
        work, span(whole), f"a tenth: {span(tenth)}", f"{ratio:.1f}x", "at most 11x", ratio <= 11
    )


def flatness(work: str, whole_kib: int, tenth_kib: int) -> Result:
    whole, tenth, ratio = whole_kib / 1024, tenth_kib / 1024, whole_kib / tenth_kib
    return Result(
        work,
        f"{whole:.1f} MiB",
        f"a tenth: {tenth:.1f} MiB",
        f"{ratio:.2f}x",
        "at most 1.1x",
        ratio <= 1.1,
    )
