"""The options of a parity check. Markers check them at collection, so numpy is not imported."""

from __future__ import annotations

import math
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import Field, PlainValidator, model_validator

from pytest_npu.errors import UsageError
from pytest_npu.schema import Arguments, validate
from pytest_npu.text import suggest

TASKS = ("top1", "top5", "map", "boxes", "mask", "embedding")
RESIZES = ("letterbox", "center-crop", "stretch")
#: The options whose value may be ``"module:function"``.
FUNCTIONS = ("preprocess", "task", "decoder")
_FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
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


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_data_yaml(value: Any) -> bool:
    return is_path(value) and Path(value).suffix.lower() in (".yaml", ".yml")


def _names_function(value: Any) -> bool:
    return isinstance(value, str) and bool(_FUNCTION.fullmatch(value))


def _is_function(value: Any) -> bool:
    return callable(value) or _names_function(value)


def _is_task(value: Any) -> bool:
    named = isinstance(value, str) and value in TASKS
    return named or _is_function(value) or callable(getattr(value, "score", None))


def _per_colour(low: float) -> Callable[[Any], bool]:
    def fits(value: Any) -> bool:
        values = value if isinstance(value, list | tuple) and len(value) == 3 else [value]
        return all(map(_number(low, math.inf), values))

    return fits


def imported(value: Any, folder: Path | None = None) -> Any:
    """What ``"module:function"`` names, looking in ``folder`` first. Other values are kept."""
    if _names_function(value):
        added = [] if folder is None else [str(folder)]
        sys.path[:0] = added
        try:
            name, value = value, pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"cannot import {value!r}: {error}") from None
        finally:
            for path in added:
                sys.path.remove(path)
        if isinstance(value, str) or not _is_task(value):
            raise UsageError(f"{name!r} must name a function, not {value!r:.60}")
    return value() if isinstance(value, type) and hasattr(value, "score") else value


_SIZE = "a number, 0 or more", _number(0, math.inf)
_COUNT = "a whole number, 1 or more and at most a billion", _number(1, 10**9, Integral)
_SHARE = "a share from 0 to 1", _number(0, 1)
_FINITE = "a number", _number(-math.inf, math.inf)
_SWITCH = "True or False", lambda value: isinstance(value, bool)
_DATA = "arrays, an iterable or a file"


class Preprocessing(Arguments):
    """A way by name to fit a picture to the input. The model gets ``(pixel - mean) / std``."""

    name: str = _rule(
        " or ".join(map(repr, RESIZES)), lambda value: str(value) in RESIZES, "stretch"
    )
    mean: Any = _rule("a number, or one for each of three colours", _per_colour(-math.inf))
    std: Any = _rule("a number above 0, or one for each of three colours", _per_colour(1e-9))
    #: The share of the shorter side that ``center-crop`` keeps.
    crop: float = _rule("a share from 0.1 to 1", _number(0.1, 1), 1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.crop != 1 and self.name != "center-crop":
            raise ValueError("crop needs the name 'center-crop'")
        return self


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
    preprocess: Any = _rule(
        f"a function, 'module:function', {', '.join(map(repr, RESIZES))}, or a dict such as "
        "{'name': 'stretch', 'mean': 127.5, 'std': 127.5}",
        lambda value: isinstance(value, Preprocessing) or _is_function(value),
    )
    reference: Any = _rule("'host', 'board' or the path of a .tflite model", _is_reference, "host")
    expected: Any = _rule(_DATA, lambda value: not isinstance(value, Real | bytes))
    labels: Any = _rule(_DATA, _is_series)
    task: Any = _rule(
        f"{', '.join(map(repr, TASKS))}, a function, 'module:function' or an object with score()",
        _is_task,
    )
    decoder: Any = _rule("a function or 'module:function'", _is_function)
    max_drop: float | None = _rule(*_SIZE)
    min_score: float | None = _rule(*_FINITE)
    inner: bool = _rule(*_SWITCH, True)
    deep: bool = _rule(*_SWITCH, False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, value in (("max_drop", self.max_drop), ("min_score", self.min_score)):
            if value is not None and self.task is None:
                raise ValueError(f"{name} needs labels or a task")
            if self.task in TASKS and (value or 0) > 1:
                raise ValueError(f"{name} must be {_SHARE[0]}, not {value!r}")
        if self.decoder is not None and self.task not in ("map", "boxes"):
            raise ValueError("decoder needs task='map' or task='boxes'")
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


def check_options(inputs: Any = None, /, **options: Any) -> ParityOptions:
    """Check the keywords of ``compare``, and raise ``UsageError`` if any is wrong."""
    if options.get("task") is None:
        options["task"] = _default_task(inputs, options.get("labels"))
    how = options.get("preprocess")
    how = "letterbox" if how is None and is_data_yaml(inputs) else how
    how = {"name": how} if isinstance(how, str) and how in RESIZES else how
    if isinstance(how, Mapping):
        options["preprocess"] = validate(Preprocessing, dict(how), "preprocess")
    if isinstance(outputs := options.get("per_output"), Mapping):
        options["per_output"] = {key: _output_tolerance(key, outputs[key]) for key in outputs}
    return _checked(ParityOptions, options, "parity option")


def _default_task(inputs: Any, labels: Any) -> str | None:
    """The task that such labels are for."""
    if labels is None:
        return "map" if is_data_yaml(inputs) else None
    if is_path(labels) and os.path.isdir(labels):
        return "mask" if any(Path(labels).rglob("*.png")) and not _has_objects(labels) else "map"
    return "map" if is_path(labels) and Path(labels).suffix.lower() == ".json" else "top1"


def _has_objects(folder: Any) -> bool:
    return any(path.name != "classes.txt" for path in Path(folder).rglob("*.txt"))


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
