"""What the tap costs a native program: time in each frame, memory and disk."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.boards import Unavailable, find_model
from benchmarks.measure import Result, flatness, middle, span
from fixtures.app import build_programs
from fixtures.app.tapped import Tapped, disk_bytes
from fixtures.lab import host
from pytest_npu.tap import NoCompiler, build_tap, read_record

#: Few frames are the hard case, since the tap keeps the tensors of every early one.
ROUNDS, FRAMES = 5, 100


def _tapped(folder: Path) -> Tapped:
    library = build_tap(platform.machine())
    if isinstance(library, NoCompiler):
        raise Unavailable(library.reason)
    try:
        return Tapped(build_programs(), library, folder)
    except host.Unavailable as error:
        raise Unavailable(f"it needs {error}") from None


@contextlib.contextmanager
def _paced(tap: Tapped, model: Path, **env: str) -> Iterator[subprocess.Popen[str]]:
    """The program, waiting to be asked for each frame."""
    # Two cores may differ in speed, so every run gets the same one.
    core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    with tap.start(
        [*core, *tap.classify("native", "--paced", "--forever", model)], **env
    ) as process:
        yield process
        process.communicate()


def _frame(process: subprocess.Popen[str]) -> float:
    os.write(process.stdin.fileno(), b".")
    return float(process.stdout.readline())


def _require_watched(process: subprocess.Popen[str], frames: int) -> None:
    record = read_record(process.folder)
    if [(graph.inferences, bool(graph.samples)) for graph in record.graphs] != [(frames, True)]:
        raise RuntimeError(f"the tap did not watch the program: {record}")


def _round(tap: Tapped, model: Path) -> tuple[float, float]:
    """The mean time of a frame with the tap and without, in programs that take turns."""
    with _paced(tap, model) as watched, _paced(tap, model, LD_PRELOAD="") as plain:
        totals = {watched: 0.0, plain: 0.0}
        for frame in range(FRAMES):
            for process in (watched, plain)[:: -1 if frame % 2 else 1]:
                totals[process] += _frame(process)
    _require_watched(watched, FRAMES)
    return totals[watched] / FRAMES, totals[plain] / FRAMES


def _peak_and_disk_kib(tap: Tapped, model: Path, frames: int) -> tuple[int, int]:
    with _paced(tap, model) as process:
        for _ in range(frames):
            _frame(process)
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    _require_watched(process, frames)
    return int(peak[0]), disk_bytes(process.folder) // 1024


def cost(folder: Path) -> Iterator[Result]:
    tap = _tapped(folder)
    model = find_model("mobilenet_v2_1.0_224_quant", "yolo_like_int8")
    watched, plain = middle(_round(tap, model.path) for _ in range(ROUNDS))
    added = watched / plain - 1
    work = f"A native program's frame of {model.name}, mean of the first {FRAMES}"
    yield Result(
        work, span(watched), f"no tap: {span(plain)}", f"{added:+.1%}", "at most 2%", added <= 0.02
    )

    model = find_model("kws_int8", "digits_int8")
    whole, tenth = (_peak_and_disk_kib(tap, model.path, frames) for frames in (10_000, 1_000))
    for what, *sizes in zip(("the program's memory", "the record"), whole, tenth, strict=True):
        yield flatness(f"10,000 frames of {model.name}: {what}", *sizes)
