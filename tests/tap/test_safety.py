"""The tap changes no result: not with layouts that it does not know, nor with no room."""

import shlex
import subprocess

import pytest

from fixtures.app import compiler
from fixtures.sim import DIGITS, YOLO
from pytest_npu.tap import read_record
from pytest_npu.tap.build import FLAGS, SOURCE


@pytest.fixture(scope="module")
def command(tap):
    return tap.classify("native", "--frames=3", YOLO)


@pytest.fixture(scope="module")
def answer(tap, command):
    return tap.run(command, LD_PRELOAD="").out


def altered(tap, gcc, old, new):
    """A tap whose source differs, which stands in for a runtime that does."""
    assert SOURCE.read_text().count(old) == 1
    return tap.but(library=gcc("tap.so", SOURCE.read_text().replace(old, new), *FLAGS, "-w"))


@pytest.mark.parametrize(
    ("old", "new", "doubt"),
    [
        ("void *rest[4];", "void *rest[5];", "runtime's graph"),
        (
            "    int type;\n    char *data;",
            "    void *more; int type; char *data;",
            "runtime's graph",
        ),
        ("    size_t tensors_size;", "    size_t more, tensors_size;", "runtime's graph"),
        ("    void *user_data, *builtin_data;", "void *builtin_data, *user_data;", "partitions"),
        ("{ void *data; Prepare prepare; }", "{ void *data, *more; Prepare prepare; }", "opaque"),
    ],
    ids=["tensor's size", "tensor", "context", "node", "delegate"],
)
def test_an_unknown_layout_is_left_alone(tap, gcc, command, answer, old, new, doubt):
    done = altered(tap, gcc, old, new).run(command)
    assert (done.out, done.record.graphs) == (answer, ())
    assert doubt in done.record.doubts[0]


def test_more_subgraphs_than_slots_is_a_doubt(tap):
    worker = shlex.join(map(str, tap.classify("native", "--frames=0", DIGITS)))
    loop = f"for n in $(seq 257); do USE_GPU_INFERENCE=$n {worker} || exit; done"
    record = tap.run(["sh", "-c", loop]).record
    assert (len(record.graphs), "more than 256" in record.doubts[0]) == (256, True)


def test_large_tensors_make_fewer_samples_or_none(tap, gcc):
    command = tap.classify("native", "--frames=50", DIGITS)
    size = (tap.run(command).folder / "sample-0-0").stat().st_size
    limit = "GRAPH_SAMPLE_BYTES = 32 << 20"
    (graph,) = (
        altered(tap, gcc, limit, f"GRAPH_SAMPLE_BYTES = {4 * size}").run(command).record.graphs
    )
    assert len(graph.samples) == 3
    (graph,) = altered(tap, gcc, limit, "GRAPH_SAMPLE_BYTES = 9").run(command).record.graphs
    assert [list(sample.inputs[0].values()) for sample in graph.samples] == [[None]]


def test_a_limit_on_file_size_raises_no_signal(tap, command, answer):
    done = tap.run(["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", *command])
    assert (done.out, done.record.graphs) == (answer, ())
    assert done.record.doubts


@pytest.mark.parametrize(("kib", "graphs"), [(4, 0), (40, 0), (56, 1)])
def test_a_full_disk(tap, command, answer, tmp_path, lacking, kib, graphs):
    private = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*private, "true"]).returncode:
        lacking("a mount namespace")
    small, copy = tmp_path / "small", tmp_path / "copy"
    small.mkdir()
    steps = (
        f'mount -t tmpfs -o size={kib}k none "$0" && LD_PRELOAD={tap.library} "$@" && '
        f'cp -r "$0" {copy}'
    )
    done = tap.run([*private, "sh", "-c", steps, small, *command], folder=small, LD_PRELOAD="")
    record = read_record(copy)
    assert (done.out, len(record.graphs), bool(record.doubts)) == (answer, graphs, not graphs)
    assert all((it.inferences, it.samples, it.samples_lost) == (3, (), 3) for it in record.graphs)


def test_under_the_address_and_undefined_behaviour_sanitizers(tap, gcc):
    checks = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    runtime = subprocess.check_output([compiler(), "-print-file-name=libasan.so"], text=True)
    checked = tap.but(library=gcc("tap.so", SOURCE.read_text(), *FLAGS, *checks))
    checked = checked.but(preload=runtime.strip())
    words = ("--frames=20", "--loads=2", "--swallow", DIGITS, YOLO)
    # The native runs also look for leaks. Python has leaks of its own.
    for command, env in [
        (tap.classify("native", *words), {"EMULATED_NPU_FAILS": "7"}),
        (tap.classify("native", "--fall-back", *words), {"EMULATED_NPU_FAILS": "7"}),
        (tap.classify("native", *words), {"EMULATED_NPU_REJECTS": "all"}),
        (tap.classify("python", *words), {"ASAN_OPTIONS": "detect_leaks=0"}),
    ]:
        done = checked.run(command, **env)
        assert [graph.loads for graph in done.record.graphs] == [2, 2]
        assert "Sanitizer" not in done.err
