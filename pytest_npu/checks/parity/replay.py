"""What a failure shows, and what it saves for replay."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pytest_npu.checks.parity.measure.comparison_run import ComparisonRun, KeptCase
from pytest_npu.checks.parity.values import Array, numbers, real
from pytest_npu.files import write_atomically
from pytest_npu.model import Model

_SHOWN = 3


def worst_values(run: ComparisonRun, index: int) -> str:
    """The worst samples of a tensor, each with its worst values."""
    errors = [
        (np.nan_to_num(np.abs(_difference(case, index)), nan=np.inf, posinf=np.inf), case)
        for case in run.cases
        if index in case.got and case.got[index].shape == case.truth[index].shape
    ]
    errors = [(error, case) for error, case in errors if error.any()]
    errors.sort(key=lambda pair: -float(pair[0].mean()))
    lines = []
    for error, case in errors[:_SHOWN]:
        got, truth = case.got[index], case.truth[index]
        flat = np.argsort(-error, axis=None, kind="stable")[:_SHOWN]
        places = [np.unravel_index(n, error.shape) for n in flat if error.flat[n]]
        values = (
            f"{list(map(int, place))} is {got[place].item():.6g}, not {truth[place].item():.6g}"
            for place in places
        )
        name = f" ({case.sample.name})" if case.sample.name else ""
        lines.append(f"sample {case.number}{name}: {'; '.join(values)}")
    return "\n".join(lines)


def _difference(case: KeptCase, index: int) -> Array:
    got, truth = case.got[index], case.truth[index]
    with np.errstate(invalid="ignore"):
        difference = got - truth if got.dtype.kind == "c" else numbers(got) - numbers(truth)
    return np.where(got == truth, 0, difference)


def folder_for(artifacts: Path, kind: str, model: Model, mark: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", Path(model.name).stem).strip("_.")[:60] or "model"
    return artifacts / f"{kind}-{stem}-{mark}"


def save_rows(path: Path, rows: Sequence[Sequence[Array]]) -> None:
    """One array for each tensor, with the samples along its first axis."""
    data = io.BytesIO()
    np.savez(data, *map(np.stack, zip(*rows, strict=True)))
    write_atomically(path, data.getvalue())


def _rows(run: ComparisonRun, case: KeptCase) -> dict[str, Sequence[Array]]:
    got, truth = ([side[n] for n in run.entry.graph.outputs] for side in (case.got, case.truth))
    # Floats in a quantized output's place are unrounded steps here, but real numbers in a file.
    tensors = (run.entry.graph.tensors[index] for index in run.entry.graph.outputs)
    truth = [real(a, t) if a.dtype.kind == "f" else a for a, t in zip(truth, tensors, strict=True)]
    return {"inputs": case.sample.inputs, "npu": got, "expected": truth}


def alike_cases(run: ComparisonRun) -> list[KeptCase]:
    """The samples that were kept, or those of them that can be run again with the worst one."""

    def shapes(case: KeptCase) -> object:
        return [array.shape for row in _rows(run, case).values() for array in row]

    cases = [case for case in run.cases if case.got]
    if run.entry.source.stateful:
        cases = _worst_sequence(run) or cases
    worst = max(cases, key=lambda case: case.badness)
    return [case for case in cases if shapes(case) == shapes(worst)]


def _worst_sequence(run: ComparisonRun) -> list[KeptCase]:
    """From one reset to the next, since the saved files record neither resets nor gaps."""
    sequences: list[list[KeptCase]] = [[]]
    for case in run.cases[: run.unbroken]:
        if case.sample.fresh:
            sequences.append([])
        if case.got:
            sequences[-1].append(case)
    return max(sequences, key=lambda cases: max((case.badness for case in cases), default=-1))


def save_replay(run: ComparisonRun) -> Path:
    rows = [_rows(run, case) for case in alike_cases(run)]
    folder = folder_for(run.subject.artifacts, "parity", run.subject.model, run.inputs_id[:8])
    for name in rows[0]:
        save_rows(folder / f"{name}.npz", [row[name] for row in rows])
    return folder
