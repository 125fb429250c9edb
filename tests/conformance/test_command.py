"""``pytest-npu conformance`` as users run it, on a few cases each time."""

import json
import sys
from collections import Counter

import numpy as np
import pytest

from fixtures.sim import DIGITS
from pytest_npu.model.tflite.build import GraphBuilder

DEPTHWISE = "DEPTHWISE_CONV_2D"


@pytest.fixture
def conformance(pytester):
    def run(*args):
        record = pytester.path / "run.json"
        record.unlink(missing_ok=True)
        command = (sys.executable, "-m", "pytest_npu", "conformance", "-p", "no:randomly")
        result = pytester.run(*command, f"--npu-report={record}", *args, timeout=900)
        result.text = "\n".join(result.outlines + result.errlines)
        result.tests = json.loads(record.read_text())["tests"] if record.exists() else []
        result.cases = [test["conformance"] for test in result.tests if test.get("conformance")]
        result.table = Counter((case["operator"], case["outcome"]) for case in result.cases)
        return result

    return run


def quick(*operators):
    return ["--quick", *(f"--operator={name}" for name in operators)]


def test_a_healthy_board_is_right_wherever_it_takes_a_case(conformance, pytester):
    pytester.makeini(
        "[pytest]\nnpu_board = sim-imx95\nnpu_models = *.tflite\nnpu_baseline = none.json\n"
        "filterwarnings = error"
    )
    result = conformance(*quick("ADD", "FULLY_CONNECTED", "SOFTMAX"), "-k", "not uint8")
    assert result.ret == 0
    assert set(result.table) == {
        ("ADD", "npu-right"),
        ("FULLY_CONNECTED", "npu-right"),
        ("SOFTMAX", "cpu"),
    }
    assert all(test["id"].startswith("conformance::test_operator[") for test in result.tests)
    assert {len(test["models"]) for test in result.tests} == {1}
    result.stdout.re_match_lines([r" +operator +NPU and right +CPU", r" +SOFTMAX +- +1 "])


def test_only_the_bad_operator_is_wrong_and_its_model_is_kept(conformance, pytester):
    fault = f"--npu-fault=bad-op:{DEPTHWISE}"
    result = conformance("--board=sim-imx95", fault, *quick(DEPTHWISE, "CONV_2D"), "-k", "channel")
    assert result.ret == 1
    assert result.table == {(DEPTHWISE, "npu-wrong"): 4, ("CONV_2D", "npu-right"): 4}
    assert "parity-mismatch" in result.text
    assert len(list(pytester.path.glob(f"npu-artifacts/conformance/{DEPTHWISE}-*.tflite"))) == 4


def test_expected_outcomes_gate_in_both_directions(conformance, pytester):
    path = pytester.path / "expected.txt"
    common = ["--board=sim-imx95", f"--expected={path}", *quick("ADD", "PAD", "MAX_POOL_2D")]
    common += ["-k", "uint8"]
    assert conformance(*common, "--npu-fault=bad-op:ADD", "--update-expected").ret == 0
    recorded = path.read_text()
    assert [line.split()[2] for line in recorded.splitlines()[2:]] == [
        "npu-wrong",
        "npu-right",
        "npu-right",
    ]

    same = conformance(*common, "--npu-fault=bad-op:ADD")
    assert same.ret == 0
    same.assert_outcomes(passed=2, xfailed=1)

    news = conformance(*common, "--npu-fault=rejects:PAD")
    news.assert_outcomes(passed=1, failed=2)
    assert "NPU and right, but expected: NPU and wrong" in news.text
    assert "CPU, but expected: NPU and right" in news.text
    assert path.read_text() == recorded


def test_a_board_with_no_case_on_its_npu_fails_and_is_not_recorded(conformance, pytester):
    result = conformance(
        *("--board=sim-imx95", "--board=sim-imx93", "-n2", *quick("SOFTMAX")),
        *("--expected=expected.txt", "--update-expected", "--junitxml=junit.xml"),
    )
    assert result.ret == 1
    result.assert_outcomes(passed=4, failed=1)
    assert "No case ran on the NPU of sim-imx95" in (pytester.path / "junit.xml").read_text()
    lines = (pytester.path / "expected.txt").read_text().splitlines()[2:]
    assert [line.split()[::2] for line in lines] == [["sim-imx93", "npu-right"]] * 2


def test_cases_are_converted_where_the_bsp_needs_that(conformance):
    result = conformance("--board=sim-imx95-bsp6.12", *quick("ADD", "TANH"), "-k", "not uint8")
    assert result.ret == 0
    assert result.table == {("ADD", "npu-right"): 1, ("TANH", "cpu"): 1}


def test_a_users_model_is_cut_up_and_the_npu_is_powered_once(conformance, pytester):
    pytester.makefile(".txt", expected="sim-imx95 SOFTMAX-* cpu\nsim-imx95 GONE-* crash")
    pytester.makepyfile(
        idle="""
        import time
        def pytest_runtest_teardown(item):
            time.sleep(1.2 if "op0" in item.name else 0)
        """
    )
    result = conformance(
        *("--board=sim-imx95", f"--model={DIGITS}", "--expected=expected.txt", "-p", "idle")
    )
    assert result.ret == 0
    assert [case["outcome"] for case in result.cases].count("npu-right") == 11
    kernel = "".join(test["logs"].get("kernel") or "" for test in result.tests)
    assert kernel.count("is now up") == 1
    result.stdout.fnmatch_lines(["1 line of *expected.txt fit no case:", "*line 2: GONE-*"])


def test_a_crash_costs_one_case(conformance):
    result = conformance("--board=sim-imx95", "--npu-fault=segfault", *quick("ADD", "TANH"))
    assert result.ret == 1
    assert result.table == {("ADD", "crash"): 2, ("TANH", "cpu"): 2}


def test_a_dead_board_or_a_failure_only_in_its_log_is_a_crash(conformance, pytester):
    pytester.makepyfile(
        trouble="""
        import pytest
        def pytest_itemcollected(item):
            if "ADD-int8" in item.name:
                item.add_marker(pytest.mark.npu_fault("kernel-panic"))
        @pytest.fixture(autouse=True)
        def complain(request, npu_board):
            if "PAD-int8" in request.node.name:
                line = "remoteproc remoteproc0: crash detected in neutron-rproc: type watchdog"
                npu_board.run(f"echo '{line}' | tee /dev/kmsg", check=True)
        """
    )
    result = conformance("--board=sim-imx95", "-p", "trouble", *quick("ADD", "PAD"))
    assert [case["outcome"] for case in result.cases] == ["crash", "npu-right"] * 2
    assert "kernel-panic" in result.text
    assert "remoteproc-crash" in result.cases[2]["detail"]


def test_a_run_whose_cases_are_all_skipped_fails(conformance, pytester):
    graph = GraphBuilder()
    model = graph.build(graph.op("Mine", [graph.input([4])], custom=b""))
    (pytester.path / "custom.tflite").write_bytes(model.data)
    result = conformance("--board=sim-imx95", "--model=custom.tflite")
    assert result.ret == 1
    assert "all were skipped" in result.text


def test_a_case_that_a_dead_npu_would_pass_is_not_called_right(conformance, pytester):
    graph = GraphBuilder()
    source = graph.input((1, 4, 4, 16), "int8", scale=0.001)
    model = graph.build(
        graph.op("ADD", [source, source], graph.tensor((1, 4, 4, 16), "int8", scale=9))
    )
    (pytester.path / "flat.tflite").write_bytes(model.data)
    result = conformance("--board=sim-imx95", "--model=flat.tflite")
    assert result.ret == 1
    assert result.table == {("ADD", "inconclusive"): 1}

    pytester.makefile(".txt", expected="sim-imx95 * inconclusive")
    excused = conformance("--board=sim-imx95", "--model=flat.tflite", "--expected=expected.txt")
    assert excused.ret == 1
    assert "No case ran on the NPU of sim-imx95 with a conclusive result" in excused.text


def test_a_file_with_no_line_for_the_board_is_pointed_out(conformance, pytester):
    pytester.makefile(".txt", expected="sim_imx95 ADD-* npu-right")
    result = conformance("--board=sim-imx95", "--expected=expected.txt", *quick("ADD"))
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*expected.txt has no line for sim-imx95."])


def test_the_projects_models_and_baseline_are_left_out_of_addopts_too(conformance, pytester):
    (pytester.path / "net.tflite").write_bytes(DIGITS.read_bytes())
    pytester.makeini(
        "[pytest]\naddopts = --npu-models=*.tflite --npu-baseline=base.json --npu-update-baseline"
    )
    result = conformance("--board=sim-imx95", "-n1", *quick("ADD"))
    result.assert_outcomes(passed=2)
    assert not (pytester.path / "base.json").exists()


def test_a_board_that_loads_nothing_says_why_once(conformance):
    result = conformance("--board=sim-imx95", "--npu-fault=delegate-missing", *quick("ADD", "PAD"))
    assert result.ret == 1
    result.assert_outcomes(errors=1, skipped=3)
    assert "delegate-missing" in result.text


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ([], 2, "needs --board NAME"),
        (["--board=sim-imx95", "--update-expected"], 2, "needs --expected FILE"),
        (["--board=sim-imx95", "--npu-baseline=b.json", *quick("ADD")], 2, "has --expected FILE"),
        (["--board=sim-imx95", "--model=."], 2, "is a folder"),
        (["--board=imx95-evk", *quick("ADD")], 2, "--npu-host"),
        (["--board=sim-imx95", "--npu-fault=no-boot", *quick("ADD")], 75, "1 skipped, 1 error"),
    ],
)
def test_a_run_that_cannot_start_says_why(conformance, args, status, words):
    result = conformance(*args)
    assert result.ret == status
    assert words in result.text
    assert "Traceback" not in result.text


def test_an_arg_max_over_thousands_of_values_is_judged(conformance, pytester):
    graph = GraphBuilder()
    values, result = graph.input((1, 2304, 17), "int8", scale=0.1), graph.tensor((1, 17), "int32")
    graph.op("ARG_MAX", [values, graph.constant(np.int32([1]))], [result], output_type=2)
    (pytester.path / "m.tflite").write_bytes(graph.build([result], "m.tflite").data)
    options = ("--board=sim-imx93", "--model=m.tflite")
    assert conformance(*options).table == {("ARG_MAX", "npu-right"): 1}
    assert conformance(*options, "--npu-fault=bad-op:ARG_MAX").table == {
        ("ARG_MAX", "npu-wrong"): 1
    }
