"""The tap in a container. tests/app/test_matrix.py takes it to the emulated arm64 board."""

import shlex
import subprocess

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
