"""The options of a parity check. Markers check them at collection, so numpy is not imported."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Self, TypeVar

from pydantic import Field, PlainValidator, model_validator

from pytest_npu.errors import UsageError
from pytest_npu.schema import Arguments, validate
from pytest_npu.text import suggest

TASKS = ("top1", "boxes", "mask")
REFERENCES = ("host", "board")


def _rule(wanted: str, fits: Callable[[Any], bool], default: Any = None) -> Any:
    """A field that keeps its value as given, since numpy's numbers and any iterable are welcome."""

    def check(value: Any) -> Any:
        if not fits(value):
            raise ValueError(wanted)
        return value

    field = Field(default, description=wanted)
    field.metadata.append(PlainValidator(check))
    return field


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


def _is_task(value: Any) -> bool:
    return callable(value) or (isinstance(value, str) and value in TASKS)


_SIZE = "a number, 0 or more", _number(0, math.inf)
_COUNT = "a whole number, 1 or more and at most a billion", _number(1, 10**9, Integral)
_SHARE = "a share from 0 to 1", _number(0, 1)
_FINITE = "a number", _number(-math.inf, math.inf)
_SWITCH = "True or False", lambda value: isinstance(value, bool)
_DATA = "arrays, an iterable or a file"


class _Limits(Arguments):
    max_steps: float | None = _rule(*_SIZE)
    atol: float | None = _rule(*_SIZE)
    rtol: float | None = _rule(*_SIZE)
    min_cosine: float | None = _rule("a number from -1 to 1", _number(-1, 1))
    min_snr_db: float | None = _rule(*_FINITE)
    #: The reference's best class must be among the NPU's best ``top_k``...
    top_k: int | None = _rule(*_COUNT)
    #: ...in at least this share of the samples (all of them if not given).
    min_agreement: float | None = _rule(*_SHARE)


class Tolerance(_Limits):
    """Limits that a user set for one output. Any of them replaces the calibrated limit."""

    #: Leave this output out of the check.
    ignore: bool = _rule(*_SWITCH, False)

    @property
    def explicit(self) -> bool:
        return self.ignore or any(getattr(self, name) is not None for name in _Limits.model_fields)


class ParityOptions(_Limits):
    """The keywords of ``compare``. docs/parity-reference.md describes each."""

    per_output: Mapping[str | int, Tolerance] = _rule(
        "a dict by output name or position", lambda value: isinstance(value, Mapping), {}
    )
    samples: int | None = _rule(*_COUNT)
    seed: int = _rule("a whole number, 0 or more", _number(0, math.inf, Integral), 0)
    repeats: int | None = _rule("a whole number, 0 or more", _number(0, 10**9, Integral))
    signature: str | None = Field(default=None, description="the name of a signature")
    preprocess: Callable[[Any], Any] | None = _rule("a function", callable)
    reference: Any = _rule("'host', 'board' or the path of a .tflite model", _is_reference, "host")
    expected: Any = _rule(_DATA, lambda value: not isinstance(value, Real | bytes))
    labels: Any = _rule(_DATA, _is_series)
    task: Any = _rule(f"{', '.join(map(repr, TASKS))} or a function", _is_task)
    max_drop: float | None = _rule(*_SIZE)
    min_score: float | None = _rule(*_FINITE)
    inner: bool = _rule(*_SWITCH, True)
    deep: bool = _rule(*_SWITCH, False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, value in (("max_drop", self.max_drop), ("min_score", self.min_score)):
            if value is not None and self.task is None:
                raise ValueError(f"{name} needs labels or a task")
            if isinstance(self.task, str) and (value or 0) > 1:
                raise ValueError(f"{name} must be {_SHARE[0]}, not {value!r}")
        if {"expected", "reference"} <= self.model_fields_set:
            raise ValueError(
                "give expected or reference, not both: stored outputs are the reference"
            )
        if self.deep and not self.inner:
            raise ValueError("deep=True looks at inner tensors, which inner=False forbids")
        return self

    @property
    def tolerance(self) -> Tolerance:
        """The limits of the outputs that ``per_output`` does not name."""
        return Tolerance.model_construct(**{n: getattr(self, n) for n in _Limits.model_fields})

    @property
    def against_source(self) -> bool:
        """Whether the reference is the source model, and not stored outputs or another model."""
        return self.expected is None and self.reference in REFERENCES


_L = TypeVar("_L", bound=_Limits)


def check_options(**options: Any) -> ParityOptions:
    """Check the keywords of ``compare``, and raise ``UsageError`` if any is wrong."""
    if options.get("labels") is not None and options.get("task") is None:
        options["task"] = "top1"
    if isinstance(outputs := options.get("per_output"), Mapping):
        options["per_output"] = {key: _output_tolerance(key, outputs[key]) for key in outputs}
    return _checked(ParityOptions, options, "parity option")


def _checked(kind: type[_L], options: Mapping[str, Any], what: str) -> _L:
    for name in options:
        if name not in kind.model_fields:
            hint = (
                suggest(str(name), kind.model_fields) or f" Known: {', '.join(kind.model_fields)}."
            )
            raise UsageError(f"unknown {what} {name!r}.{hint}")
    given = {name: value for name, value in options.items() if value is not None}
    return validate(kind, {"top_k": 1} | given if "min_agreement" in given else given)


def _output_tolerance(key: Any, settings: Any) -> Tolerance:
    if not isinstance(key, str | Integral) or not isinstance(settings, Mapping):
        raise UsageError(
            "per_output maps an output's name or position to its settings, such as "
            f"{{0: {{'max_steps': 2}}}}, not {key!r} to {settings!r}"
        )
    return _checked(Tolerance, settings, f"setting of output {key!r}:")
