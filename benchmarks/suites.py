"""Whole pytest runs, on simulated boards or on none."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from benchmarks.boards import HERE
from benchmarks.measure import Result, flatness, in_turns, scaling, span

#: Long enough to be bound by the boards, and not by starting eight workers on a small host.
_POOL_TESTS, _POOL_TEST_MS = 256, 2000
_started: list[subprocess.Popen[str]] = []


def stop() -> None:
    """End the runs that are still going."""
    while _started:
        _started.pop().terminate()


def _pytest(folder: Path, test: str, *options: str, size: int = 1) -> dict:
    """Run one test of workload.py. The result has ``wall`` seconds, and what the test noted."""
    with tempfile.TemporaryDirectory(dir=folder) as place:
        notes = Path(place, "notes.json")
        # Only the plugins that this one depends on, and with bytecode cached as it is for users.
        env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_ADD", "LG_"))},
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "SIZE": str(size),
            "NOTES": str(notes),
        }
        plugins = ["xdist", "labgrid", *(() if "no:npu" in options else ["npu"])]
        command = [
            *(sys.executable, "-m", "pytest", "-q", "-c", os.devnull, f"--rootdir={place}"),
            *(f"--confcutdir={HERE}", "-pno:cacheprovider", *(f"-p{name}" for name in plugins)),
            *(f"{HERE / 'workload.py'}::{test}", *options),
        ]
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=place, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            _started.append(process)
            output = process.stdout.read()
        wall = time.perf_counter() - start
        if process.returncode or "skipped" in output.splitlines()[-1]:
            raise RuntimeError(f"{test} did not pass:\n{output[-3000:]}")
        return {"wall": wall, **(json.loads(notes.read_text()) if notes.exists() else {})}


def _on_board(folder: Path, test: str, size: int, *options: str) -> dict:
    if not (folder / "warm").exists():
        (folder / "warm").touch()
        _pytest(folder, "test_one_of_many", "--board=sim-imx95", "-n1")
    return _pytest(folder, test, "--board=sim-imx95", *options, size=size)


def no_board(folder: Path) -> Iterator[Result]:
    def run(*options: str) -> float:
        return _pytest(folder, "test_nothing", *options)["wall"]

    run()
    ours, theirs = in_turns(31, run, partial(run, "-p", "no:npu"))
    yield Result(
        "A pytest run that uses no board",
        span(ours),
        f"plugin off: {span(theirs)}",
        f"{(ours - theirs) * 1e3:+.0f} ms",
        "+30 ms",
        ours - theirs <= 0.030,
    )


def many_compared(folder: Path) -> Iterator[Result]:
    size2kib = {}

    def run(size: int) -> float:
        notes = _on_board(folder, "test_samples", size)
        size2kib[size] = notes["host_kib"]
        return notes["seconds"]

    work = "`assert_parity`, 10,000 inputs of digits_int8"
    yield scaling(work, *in_turns(3, partial(run, 10_000), partial(run, 1000)))
    yield flatness(f"{work}: host's memory", size2kib[10_000], size2kib[1000])


def many_operators(folder: Path) -> Iterator[Result]:
    def run(size: int) -> float:
        return _on_board(folder, "test_operators", size)["seconds"]

    times = in_turns(3, partial(run, 7000), partial(run, 700))
    yield scaling("Loading, delegation and one inference, 7,000 operators", *times)


def many_tests(folder: Path) -> Iterator[Result]:
    whole, tenth = (_on_board(folder, "test_one_of_many", size) for size in (2000, 200))
    work = "2,000 tests that each load and run a model"
    yield scaling(work, whole["wall"], tenth["wall"])
    yield flatness(f"{work}: board's memory", whole["board_kib"], tenth["board_kib"])


def _on_pool(folder: Path, boards: int) -> float:
    options = (f"--npu-fault=latency:{_POOL_TEST_MS}", f"-n{boards}")
    return _on_board(folder, "test_one_of_many", _POOL_TESTS, *options)["wall"]


@cache
def start_small_pools(folder: Path) -> dict[int, Future[float]]:
    """These runs take minutes and sleep nearly throughout, so other rows go on beside them."""
    start_up = _on_board(folder, "test_one_of_many", 2, "-n2")["wall"]
    threads, runs = ThreadPoolExecutor(), {}
    for boards in (1, 2):
        runs[boards] = threads.submit(_on_pool, folder, boards)
        time.sleep(start_up)  # Starting is what takes the processor.
    return runs


def pool(folder: Path) -> Iterator[Result]:
    small = start_small_pools(folder)
    pooled = {8: _on_pool(folder, 8), 2: small[2].result()}
    alone = small[1].result()
    for boards, goal in ((2, 1.9), (8, 7)):
        ratio = alone / pooled[boards]
        yield Result(
            f"{_POOL_TESTS} tests of {span(_POOL_TEST_MS / 1e3)} each on {boards} boards",
            span(pooled[boards]),
            f"one board: {span(alone)}",
            f"{ratio:.2f}x faster",
            f"{goal}x",
            ratio >= goal,
        )
