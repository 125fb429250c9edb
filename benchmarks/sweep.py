"""`python -m benchmarks.sweep [MODEL_OR_FOLDER...]`: convert, count and compare many models.

Each plain quantized model goes through real Vela on sim-imx93, and through the stand-in converter
on sim-imx95-bsp6.12. It prints a Markdown table, and exits 1 unless every model of which the NPU
takes a part is counted and passes parity. Results are kept as they come, so a second run goes on
where the first one stopped and tries again only what did not pass.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_npu.errors import ModelError
from pytest_npu.files import write_atomically
from pytest_npu.model import Model
from pytest_npu.stacks import compiler_of

ROOT = Path(__file__).parents[1]
FOLDERS = [ROOT.parent / "shared" / "models", ROOT.parent / "shared" / "field" / "models"]
#: The profile of each column.
BOARDS = {
    "vela": "extend: sim-imx93",
    "vela-legacy": "extend: sim-imx93\nconverter: {args: [--debug-force-legacy-core]}",
    "neutron": "extend: sim-imx95-bsp6.12",
}
GOOD = ("passed", "left out")

_TEST = """
import pytest
from benchmarks.sweep import attempt

@pytest.mark.requires_delegation(min_ratio=0)
def test_model(npu_interpreter, cpu_interpreter):
    attempt({model!r}, npu_interpreter, cpu_interpreter)
"""


def attempt(path: str, npu_interpreter, cpu_interpreter) -> None:
    """The body of the test, which leaves its cell of the table in the working folder."""
    cell = Path("cell")
    try:
        cpu_interpreter(path).allocate_tensors()
    except (RuntimeError, ValueError):
        cell.write_text("left out: the CPU cannot run it")
        pytest.skip()
    npu = npu_interpreter(path, convert=True)
    placed = npu.delegation
    if placed.uses_npu is False:
        cell.write_text("left out: the NPU takes nothing")
        return
    assert placed.npu_ops is not None, placed.doubt
    parity = npu.compare()
    cell.write_text(f"{parity.status}: {placed.npu_ops} of {placed.total_ops}")
    assert parity.status == "passed", parity.message


def measure(model: Path, board: str, log: Path) -> str:
    with tempfile.TemporaryDirectory(prefix="npu-sweep-") as name:
        folder = Path(name)
        (folder / "board.yaml").write_text(BOARDS[board])
        (folder / "test_sweep.py").write_text(_TEST.format(model=str(model.absolute())))
        command = [sys.executable, "-m", "pytest", "--board=board.yaml", f"-opythonpath={ROOT}"]
        with open(log, "wb") as output:
            run = subprocess.run(command, cwd=folder, stdout=output, stderr=output, check=False)
        cell = (folder / "cell").read_text() if (folder / "cell").exists() else "error"
    return "error" if run.returncode and cell.startswith(GOOD) else cell


def plain_quantized(paths: list[Path]) -> Iterator[tuple[Path, Model]]:
    files = [file for p in paths for file in (p.glob("*.tflite") if p.is_dir() else [p])]
    for file in sorted(files, key=lambda file: (file.stat().st_size, file)):
        model = Model.load(file)
        if model.quantized and not compiler_of(model):
            yield file, model


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=FOLDERS)
    parser.add_argument("--only", action="append", choices=BOARDS, help="default: all columns")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/sweep"),
        help="the folder for results and logs; remove it to start afresh (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    try:
        models = list(plain_quantized(args.models))
    except (OSError, ModelError) as error:
        parser.error(str(error))
    if not models:
        parser.error("none of those is a plain quantized model")
    boards, good = args.only or list(BOARDS), True
    args.results.mkdir(parents=True, exist_ok=True)
    print(f"| Model | {' | '.join(boards)} |\n{'|---' * (len(boards) + 1)}|")
    for file, model in models:
        cells = []
        for board in boards:
            kept = args.results / f"{file.stem}.{model.sha256[:8]}.{board}.json"
            cell = json.loads(kept.read_bytes()) if kept.exists() else ""
            if not cell.startswith(GOOD):
                cell = measure(file, board, kept.with_suffix(".log"))
                write_atomically(kept, json.dumps(cell).encode())
            good &= cell.startswith(GOOD)
            cells.append(cell)
        print(f"| `{file.stem}` | {' | '.join(cells)} |", flush=True)
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
