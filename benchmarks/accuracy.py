"""What scoring a data set costs: its growth, its memory, and a second run against the board."""

from __future__ import annotations

import os
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.measure import Result, scaling, seconds
from fixtures.parity import sim_board
from fixtures.sim import YOLO
from fixtures.squares import write_data_set

PICTURES = 5000
#: What the simulated NPU waits in each inference, so that its work is not the host's cores'.
LATENCY_MS = 8


def _score(folder: Path, pictures: int) -> dict[str, float]:
    """In a process of its own, with an empty cache."""
    os.environ["PYTEST_NPU_CACHE"] = str(folder / "cache")
    data = write_data_set(folder, pictures)
    # The model has random weights and four classes. It gives dozens of boxes for each picture.
    data.write_text("val: images/val\nnc: 4\n")
    with sim_board("sim-imx8mp", folder / "artifacts") as board:
        board.control.set_faults([f"latency:{LATENCY_MS}"])
        board.begin()
        npu = board.interpreter(YOLO)
        inputs = [np.zeros((1, 64, 64, 3), np.float32)] * 300
        npu.run(inputs[0])

        def score() -> None:
            assert npu.compare(data).task["samples"] == pictures

        def own_rate() -> float:
            return len(inputs) / seconds(lambda: list(npu.run_many(inputs)))

        found = {"first": seconds(score)}
        found["kib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if pictures == PICTURES:
            before, found["again"] = own_rate(), pictures / seconds(score)
            found["own"] = (before + own_rate()) / 2
    return found


def data_set(_: object) -> Iterator[Result]:
    runs = []
    for pictures in (PICTURES // 10, PICTURES):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            runs.append(pool.submit(_score, Path(folder), pictures).result())
    tenth, whole = runs
    work = f"mAP of {YOLO.stem} on {PICTURES:,} pictures"
    yield scaling(work, whole["first"], tenth["first"])
    # Labels and a few bytes of each box are kept until the end. One input is 48 KiB.
    growth = (whole["kib"] - tenth["kib"]) / (0.9 * PICTURES)
    peaks = f"{whole['kib'] / 1024:.1f} MiB", f"a tenth: {tenth['kib'] / 1024:.1f} MiB"
    each = f"{growth:.1f} KiB a picture"
    yield Result(f"{work}: host's memory", *peaks, each)
    share = whole["again"] / whole["own"]
    rates = f"{whole['again']:.0f}/s", f"`run_many` alone: {whole['own']:.0f}/s"
    yield Result("The same again", *rates, f"{share:.0%}", "80%", share >= 0.8)
