"""The tap in a container, and on the emulated arm64 board."""

import shlex
import subprocess

import pytest

from benchmarks.boards import Boards, Unavailable
from fixtures.app import NO_DEVICE, SCRIPT
from fixtures.sim import DIGITS
from pytest_npu.model import Model
from pytest_npu.tap import environment, read_record


def both_programs(native, script, *words):
    """A shell script that runs each program for three frames, of which the second fails."""
    commands = [
        shlex.join(map(str, [*program, "--frames=3", "--swallow", *words]))
        for program in ([native], ["python3", script])
    ]
    return f"export EMULATED_NPU_FAILS=2; {' && '.join(commands)}"


def check(folder, output, path, operators):
    record, model = read_record(folder), Model.load(path)
    assert (record.doubts, record.created) == ((), 2)
    (graph,) = record.assign([model])[model][0]
    assert (graph.delegated, graph.operators) == operators
    assert (graph.loads, graph.inferences, graph.failed_jobs, graph.undone) == (2, 4, 2, 0)
    assert [sample.inference for sample in graph.samples] == [0, 2, 3, 5]
    assert (graph.path.endswith(path.name), output.count("checksum")) == (True, 2)


def test_in_a_podman_container(tap, podman, tmp_path):
    programs = tap.programs
    settings = environment(str(tap.library), "/record", str(programs.delegate))
    options = [f"--env={name}={value}" for name, value in {**settings, **NO_DEVICE}.items()]
    options += [f"--volume={it}:{it}:ro" for it in (programs.folder, tap.library, SCRIPT, DIGITS)]
    steps = both_programs(programs.native, SCRIPT, f"--delegate={programs.delegate}", DIGITS)
    command = [*podman.command(*options, f"--volume={tmp_path}:/record"), "sh", "-c", steps]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    check(tmp_path, done.stdout, DIGITS, (11, 12))


@pytest.mark.lab
def test_on_the_emulated_board(built, lacking, public_model, tmp_path):
    model, delegate = public_model("mobilenet_v1_0.25_128_quant"), "libemulated_delegate.so"
    programs, library = built("aarch64")
    with Boards(tmp_path) as boards:
        try:
            link, work = boards.emulated.link, boards.emulated.folder
        except Unavailable as error:
            lacking(f"an emulated lab: {error}")
        for path in (*programs.files, library, SCRIPT, model):
            link.put(path, f"{work}/{path.name}")
        tap = environment(f"{work}/{library.name}", f"{work}/record", f"/usr/lib/{delegate}")
        exports = shlex.join(map("=".join, tap.items()))
        steps = both_programs("./classify", SCRIPT.name, f"--delegate={delegate}", model.name)
        start = f"cd {work} && mkdir record && chmod +x classify && export {exports}"
        done = link.run(f"{start}; {steps}", timeout=600)
        assert done.ok, done.stderr
        (tmp_path / "record").mkdir()
        for name in link.run(f"ls {work}/record").stdout.split():
            link.get(f"{work}/record/{name}", tmp_path / "record" / name)
    check(tmp_path / "record", done.stdout, model, (29, 31))
