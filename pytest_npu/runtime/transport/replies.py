"""Checks that a reply has the form that was asked for. Any exception here rejects the board.

Nothing is iterated before ``items`` has shown it to be a list.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from pytest_npu.agent.codec import items
from pytest_npu.runtime.values import Array

T = TypeVar("T")


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what}")


def of_type(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def nothing(value: object) -> None:
    require(value is None, "nothing")


def mapping(value: object) -> dict[Any, Any]:
    return of_type(dict, value)


def tensor(value: object) -> Array:
    # For a tensor of no dimensions the runtime gives a numpy scalar.
    if not isinstance(value, (np.ndarray, np.generic)):
        raise ValueError("expected a tensor")
    return value  # type: ignore[return-value]


def error(value: object) -> tuple[list[str], str]:
    kinds, message = items(value)
    return [of_type(str, kind) for kind in items(kinds)], of_type(str, message)


def milliseconds(value: object) -> float:
    time = of_type(float, value)
    require(0 <= time < math.inf, "a time")
    return time


def inference(value: object, count: int) -> tuple[list[Array | None], float | None]:
    outputs, elapsed = items(value)
    require(len(items(outputs)) == count, f"{count} outputs")
    arrays = [None if output is None else tensor(output) for output in outputs]
    return arrays, None if elapsed is None else milliseconds(elapsed)


def repeats(value: object, most: int, feeds: int, count: int) -> tuple[int, list[tuple[int, Any]]]:
    runs, results = items(value)
    require(0 < of_type(int, runs) <= most, f"1 to {most} runs")
    found = []
    for position, outputs in map(items, items(results)):
        require(0 <= of_type(int, position) < feeds, "the position of a feed")
        found.append((position, inference([outputs, None], count)[0]))
    return runs, found


def times(value: object, most: int) -> list[float]:
    array = of_type(np.ndarray, value)
    require(array.ndim == 1 and 0 < len(array) <= most, f"1 to {most} times")
    return [milliseconds(time) for time in array.tolist()]
