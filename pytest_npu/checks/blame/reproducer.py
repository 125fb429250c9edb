"""A folder with which a vendor can see the error, with nothing but numpy and the runtime."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from pytest_npu.checks.blame.parts import Part
from pytest_npu.checks.parity.evidence import alike_cases, folder_for, save_rows
from pytest_npu.checks.parity.gauge import FACTOR
from pytest_npu.checks.parity.operators import MEAN_STEPS
from pytest_npu.checks.parity.trial import Trial
from pytest_npu.checks.parity.values import adapt, numbers
from pytest_npu.checks.parity.verdict import Verdict
from pytest_npu.checks.subject import Subject
from pytest_npu.errors import UsageError
from pytest_npu.files import write_atomically
from pytest_npu.model import Model
from pytest_npu.stacks import compiler_of

FORMAT = 1


def write_part(subject: Subject, part: Part) -> Path:
    assert part.verdict
    first, last = part.operators[0], part.operators[-1]
    mark = f"op{first}" + (f"-{last}" if last != first else "")
    folder = folder_for(subject.artifacts, "blame", subject.model, mark)
    return _write(folder, part.verdict.trial, part.plain, part.limit)


def write_whole(verdict: Verdict) -> Path:
    subject = verdict.trial.subject
    folder = folder_for(subject.artifacts, "blame", subject.model, "whole")
    return _write(folder, verdict.trial, subject.model)


def _write(folder: Path, trial: Trial, plain: Model, limit: float | None = None) -> Path:
    """The arrays are for the file that ran, which is ``plain`` or what it was converted to."""
    port, options = trial.port, trial.subject.interpreter.options.to_record()
    cases = alike_cases(trial)
    ran = "model.tflite"
    if port.model.data != plain.data and (compiler := compiler_of(port.model)):
        ran = "model_converted.tflite"
        options["converter"] = compiler.to_record()
    source_of = {theirs.index: (ours, theirs) for ours, theirs in port.outputs}
    pairs = [source_of[index] for index in port.target.outputs]
    settings = {
        "format": FORMAT,
        "model": ran,
        "signature": port.key,
        "about": dict(trial.subject.rows),
        **options,
        "inputs": list(port.target.inputs),
        "outputs": list(port.target.outputs),
        "limits": [_limit(trial, ours.index, limit) for ours, _ in pairs],
    }
    script = plain.format.reproducer_script.read_bytes()
    try:
        write_atomically(folder / "model.tflite", plain.data)
        write_atomically(folder / ran, port.model.data if ran != "model.tflite" else plain.data)
        feeds = (port.feed(case.sample) for case in cases)
        save_rows(folder / "inputs.npz", [[feed[n] for n in port.target.inputs] for feed in feeds])
        for name, side in (("expected", "truth"), ("npu", "got")):
            results = (getattr(case, side) for case in cases)
            rows = [[adapt(values[a.index], a, b) for a, b in pairs] for values in results]
            save_rows(folder / f"{name}.npz", rows)
        write_atomically(folder / "settings.json", json.dumps(settings, indent=2).encode())
        write_atomically(folder / "run.py", script)
    except OSError as error:
        raise UsageError(f"cannot write the reproducer to {folder}: {error.strerror}") from None
    return folder / "model.tflite"


def _limit(trial: Trial, index: int, peak: float | None) -> dict[str, float]:
    """The largest error that rounding explains, in one value and as RMS, in stored units."""
    gauge = trial.gauges.get(index)
    if gauge is None:
        return {}
    step = 0 if gauge.watch.kind == "exact" else gauge.step
    rms = FACTOR * gauge.noise.rms + step * (0.5 + 2 / np.sqrt(max(gauge.error.values, 1)))
    limits = {"max": float(peak or FACTOR * gauge.noise.peak + 3 * step), "rms": float(rms)}
    if peak and gauge.error.peak <= peak:
        # No value is far off, but they all lean one way.
        lean = np.mean(
            [numbers(case.got[index]) - case.truth[index] for case in alike_cases(trial)]
        )
        limits["mean"] = MEAN_STEPS * abs(float(lean))
    return limits
