"""What the default parity check costs, beside the last release in the same run.

    python -m benchmarks.parity_release [time] [memory] [--only WORD]... [--megabytes N]

Each side runs under pytest on sim-imx95, with an empty cache. Times are the processor time of one
check, the simulated board's included. Memory is the peak of pytest's own process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.parity import table
from benchmarks.parity_cases import FOLDERS, ROOT, load, plain_models
from pytest_npu.model.tflite.build import GraphBuilder

RELEASE = "d46948b"
#: Repeats cost what the board's speed makes them cost, so they are left out.
WITHOUT_REPEATS = {"repeats": 0}
_WIDTH = 4096
_TEST = """
import json, re
from pathlib import Path
import pytest_npu
from benchmarks.measure import cpu_seconds

def test_cost(npu_interpreter):
    assert Path(pytest_npu.__file__).is_relative_to({tree!r})
    npu = npu_interpreter({model!r})
    started = cpu_seconds()
    status = str(npu.compare(**{options!r}).status)
    seconds = cpu_seconds() - started
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    Path("cost.json").write_text(json.dumps(dict(status=status, seconds=seconds, peak=peak)))
"""


def check_out(folder):
    """The release's package and profiles."""
    command = ["git", "-C", ROOT, "archive", RELEASE, "pytest_npu", "board-configs"]
    archive = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def cost(tree, model, options):
    with tempfile.TemporaryDirectory() as folder:
        test = _TEST.format(tree=str(tree), model=str(model.resolve()), options=options)
        Path(folder, "test_cost.py").write_text(test)
        env = {"PYTHONPATH": f"{tree}{os.pathsep}{ROOT}", "PYTEST_NPU_CACHE": f"{folder}/cache"}
        command = [sys.executable, "-m", "pytest", "-q", "--board", "sim-imx95"]
        ended = subprocess.run(
            command, cwd=folder, env=os.environ | env, capture_output=True, text=True
        )
        if not Path(folder, "cost.json").exists():
            raise SystemExit(f"{model} was not measured in {tree}:\n{ended.stdout}{ended.stderr}")
        return json.loads(Path(folder, "cost.json").read_text())


def write_large(path, megabytes):
    """A chain of dense layers, scaled so that the values neither die out nor saturate."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    tensor = graph.input((1, _WIDTH), "int8", scale=0.05)
    scale = 1 / (73.6 * _WIDTH**0.5)  # The deviation of the weights, as integers, is 73.6.
    for _ in range(max(1, round(megabytes * 1e6 / _WIDTH**2))):
        weights = rng.integers(-127, 127, (_WIDTH, _WIDTH), np.int8, endpoint=True)
        bias = graph.constant(np.zeros(_WIDTH, np.int32), scale=0.05 * scale)
        tensor = graph.op("FULLY_CONNECTED", [tensor, graph.constant(weights, scale=scale), bias])
    path.write_bytes(graph.build(tensor).data)
    return path


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("rows", nargs="*", default=["time", "memory"])
    parser.add_argument("--models", action="append", type=Path, help="a folder of models")
    parser.add_argument("--only", action="append", help="the models with this in their name")
    parser.add_argument("--megabytes", type=int, default=300)
    args = parser.parse_args()
    paths = [path for path in plain_models(args.models or FOLDERS) if load(path).quantized]
    paths = [path for path in paths if any(word in path.stem for word in args.only or [""])]
    if not paths or set(args.rows) - {"time", "memory"}:
        parser.error("give time or memory, and at least one model")
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        release = check_out(Path(folder))

        def both(path, *, mend=True):
            if mend:  # The runtime refuses some early files as they are.
                (mended := Path(folder, path.name)).write_bytes(load(path).data)
                path = mended
            pair = cost(ROOT, path, WITHOUT_REPEATS), cost(release, path, {})
            print(path.stem, *(f"{it['seconds']:.1f} s {it['status']}" for it in pair), flush=True)
            return pair

        if "time" in args.rows:
            sides = [[it["seconds"] for it in side] for side in zip(*map(both, paths), strict=True)]
            for name, pick, goal in (("median", statistics.median, 1), ("slowest", max, 0.5)):
                now, then = map(pick, sides)
                figures = f"{now:.1f} s", f"{then:.1f} s", f"{now / then:.2f}x"
                work = f"The {name} of {len(paths)} models"
                lines.append([work, *figures, f"at most {goal}x", now <= goal * then])
        if "memory" in args.rows:
            large = write_large(Path(folder, "large.tflite"), args.megabytes)
            now, then = (it["peak"] / 1e9 for it in both(large, mend=False))
            work = f"pytest's peak memory, for a model of {large.stat().st_size / 1e6:.0f} MB"
            figures = f"{now:.2f} GB", f"{then:.2f} GB", f"{now / then:.2f}x"
            lines.append([work, *figures, "at most 1.2 GB", now <= 1.2])
    shown = [[*line, "yes" if met else "**no**"] for *line, met in lines]
    print(table(["Cost", "Now", RELEASE, "Ratio", "Target", "Met"], shown))
    return int(not all(line[-1] for line in lines))


if __name__ == "__main__":
    raise SystemExit(main())
