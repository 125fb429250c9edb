"""The options of a parity check. Markers check them at collection, so numpy is not imported."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from pytest_npu.errors import UsageError
from pytest_npu.text import suggest

TASKS = ("top1", "boxes", "mask")
REFERENCES = ("host", "board")


@dataclass(frozen=True)
class Tolerance:
    """Limits that a user set for one output. Any of them replaces the calibrated limit."""

    max_steps: float | None = None
    atol: float | None = None
    rtol: float | None = None
    min_cosine: float | None = None
    min_snr_db: float | None = None
    #: The reference's best class must be among the NPU's best ``top_k``...
    top_k: int | None = None
    #: ...in at least this share of the samples (all of them if not given).
    min_agreement: float | None = None
    #: Leave this output out of the check.
    ignore: bool = False

    @property
    def explicit(self) -> bool:
        return self != Tolerance()


@dataclass(frozen=True)
class ParityOptions:
    """Checked options; docs/parity.md describes each."""

    tolerance: Tolerance = Tolerance()
    per_output: Mapping[str | int, Tolerance] = field(default_factory=dict)
    samples: int | None = None
    seed: int = 0
    signature: str | None = None
    preprocess: Callable[[Any], Any] | None = None
    reference: str | os.PathLike[str] | bytes = "host"
    expected: Any = None
    labels: Any = None
    task: str | Callable[[Any, Any], float] | None = None
    max_drop: float | None = None
    min_score: float | None = None
    inner: bool = True
    deep: bool = False


Rule = tuple[str, Callable[[Any], bool]]


def _number(low: float, high: float, kind: type = Real) -> Callable[[Any], bool]:
    def fits(value: Any) -> bool:
        if not isinstance(value, kind) or isinstance(value, bool):
            return False
        try:
            return low <= value <= high and math.isfinite(value)  # type: ignore[operator,arg-type]
        except OverflowError:  # A whole number that no float holds.
            return False

    return fits


def _is_reference(value: Any) -> bool:
    if isinstance(value, str):
        return value in REFERENCES or "." in value or os.sep in value
    return isinstance(value, os.PathLike | bytes)


def _is_series(value: Any) -> bool:
    iterable = isinstance(value, Iterable | os.PathLike) or hasattr(value, "__getitem__")
    return iterable and not isinstance(value, bytes) and getattr(value, "ndim", 1) > 0


_SIZE: Rule = ("a number, 0 or more", _number(0, math.inf))
_COUNT: Rule = ("a whole number, 1 or more and at most a billion", _number(1, 10**9, Integral))
_SHARE: Rule = ("a share from 0 to 1", _number(0, 1))
_FINITE: Rule = ("a number", _number(-math.inf, math.inf))
_SWITCH: Rule = ("True or False", lambda value: isinstance(value, bool))
_DATA: Rule = ("arrays, an iterable or a file", lambda v: not isinstance(v, Real | bytes))

_TOLERANCE_RULES: dict[str, Rule] = {
    "max_steps": _SIZE,
    "atol": _SIZE,
    "rtol": _SIZE,
    "min_cosine": ("a number from -1 to 1", _number(-1, 1)),
    "min_snr_db": _FINITE,
    "top_k": _COUNT,
    "min_agreement": _SHARE,
}
_RULES: dict[str, Rule] = {
    **_TOLERANCE_RULES,
    "per_output": ("a dict by output name or position", lambda v: isinstance(v, Mapping)),
    "samples": _COUNT,
    "seed": ("a whole number, 0 or more", _number(0, math.inf, Integral)),
    "signature": ("the name of a signature", lambda value: isinstance(value, str)),
    "preprocess": ("a function", callable),
    "reference": ("'host', 'board' or the path of a .tflite model", _is_reference),
    "expected": _DATA,
    "labels": (_DATA[0], _is_series),
    "task": (
        f"{', '.join(map(repr, TASKS))} or a function",
        lambda value: callable(value) or (isinstance(value, str) and value in TASKS),
    ),
    "max_drop": _SIZE,
    "min_score": _FINITE,
    "inner": _SWITCH,
    "deep": _SWITCH,
}


def check_options(**options: Any) -> ParityOptions:
    """Check the keywords of ``compare``, and raise ``UsageError`` for the first that is wrong."""
    given = _checked(options, _RULES, "parity option")
    limits = {name: given.pop(name) for name in _TOLERANCE_RULES if name in given}
    per_output = {
        key: _output_tolerance(key, settings)
        for key, settings in given.pop("per_output", {}).items()
    }
    if "labels" in given:
        given.setdefault("task", "top1")
    for name in ("max_drop", "min_score"):
        if name in given and "task" not in given:
            raise UsageError(f"{name} needs labels or a task")
        if isinstance(given.get("task"), str) and given.get(name, 0) > 1:
            raise UsageError(f"{name} must be {_SHARE[0]}, not {given[name]!r}")
    if "expected" in given and "reference" in given:
        raise UsageError("give expected or reference, not both: stored outputs are the reference")
    if given.get("deep") and given.get("inner") is False:
        raise UsageError("deep=True looks at inner tensors, which inner=False forbids")
    return ParityOptions(_tolerance(limits), per_output, **given)


def _checked(options: Mapping[str, Any], rules: Mapping[str, Rule], what: str) -> dict[str, Any]:
    for name, value in options.items():
        if name not in rules:
            hint = suggest(str(name), rules) or f" Known: {', '.join(rules)}."
            raise UsageError(f"unknown {what} {name!r}.{hint}")
        wanted, fits = rules[name]
        if value is not None and not fits(value):
            raise UsageError(f"{name} must be {wanted}, not {value!r}")
    return {name: value for name, value in options.items() if value is not None}


def _output_tolerance(key: Any, settings: Any) -> Tolerance:
    if not isinstance(key, str | Integral) or not isinstance(settings, Mapping):
        raise UsageError(
            "per_output maps an output's name or position to its settings, such as "
            f"{{0: {{'max_steps': 2}}}}, not {key!r} to {settings!r}"
        )
    rules = {item.name: _TOLERANCE_RULES.get(item.name, _SWITCH) for item in fields(Tolerance)}
    return _tolerance(_checked(settings, rules, f"setting of output {key!r}:"))


def _tolerance(limits: dict[str, Any]) -> Tolerance:
    if "min_agreement" in limits:
        limits.setdefault("top_k", 1)
    return Tolerance(**limits)
