"""Finding the model that a converted file was made from, and refusing a wrong one."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pytest_npu.checks.delegation.anchors import Misfit
from pytest_npu.checks.delegation.mapping import map_to_source
from pytest_npu.errors import ModelError
from pytest_npu.model import Model
from pytest_npu.stacks import all_stacks, compiler_of
from pytest_npu.text import printable

#: What people add to a converted file's name, besides each converter's own suffix.
_MARKS = ("converted", "npu", "nxp", r"imx(?:rt)?\d+")


def resolve_source(
    model: Model, source: str | os.PathLike[str] | bytes | Model | None = None
) -> Model | None:
    """The graph to count against and to run on the CPU; ``None`` when that is not known."""
    if source is not None:
        return _checked(model, Model.load(source))
    return model if compiler_of(model) is None else _beside(model)[0]


def why_no_source(model: Model) -> str:
    refusal = _beside(model)[1]
    return refusal or "the model is converted, and its source was neither given nor found beside it"


def _checked(model: Model, source: Model) -> Model:
    try:
        if compiler := compiler_of(source):
            raise Misfit(f"it is itself the output of {compiler.name}")
        map_to_source(model, source)
    except Misfit as misfit:
        message = f"{source.name} does not fit {model.name} as its source: {misfit}"
        raise ModelError(printable(message)) from None
    return source


def _beside(model: Model) -> tuple[Model | None, str]:
    """The first file beside the model that fits as its source, or else why none does."""
    refusal = ""
    for name in source_names(model.path.name) if model.path else ():
        if model.path and os.path.isfile(path := model.path.with_name(name)):
            try:
                return _checked(model, Model.load(path, str(Path(model.name).parent / name))), ""
            except ModelError as error:
                refusal = refusal or str(error)
    return None, refusal


def source_names(name: str) -> list[str]:
    """``a.tflite`` for ``a_vela.tflite``, ``a.imx95.tflite`` or ``a_neutron_imx95.tflite``."""
    path = Path(name)
    suffixes = (re.escape(s.converter.suffix[1:]) for s in all_stacks() if s.converter)
    pattern = rf"[_.-](?:{'|'.join([*_MARKS, *suffixes])})(?![a-z])"
    stems = []
    for mark in reversed(list(re.finditer(pattern, path.stem, re.IGNORECASE))):
        before, after = path.stem[: mark.start()], path.stem[mark.end() :]
        # Ultralytics makes a_nxp from a_int8, and a plain a beside them is the float model.
        stems += [f"{before}_int8{after}"] if mark[0].lower() == "_nxp" else []
        stems += [before + after, before]
    return [f"{stem}{path.suffix}" for stem in dict.fromkeys(stems) if stem]
