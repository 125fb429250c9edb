import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.runs import (
    TYPES,
    board,
    case,
    delegation,
    entry,
    latency,
    model,
    parity,
    run,
    unloaded,
)
from pytest_npu.errors import UsageError
from pytest_npu.report.baseline import Baseline

KEY = "test_a.py::test_a"
UNKNOWN = {"npu_ops": None, "total_ops": None, "ratio": None, "operators": []}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "baseline.json"


@pytest.fixture
def record(path):
    def store(*entries, **limits):
        Baseline.load(path, missing_ok=True).update(run(*entries))
        return Baseline.load(path, **limits)

    return store


def counted_only(npu_ops):
    """As a vendor's summary line gives it: how many, but not which."""
    placed = delegation()
    operators = [{**op, "place": "unknown"} for op in placed["operators"]]
    return {**placed, "npu_ops": npu_ops, "operators": operators, "cpu_ops": []}


@pytest.mark.parametrize(
    ("now", "finding", "words"),
    [
        ({"delegation": delegation(cpu=[3, 4])}, "low-delegation", "NPU: FULLY_CONNECTED #3 ("),
        ({"delegation": delegation(cpu=[0])}, "low-delegation", "left the NPU: CONV_2D #0 (4 of"),
        ({"delegation": delegation(partitions=2)}, "low-delegation", "grew from 1 to 2"),
        ({"delegation": delegation(["ADD", *TYPES], [0, 5])}, "low-delegation", "1 more ADD"),
        ({"delegation": counted_only(2)}, "low-delegation", "2 operators left the NPU (2 of 5"),
        ({"delegation": UNKNOWN}, "low-delegation", "share is unknown"),
        ({"delegation": None}, "low-delegation", "share is unknown"),
        ({"parity": parity(0.45)}, "parity-mismatch", "grew from 20% to 45% of its limit"),
        ({"parity": parity(0.7, inputs_id="b")}, "parity-mismatch", "to 70%"),
        ({"parity": parity(None, "failed")}, "parity-mismatch", "from passed to failed"),
        ({"parity": parity(0.2, "inconclusive")}, "parity-mismatch", "to inconclusive"),
        ({"latency": latency(30)}, "too-slow", "rose from 10 ms to 30 ms (3.00x"),
        ({"latency": latency(13)}, "too-slow", "to 13 ms"),
    ],
)
def test_a_regression_is_an_error_with_its_reason(record, now, finding, words):
    (found,) = record(entry()).check(entry(KEY, model(**now)))
    assert (found.id, found.severity) == (finding, "error")
    assert words in found.cause


@pytest.mark.parametrize(
    "now",
    [
        {},
        {"delegation": delegation(cpu=[])},
        {"delegation": delegation(["ADD", *TYPES], cpu=[5]), "sha256": "cd" * 32},
        {"delegation": counted_only(4)},
        {"parity": parity(0.29)},
        {"parity": parity(0.0)},
        {"parity": parity(0.45, inputs_id="b")},
        {"latency": latency(11.9)},
        {"latency": latency(3)},
    ],
)
def test_noise_and_gains_pass(record, now):
    assert record(entry()).check(entry(KEY, model(**now))) == []


def test_an_operator_that_swaps_places_with_one_of_its_type_has_left(record):
    baseline = record(entry(KEY, model(delegation=delegation(cpu=[0]))))
    (found,) = baseline.check(entry(KEY, model(delegation=delegation(cpu=[2]))))
    assert "CONV_2D #2" in found.cause


def test_a_file_with_no_source_must_stay_all_on_the_npu(record):
    whole = entry(KEY, model(delegation={**UNKNOWN, "ratio": 1.0}))
    baseline = record(whole)
    assert baseline.check(whole) == []
    assert [f.severity for f in baseline.check(entry(KEY, model(delegation=UNKNOWN)))] == ["error"]


def test_a_small_time_must_also_rise_by_the_floor(record):
    fast, tripled = (entry(KEY, model(latency=latency(ms, 0.001))) for ms in (0.2, 0.6))
    assert record(fast).check(tripled) == []
    assert record(fast, latency_floor_ms=0.1).check(tripled)[0].id == "too-slow"
    assert record(fast, latency_floor_ms=0, latency_percent=300).check(tripled) == []


@pytest.mark.parametrize("noisy", [latency(16, spread=7), latency(16, fastest=10)])
def test_a_rise_within_the_spread_only_warns(record, noisy):
    (found,) = record(entry()).check(entry(KEY, model(latency=noisy)))
    assert (found.id, found.severity, found.suspected) == ("too-slow", "warning", True)


def test_a_regression_names_what_else_changed(record):
    baseline = record(entry(KEY, model(latency=latency(governor="performance", temperature_c=40))))
    slow = model(sha256="cd", num_threads=2, latency=latency(30, governor="powersave"))
    (found,) = baseline.check(entry(KEY, slow, board=board(bsp="6.12")))
    assert found.cause.endswith("num_threads 2, was 1; governor powersave, was performance")
    assert found.evidence.endswith("the file has changed; bsp 6.12, was 6.6.52_2.2.0")


@pytest.mark.parametrize(
    "other",
    [
        {"board": board(simulated=False)},
        {"board": board("sim-imx93")},
        {"key": "test_a.py::test_new"},
    ],
    ids=["real board of the same name", "other board", "other test"],
)
def test_an_entry_gates_only_its_own_board_and_test(record, other):
    slow = entry(KEY, model(latency=latency(99))) | other
    baseline = record(entry())
    assert [(f.id, f.severity) for f in baseline.check(slow)] == [("baseline-missing", "note")]


def test_a_figure_that_is_no_longer_measured_is_noted(record):
    found = record(entry()).check(entry(KEY, model(latency=None, parity=None)))
    assert [f.id for f in found] == ["baseline-missing"] * 2


def test_renamed_and_repeated_models_keep_their_entries(record):
    baseline = record(
        entry(KEY, model("a", "1"), model("a", "1"), model("b", "2"), model("c", "3"))
    )
    slow = {"latency": latency(30)}
    now = [model("a", "1"), model("a", "1", **slow), model("y", "4", **slow), model("x", "2")]
    found = baseline.check(entry(KEY, *now))
    assert [f.evidence.split(" in ")[0] for f in found] == ["a #2", "y"]


def test_an_update_takes_passed_tests_and_keeps_the_rest(record, path):
    record(entry("t::kept"), entry("t::red"), entry("t::green"), entry(board=board("sim-imx93")))
    slow = model(latency=latency(50))
    unrecorded = [entry(f"t::{word}", outcome=word) for word in ("error", "xfailed", "skipped")]
    record(
        entry("t::red", slow, outcome="failed"),
        entry("t::green", slow),
        case("ADD", "npu-right"),
        *unrecorded,
    )
    boards = json.loads(path.read_text())["boards"]
    assert list(boards) == ["sim-imx93 (SIMULATED)", "sim-imx95 (SIMULATED)"]
    tests = boards["sim-imx95 (SIMULATED)"]["tests"]
    medians = [(key, models["m.tflite"]["median_ms"]) for key, models in tests.items()]
    assert medians == [("t::green", 50), ("t::kept", 10), ("t::red", 10)]


def test_nothing_is_written_when_nothing_passed(path):
    assert Baseline.load(path, missing_ok=True).update(run(entry(outcome="failed"))) == 0
    assert not path.exists()


def test_updates_at_the_same_time_lose_nothing(path):
    early = Baseline.load(path, missing_ok=True)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: early.update(run(entry(board=board(f"b{n}")))), range(6)))
    assert len(Baseline.load(path).kinds) == 6


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_kill_during_an_update_leaves_the_old_file(record, path, call, pytestconfig):
    record(entry())
    old = path.read_bytes()
    script = f"""
import os, pathlib, signal, sys
from fixtures.runs import entry, run
from pytest_npu.report.baseline import Baseline
os.{call} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
Baseline.load(pathlib.Path(sys.argv[1])).update(run(entry("t::new")))
"""
    done = subprocess.run([sys.executable, "-c", script, path], cwd=pytestconfig.rootpath)
    assert done.returncode == -signal.SIGKILL
    assert path.read_bytes() == old


def test_missing_and_stale_entries_are_listed(record):
    baseline = record(*(entry(f"t::{name}") for name in ("a", "gone", "idle", "modelless")))
    now = run(entry("t::a"), entry("t::new"), entry("t::modelless", models=[]))
    noted = baseline.annotate(now, is_gone=lambda key: key == "t::gone")
    use, kind = noted.baseline, "sim-imx95 (SIMULATED)"
    assert (use.compared, use.not_run, use.missing) == (1, 1, (f"{kind}: t::new",))
    assert use.stale == (f"{kind}: t::gone", f"{kind}: t::modelless")
    assert noted.tests[0].models[0].baseline.median_ms == 10


def test_a_model_that_did_not_load_is_neither_stored_nor_compared(record, path):
    mixed = entry(KEY, unloaded("m.tflite"), model())
    baseline = record(mixed, entry("t::none", unloaded()))
    (stored,) = json.loads(path.read_text())["boards"].values()
    assert {key: list(models) for key, models in stored["tests"].items()} == {KEY: ["m.tflite"]}
    assert baseline.check(mixed) == baseline.check(entry(KEY, unloaded("m.tflite"))) == []
    noted = baseline.annotate(run(mixed, entry("t::none", unloaded())), is_gone=bool)
    assert (noted.baseline.compared, noted.baseline.missing) == (1, ())
    assert [bool(each.baseline) for each in noted.tests[-1].models] == [False, True]


@pytest.mark.parametrize(
    ("check", "selected", "stored_cpu", "severity"),
    [
        ("delegation", "delegation parity", [4], "error"),
        ("parity", "delegation parity", [4], "note"),
        ("latency", "delegation latency", [4], "note"),
        ("test_own", "delegation test_own", [4], "error"),
        ("parity", "parity latency", [4], "error"),
        ("parity", "delegation parity", None, "error"),
        ("parity", "delegation parity", [3, 4], "error"),
    ],
)
def test_a_move_is_left_only_to_a_delegation_test_that_will_fail_for_it(
    record, check, selected, stored_cpu, severity
):
    if stored_cpu:
        record(entry("m::delegation", model(delegation=delegation(cpu=stored_cpu))))
    worse = entry(f"m::{check}", model(delegation=delegation(cpu=[3, 4]), latency=latency(30)))
    found = record(entry(f"m::{check}")).check(worse, (f"m::{name}" for name in selected.split()))
    assert [(f.id, f.severity) for f in found] == [
        ("low-delegation", severity),
        ("too-slow", "error"),
    ]


def test_an_excused_error_is_no_regression_but_growth_beside_it_is(record):
    def excused(other):
        tensors = [{"name": "a", "limit_used": 1.4}, {"name": "b", "limit_used": other}]
        return entry(KEY, model(parity={**parity(1.4), "tensors": tensors}))

    baseline = record(entry(KEY, model(parity=parity(0.6))))
    assert baseline.check(excused(0.6)) == []
    assert [found.id for found in baseline.check(excused(0.95))] == ["parity-mismatch"]


def test_a_missing_file_is_an_error(path):
    with pytest.raises(UsageError, match=r"baseline\.json does not exist; --npu-update-baseline"):
        Baseline.load(path)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
def test_a_limit_that_would_switch_the_gate_off_is_refused(path, value):
    with pytest.raises(UsageError, match="latency_percent must be a number, 0 or more"):
        Baseline.load(path, latency_percent=value, missing_ok=True)
