"""The markers, baselines and reports, on a script that runs on the simulated boards."""

import json
import shutil

import pytest

from fixtures.app import SCRIPT
from fixtures.project import by_name
from fixtures.sim import DIGITS, YOLO, simulated
from pytest_npu.board.catalog import load_profile
from pytest_npu.model import Model
from pytest_npu.stacks import all_stacks
from pytest_npu.stacks.convert import convert

# pytester unloads whatever a test imports first, and the registry would keep the old stacks.
all_stacks()

HEAD = f"""
import shutil
from pytest_npu import BoardError, CheckFailed, UsageError
SCRIPT = {str(SCRIPT)!r}
YOLO = {str(YOLO)!r}
NAME = Path(MODEL).name

@pytest.fixture
def line(npu_board):
    return f"python3 classify.py --frames=6 --delegate={{npu_board.info.delegate}}"

@pytest.fixture
def classify(npu_app, line):
    def run(words=NAME, files=(MODEL,), **options):
        return npu_app.run(f"{{line}} {{words}}", files=[SCRIPT, *files], **options)
    return run
"""
WATCHED = """
@requires_delegation(min_ratio=0.9, by="macs")
@requires_parity
@requires_latency(max_ms=1000)
def test_passed_with_an_interpreter_of_the_same_model(classify, npu_interpreter):
    npu_interpreter(MODEL).benchmark(runs=5, cpu=False)
    run = classify()
    (model,) = run.models
    assert (run.returncode, model.name, model.inferences) == (0, MODEL, 6)
    assert model.latency.runs == 5 and model.assert_parity(max_steps=200).samples == 6
    assert "checksum" in run.stdout and "Vx delegate" in run.stderr
    for options in ({"deep": True}, {"per_output": {"misspelt": {"max_steps": 1}}}):
        with pytest.raises(UsageError):
            model.compare(**options)

def test_failed_though_the_test_used_the_npu(npu_app, npu_interpreter):
    npu = npu_interpreter(MODEL)
    npu.run(*zeros(npu))
    assert npu_app.run(["true"]).models == []

@requires_delegation(min_ratio=0)
def test_passed_on_the_cpu(npu_app):
    (model,) = npu_app.run(["true"], files=[MODEL]).models
    assert (model.delegation.ratio, model.inferences, model.latency) == (0, 0, None)

def test_failed_forgiven_on_the_cpu(npu_app, npu_board):
    npu_board.forgive()
    npu_app.run(["true"])

def test_failed_gpu(npu_app, line):
    npu_app.run(f"USE_GPU_INFERENCE=1 {line} {NAME}", files=[SCRIPT, MODEL])

@npu_fault("npu-timeout")
def test_failed_swallowed(classify):
    classify(f"--swallow {NAME}")

@npu_fault("npu-timeout")
def test_passed_swallowed_and_forgiven(classify, npu_board):
    npu_board.forgive()
    assert classify(f"--swallow {NAME}").models[0].inferences == 0

@npu_fault("delegate-missing")
def test_failed_missing(classify):
    classify(f"--swallow {NAME}")

@npu_fault("hang")
def test_failed_hung_service(npu_app, line):
    with npu_app.start(f"{line} {NAME}", files=[SCRIPT, MODEL]) as service:
        service.wait_for("Vx delegate")
        time.sleep(5)

@npu_fault("segfault")
def test_failed_crash(classify):
    assert classify(check=False).returncode == 139

@npu_fault("kernel-panic")
def test_failed_panic(classify):
    classify()

@npu_fault("bad-op:CONV_2D")
def test_failed_unread(classify):
    classify().models[0].compare()

@requires_parity
def test_failed_one_picture(classify):
    run = classify(f"--distinct=1 {NAME}")
    assert run.models[0].compare(max_steps=3).status == "inconclusive"

@requires_latency(min_speedup=1)
def test_failed_speedup(classify):
    classify()

def test_passed_undeclared(npu_app, npu_board, line):
    npu_board.put(MODEL, "/opt/shipped.tflite")
    (model,) = npu_app.run(f"{line} /opt/shipped.tflite", files=[SCRIPT]).models
    assert model.name.endswith("/opt/shipped.tflite") and model.assert_parity()

@requires_delegation(min_ratio=0.5)
@npu_fault("rejects:SOFTMAX")
def test_failed_from_a_buffer(npu_app, line):
    shutil.copy(MODEL, "model.bin")
    npu_app.run(f"{line} --from-buffer model.bin", files=[SCRIPT, "model.bin"])

def test_failed_never_stopped(npu_app):
    npu_app.start("echo ready; sleep 100").wait_for("ready")

def test_failed_behind_a_pipe(npu_app):
    npu_app.run("python3 -c '{}[1]' 2>&1 | tee log")

def test_passed_with_a_strange_error(classify):
    classify(f"{NAME}; python3 -c '{{}}[2]'", check=False)

def test_passed_with_a_strange_error_forgiven(classify, npu_board):
    npu_board.forgive()
    classify(f"{NAME}; echo ERROR: no camera")

def test_passed_probe(classify):
    classify(f"--frames=1 {NAME}")

def test_passed_sampled(classify):
    parity = classify(f"--frames=200 {NAME}").models[0].assert_parity()
    coverage = f"{parity.samples} of 200 inferences compared"
    assert parity.samples <= 15 and coverage in parity.summary and coverage in parity.message

def test_passed_unwatched(npu_app, line):
    (model,) = npu_app.run(f"unset LD_PRELOAD; {line} {NAME}", files=[SCRIPT, MODEL]).models
    assert (model.inferences, model.delegation.ratio) == (None, None)
"""
UNWATCHED = """
@requires_delegation(min_ratio=0.5)
def test_passed_by_the_count(classify):
    assert classify().models[0].compare().status == "inconclusive"

def test_failed_second_model(classify):
    classify(files=[MODEL, YOLO])

def test_failed_second_model_of_one_size(classify):
    Path("twin.tflite").write_bytes(Path(MODEL).read_bytes() + bytes(16))
    classify(files=[MODEL, "twin.tflite"])

def test_failed_on_the_cpu(npu_app, npu_interpreter):
    npu = npu_interpreter(MODEL)
    with npu_app.start("echo ready; sleep 100", files=[MODEL]) as service:
        service.wait_for("ready")
        npu.run(*zeros(npu))

@npu_fault("needs-conversion")
def test_failed_nothing_taken(classify):
    classify()

@npu_fault("npu-timeout")
def test_failed_swallowed(classify):
    classify(f"--swallow {NAME}")

@requires_delegation(min_ratio=0.5)
def test_failed_no_model(classify):
    shutil.copy(MODEL, "model.bin")
    classify("model.bin", files=["model.bin"])
"""
BY_THE_KERNEL = """
def test_passed_unmarked(classify):
    classify(files=[MODEL, YOLO])

@requires_delegation
def test_failed_marked(classify):
    classify(files=[MODEL, YOLO])
"""
CONVERTED = """
@requires_delegation(min_ratio=0.9)
@requires_parity
def test_passed_healthy(classify):
    files = [FILE, SOURCE]
    (model,) = classify(f"--frames=8 {FILE}", files=files).models
    assert (model.name, model.delegation.source) == (FILE, SOURCE)

@requires_parity
@npu_fault(f"bad-op:{MIDDLE}")
def test_failed_wrong(classify):
    classify(f"--frames=8 {FILE}", files=[FILE])
"""


def check(texts, phrases):
    for name, wanted in phrases.items():
        text = texts[f"test_failed_{name}"]
        assert [phrase for phrase in wanted if phrase not in text] == [], text


def test_a_watched_script(project):
    project.tests(HEAD + WATCHED)
    reports = [f"--npu-report=run.{kind}" for kind in ("json", "html", "md")]
    baseline = ("--npu-baseline=base.json", "--npu-update-baseline")
    result = project.run("--board=sim-imx8mp", *reports, *baseline)
    check(
        by_name(result),
        {
            "though_the_test_used_the_npu": ["never loaded the delegate", "program  true"],
            "forgiven_on_the_cpu": ["delegate-not-loaded"],
            "gpu": ["gpu-not-npu", "USE_GPU_INFERENCE=1"],
            "swallowed": ["an error for 6 of 6 jobs", "npu-timeout", "[galcore]"],
            "missing": ["never loaded the delegate", "there is no such file"],
            "hung_service": ["never ended", "npu-timeout"],
            "crash": ["crashed in a job", "runtime-crash"],
            "panic": ["kernel-panic"],
            "unread": ["parity-mismatch", "never looked at this result"],
            "one_picture": ["inconclusive", "several frames"],
            "speedup": ["speedup over the board's CPU is unknown", "the NPU's jobs only"],
            "from_a_buffer": ["delegation-unknown", "name it in models="],
            "never_stopped": ["never loaded the delegate"],
            "behind_a_pipe": ["did not catch an exception", "program-failed", "KeyError: 1"],
        },
    )
    caveats = {row["name"]: row["npu"]["caveats"] for row in result.rows if row["npu"]["caveats"]}
    assert "judged by the logs and the kernel" in caveats.pop("test_passed_unwatched")[-1]
    assert "only one inference ran on the NPU" in caveats.pop("test_passed_probe")[0]
    assert caveats == {
        "test_passed_with_a_strange_error": [
            "the logs have an error that no rule knows: KeyError: 2"
        ]
    }
    assert "doctor" not in result.texts["test_failed_behind_a_pipe"]
    for shown in (result.text, *((project.path / f"run.{k}").read_text() for k in ("html", "md"))):
        assert "(program)" in shown.replace("\\", "") and "(NPU jobs)" in shown.replace("\\", "")

    # The program is slower than its own entry, and is not held to the interpreter's.
    stored = json.loads((project.path / "base.json").read_text())
    (board,) = stored["boards"].values()
    models = board["tests"]["test_it.py::test_passed_with_an_interpreter_of_the_same_model"]
    assert list(models) == [str(DIGITS), f"{DIGITS} (program)"]
    models[str(DIGITS)]["median_ms"] = 10_000
    project.write("base.json", json.dumps(stored))
    slow = ("--npu-fault=latency:60", "-k", "same_model or unwatched", "--npu-strict")
    result = project.run("--board=sim-imx8mp", baseline[0], *slow)
    result.assert_outcomes(failed=2)
    assert "latency of the NPU's jobs rose" in result.text and "--npu-strict forbids" in result.text


def test_a_host_with_no_compiler(project):
    project.write(
        "conftest.py",
        """
        import pytest_npu.tap.build
        pytest_npu.tap.build._compilers = lambda machine: ()
        """,
    )
    project.tests(HEAD + UNWATCHED)
    result = project.run("--board=sim-imx95")
    check(
        by_name(result),
        {
            "on_the_cpu": ["Nothing shows that the program used the NPU", "no working C compiler"],
            "second_model": [f"Nothing shows that the program used the NPU for {YOLO}"],
            "second_model_of_one_size": [
                f"Nothing shows that the program used the NPU for {DIGITS}"
            ],
            "nothing_taken": ["0 of 12 operators"],
            "swallowed": ["npu-timeout"],
            "no_model": ["NPU delegation is not known"],
        },
    )
    caveat = " ".join(result.rows[0]["npu"]["caveats"])
    assert "whether an inference ran" in caveat and caveat.count("no working C compiler") == 1
    assert "shows no graph" not in result.text

    # This delegate prints no count, and the kernel does not say which model ran.
    project.tests(HEAD + BY_THE_KERNEL)
    result = project.run("--board=sim-imx8mp")
    check(by_name(result), {"marked": ["does not say on which of the models"]})
    assert "NOT KNOWN whether a model ran" in result.text and "NOTHING RAN" not in result.text


@pytest.mark.parametrize("board", ["sim-imx95", "sim-imx93", "sim-imx8mp", "sim-imx95-bsp6.12"])
def test_a_wrong_operator_in_the_middle_of_mobilenet(project, public_model, board):
    source = Model.load(shutil.copy(public_model("mobilenet_v1_0.25_128_quant"), "net.tflite"))
    graph, files = source.subgraphs[0], ["net.tflite"] * (board != "sim-imx95-bsp6.12")
    if board in ("sim-imx93", "sim-imx95-bsp6.12"):
        with simulated(board) as control:
            converted = convert(source, control.stack, load_profile(board), None, None).model
        (project.path / "net_converted.tflite").write_bytes(converted.data)
        files.append("net_converted.tflite")
    middle = graph.tensors[graph.operators[14].outputs[0]].name
    for number, file in enumerate(files):
        names = f"FILE, SOURCE, MIDDLE = {file!r}, 'net.tflite', {middle!r}\n"
        tests = CONVERTED.replace("(classify)", f"_{number}(classify)")
        project.tests(HEAD + names + tests, f"test_{number}.py")
    texts = by_name(project.run(f"--board={board}", "--npu-strict"))
    check(texts, {f"wrong_{number}": ["parity-mismatch"] for number in range(len(files))})
