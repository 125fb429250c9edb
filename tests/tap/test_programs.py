"""What the tap records of real programs, on LiteRT from Python and on TFLite's C library."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from fixtures.app import NO_DEVICE
from fixtures.app.tapped import disk_bytes
from fixtures.sim import DIGITS, YOLO, simulated
from pytest_npu.checks.delegation.measure import measure_delegation
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import cut
from pytest_npu.sim import converter
from pytest_npu.stacks import get_stack
from pytest_npu.tap import environment, fingerprint, read_record

both = pytest.mark.parametrize("kind", ["native", "python"])
PRELUDE = """
import os, sys, numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate
delegate = load_delegate(sys.argv[1])
def load(path):
    interpreter = Interpreter(path, experimental_delegates=[delegate], num_threads=1)
    interpreter.allocate_tensors()
    return interpreter
"""


def script(tap, text, *words):
    return [sys.executable, "-c", PRELUDE + text, tap.programs.delegate, *words]


def only_graph(done):
    assert done.record.doubts == ()
    (graph,) = done.record.graphs
    return graph


def untapped(command, **env):
    env = {**os.environ, **NO_DEVICE, **env}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def largest_error(path, graph):
    """Recompute each partition on the CPU from the inputs that it really got."""
    model, worst = Model.load(path), 0
    for sample in graph.samples:
        for inputs, outputs in zip(sample.inputs, sample.outputs, strict=True):
            kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            part = cut(model, inputs, outputs).data
            cpu = Interpreter(model_content=part, experimental_op_resolver_type=kernels)
            cpu.allocate_tensors()
            for tensor, value in zip(cpu.get_input_details(), inputs.values(), strict=True):
                cpu.set_tensor(tensor["index"], value)
            cpu.invoke()
            for tensor, value in zip(cpu.get_output_details(), outputs.values(), strict=True):
                worst = max(
                    worst, np.abs(cpu.get_tensor(tensor["index"]) - value.astype(int)).max()
                )
    return worst


@both
def test_mobilenet_has_29_of_31_operators_on_the_npu(tap, kind, public_model):
    path = public_model("mobilenet_v1_0.25_128_quant")
    graph = only_graph(tap.run(tap.classify(kind, "--frames=2", path)))
    assert (graph.delegated, graph.operators, graph.inferences) == (29, 31, 2)
    share = measure_delegation(
        Model.load(path), None, get_stack("generic"), placements={0: graph.placement}
    )
    assert (share.npu_ops, share.total_ops) == (29, 31)


@both
def test_a_healthy_run(tap, kind):
    command = tap.classify(kind, "--frames=40", DIGITS)
    done = tap.run(command, USE_GPU_INFERENCE="1")
    graph = only_graph(done)
    assert done.out == untapped(command)
    assert done.record.libraries == (str(tap.programs.delegate),)
    assert (done.record.created, done.record.failed_loads) == (1, ())
    assert (graph.fingerprint,) == fingerprint(Model.load(DIGITS))
    assert (graph.path, graph.environment) == (str(DIGITS), {"USE_GPU_INFERENCE": "1"})
    assert (graph.loads, graph.prepared, graph.undone, graph.inferences) == (1, 1, 0, 40)
    assert {(it.jobs, it.failed, it.unfinished) for it in graph.partitions} == {(40, 0, 0)}
    times = (graph.first_ms, *graph.times_ms)
    assert (len(times), max(times)) == (40, graph.slowest_ms)
    assert sum(times) == pytest.approx(sum(it.total_ms for it in graph.partitions))


@pytest.mark.parametrize(("fault", "wrong"), [({}, False), ({"EMULATED_NPU_BAD_OP": "all"}, True)])
def test_every_partition_can_be_recomputed_from_its_sample(tap, fault, wrong):
    graph = only_graph(tap.run(tap.classify("python", "--frames=3", YOLO), **fault))
    assert len(graph.partitions) > 1
    assert [sample.inference for sample in graph.samples] == [0, 1, 2]
    assert (largest_error(YOLO, graph) > 0) == wrong


def test_samples_span_the_run_and_all_the_frames_of_a_loop(tap):
    short, long = (
        tap.run(tap.classify("native", f"--frames={frames}", "--distinct=4", DIGITS))
        for frames in (300, 3000)
    )
    graph = only_graph(long)
    kept = [sample.inference for sample in graph.samples]
    assert (len(kept), len(graph.times_ms), graph.inferences) == (15, 1022, 3000)
    assert max(np.diff([*kept, 3000])) < 3000 / 6
    assert len({next(iter(it.inputs[0].values())).tobytes() for it in graph.samples}) == 4
    assert disk_bytes(long.folder) == disk_bytes(short.folder)


@both
def test_two_models_in_two_threads(tap, kind):
    record = tap.run(tap.classify(kind, "--frames=7", "--from-buffer", DIGITS, YOLO, DIGITS)).record
    digits, yolo = Model.load(DIGITS), Model.load(YOLO)
    seen = {
        model: [(run.loads, run.inferences, run.path) for run in subgraphs[0]]
        for model, subgraphs in record.assign([digits, yolo]).items()
    }
    assert seen == {digits: [(2, 14, None)], yolo: [(1, 7, None)]}


def test_workers_of_a_shell_script_add_up_and_take_no_more_disk(tap):
    worker = shlex.join(map(str, tap.classify("native", "--loads=2", DIGITS)))
    one = tap.run(["sh", "-c", worker])
    many = tap.run(["sh", "-c", f"cd /; for n in 1 2 3 4 5 6; do {worker} & done; wait"])
    graph = only_graph(many)
    assert (graph.loads, graph.inferences, graph.undone) == (12, 240, 0)
    assert disk_bytes(many.folder) == disk_bytes(one.folder)


def test_one_delegate_for_two_interpreters_across_a_fork(tap):
    text = """
digits, yolo = load(sys.argv[2]), load(sys.argv[3])
digits.invoke(), yolo.invoke()
if os.fork():
    os.wait()
    os.environ["USE_GPU_INFERENCE"] = "1"
    load(sys.argv[2]).invoke()
else:
    os.closerange(3, 1000)
    os.open("/dev/null", os.O_WRONLY)
    digits.invoke()
    os._exit(0)
"""
    record = tap.run(script(tap, text, DIGITS, YOLO)).record
    assert [(Path(run.path), run.inferences, run.environment) for run in record.graphs] == [
        (DIGITS, 2, {}),
        (YOLO, 1, {}),
        (DIGITS, 1, {"USE_GPU_INFERENCE": "1"}),
    ]


def test_every_subgraph_and_custom_operator_has_the_fingerprint_of_its_file(tap, public_model):
    names = ("multi_subgraphs_while", "okay_nabu_v2", "lyra_quantizer", "person_detect_vela")
    names += ("mnist_lstm_int8", "ds_cnn_s_neutron_mcxn", "mobilenet_v1_0.25_128_quant_edgetpu")
    paths = [public_model(name) for name in names]
    text = "for path in sys.argv[2:]: Interpreter(path, experimental_delegates=[delegate])"
    record = tap.run(script(tap, text, *paths)).record
    absent = Model.load(DIGITS)
    assigned = record.assign([*map(Model.load, paths), absent])
    assert assigned.pop(absent) == {}
    for model, subgraphs in assigned.items():
        found = [[run.fingerprint for run in runs] for runs in subgraphs.values()]
        assert found == [[it] for it in fingerprint(model)]


@both
def test_a_failed_job_that_is_swallowed(tap, kind):
    done = tap.run(tap.classify(kind, "--swallow", "--frames=5", YOLO), EMULATED_NPU_FAILS="2")
    graph = only_graph(done)
    assert (graph.failed_jobs, graph.partitions[1].status, graph.inferences) == (1, 1, 4)
    assert [sample.inference for sample in graph.samples] == [1, 2, 3, 4]


def test_the_runtime_falls_back_after_a_failed_job(tap):
    done = tap.run(
        tap.classify("native", "--fall-back", "--swallow", DIGITS), EMULATED_NPU_FAILS="1"
    )
    graph = only_graph(done)
    assert (graph.failed_jobs, graph.undone, graph.inferences) == (1, 1, 0)


def test_a_resize_prepares_again_and_is_no_loss_of_the_delegate(tap):
    text = """
interpreter = load(sys.argv[2])
interpreter.invoke()
source = interpreter.get_input_details()[0]
interpreter.resize_tensor_input(source["index"], [2, *source["shape"][1:]])
interpreter.allocate_tensors()
interpreter.invoke()
"""
    model = Model.load(DIGITS)
    runs = tap.run(script(tap, text, DIGITS)).record.assign([model])[model][0]
    assert sum(run.prepared for run in runs) >= 2
    assert not any(run.undone for run in runs)
    firsts = [next(iter(sample.inputs[0].values())) for run in runs for sample in run.samples]
    assert [len(value) for value in firsts] == [1, 2]


def test_partitions_that_cannot_be_prepared(tap):
    graph = only_graph(tap.run(tap.classify("python", DIGITS), status=1, EMULATED_NPU_UNFIT="1"))
    assert (graph.prepare_failures > 0, graph.inferences) == (True, 0)


@both
def test_nothing_delegated_and_no_inference(tap, kind):
    graph = only_graph(tap.run(tap.classify(kind, DIGITS), EMULATED_NPU_REJECTS="all"))
    assert (graph.partitions, graph.loads) == ((), 1)
    graph = only_graph(tap.run(tap.classify(kind, "--frames=0", DIGITS)))
    assert (graph.delegated, graph.inferences, graph.first_ms) == (11, 0, None)


def test_a_kill_keeps_the_record_and_shows_the_job_that_hung(tap):
    def uptime():
        return float(Path("/proc/uptime").read_text().split()[0])

    before = uptime()
    with tap.start(tap.classify("native", "--forever", YOLO), EMULATED_NPU_HANGS="30") as process:
        try:
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline and not any(
                sum(it.jobs + it.unfinished for it in graph.partitions) == 30
                and graph.unfinished_since
                for graph in read_record(process.folder).graphs
            ):
                time.sleep(0.02)
        finally:
            process.send_signal(signal.SIGKILL)
    (graph,) = read_record(process.folder).graphs
    assert sum(it.unfinished for it in graph.partitions) == 1
    assert len(graph.samples) == graph.inferences == 29 // len(graph.partitions)
    assert before <= graph.unfinished_since[0] <= uptime() + 0.01


def on_simulated_board(tap, folder, board, model, *faults):
    """Its delegate is in no library, so the script hands it to the tap."""
    text = """
import ctypes
ctypes.CDLL(None).pytest_npu_tap_watch(ctypes.c_void_p(delegate._get_native_delegate_pointer()))
interpreter = load(sys.argv[2])
for frame in range(3):
    interpreter.tensor(interpreter.get_input_details()[0]["index"])().flat = range(frame, 99, 7)
    try:
        interpreter.invoke()
    except RuntimeError:
        pass
"""
    (folder / "script.py").write_text(PRELUDE + text)
    with simulated(board, *faults) as rig:
        delegate = rig.machine.hardware.delegate
        settings = environment(str(tap.library), str(folder), delegate)
        words = ["env", *map("=".join, settings.items()), "python3", folder / "script.py"]
        done = rig.bring_up().run(shlex.join(map(str, [*words, delegate, model])), timeout=120)
    assert done.ok, done.stderr
    (graph,) = read_record(folder).graphs
    return graph


@pytest.mark.parametrize(
    ("faults", "failed", "wrong"),
    [((), 0, False), (("npu-timeout",), 3, False), (("bad-op:CONV_2D",), 0, True)],
)
def test_a_simulated_board_with_its_faults(tap, tmp_path, faults, failed, wrong):
    graph = on_simulated_board(tap, tmp_path, "sim-imx8mp", DIGITS, *faults)
    assert (graph.delegated, graph.failed_jobs, graph.inferences) == (12, failed, 3 - failed)
    assert (largest_error(DIGITS, graph) > 16) == wrong


def test_a_converted_models_scratch_memory_is_not_sampled(tap, tmp_path):
    path = tmp_path / "converted.tflite"
    assert converter.main([f"--input={DIGITS}", f"--output={path}", "--target=imx95"]) == 0
    graph, model = on_simulated_board(tap, tmp_path, "sim-imx95", path), Model.load(path)
    assert (graph.fingerprint,) == fingerprint(model)
    (node,) = (op for op in model.subgraphs[0].operators if op.is_custom)
    kept = {tensor for outputs in graph.samples[0].outputs for tensor in outputs}
    assert model.subgraphs[0].tensors[node.outputs[-1]].name == "NeutronScratch"
    assert (bool(kept), node.outputs[-1] in kept) == (True, False)
