import json

import pytest

from fixtures.runs import board, delegation, entry, finding, model, nasty_run, run
from pytest_npu.report.record import RunRecord
from pytest_npu.report.recorder import Recorder
from pytest_npu.text import MAX_TEXT


def one_test(*phases):
    recorder = Recorder()
    for phase in phases:
        recorder.add("t", *phase.split())
    (test,) = recorder.finish().tests
    return test


@pytest.mark.parametrize(
    ("phases", "outcome"),
    [
        (["setup passed", "call passed", "teardown passed"], "passed"),
        (["setup passed", "call passed", "teardown error"], "error"),
        (["setup passed", "call failed", "call passed", "teardown passed"], "failed"),
        (["setup skipped", "teardown passed"], "skipped"),
        (["setup passed", "call passed"], "interrupted"),
        (["setup passed", "teardown passed"], "interrupted"),
        (["setup passed", "??? failed"], "failed"),
    ],
)
def test_a_test_passes_only_if_all_of_it_did(phases, outcome):
    assert one_test(*phases).outcome == outcome


def test_the_last_attempt_counts():
    test = one_test("setup passed", "call failed", "setup passed", "call passed", "teardown passed")
    assert (test.outcome, test.attempts) == ("passed", 2)


def test_a_teardown_adds_to_the_call():
    recorder = Recorder()
    first, later = finding("a"), finding("b")
    recorder.add("t", "call", "passed", entry=entry(findings=[first], logs={"kernel": "one"}))
    late = entry(models=[], findings=[first, later], logs={"kernel": "two"})
    recorder.add("t", "teardown", "error", entry=late)
    (test,) = recorder.finish().tests
    assert [f.id for f in test.findings] == ["a", "b"]
    assert (test.logs, len(test.models)) == ({"kernel": "one\ntwo"}, 1)


def test_the_record_does_not_depend_on_the_order_of_tests():
    entries = [
        entry(f"t::{n}", model(delegation=delegation(cpu=[n % 3])), board=board(bsp=str(n % 2)))
        for n in range(6)
    ]
    assert run(*entries).to_json() == run(*reversed(entries)).to_json()


def test_units_are_one_board_unless_their_versions_differ():
    boards = [board(), board(runtime="litert 2"), board(), board(bsp="6.12")]
    record = run(*(entry(f"t::{n}", board=unit) for n, unit in enumerate(boards)))
    kind = "sim-imx95 (SIMULATED)"
    assert [test.board for test in record.tests] == [kind, kind, kind, f"{kind} #2"]
    assert record.boards[kind].facts["runtime"] == "litert 2"


def test_a_placement_is_stored_once_however_many_tests_share_it():
    large = model(delegation=delegation(["CONV_2D"] * 700, cpu=range(600)))
    one, many = (run(*(entry(f"t::{n}", large) for n in range(size))) for size in (1, 20))
    (operators,) = many.graphs.values()
    assert (operators[0].reason, operators[-1].place) == ("unsupported type", "npu")
    assert len(many.to_json()) < 1.5 * len(one.to_json())


def test_a_flood_of_output_keeps_its_start_and_end():
    (test,) = run(entry(logs={"output": "start" + "x" * 10 * MAX_TEXT + "end"})).tests
    text = test.logs["output"]
    assert (text[:5], text[-3:]) == ("start", "end")
    assert "characters left out" in text
    assert len(text) < MAX_TEXT + 50


def test_a_record_survives_its_file(tmp_path):
    record, path = nasty_run(), tmp_path / "run.json"
    path.write_bytes(record.to_json())
    assert RunRecord.load(path) == record


def test_figures_that_no_report_reads_are_kept():
    stored = json.loads(run(entry("t", model(parity={"status": "passed", "snr": 3}))).to_json())
    assert stored["tests"][0]["models"][0]["parity"]["snr"] == 3


@pytest.mark.parametrize(
    ("entries", "about", "verdict"),
    [
        ([entry()], {}, "passed"),
        ([entry()], {"exit_status": 1}, "failed"),
        ([entry()], {"exit_status": 2, "interrupted": True}, "interrupted"),
        ([entry(), entry("b", outcome="error")], {}, "failed"),
        ([entry(outcome="error", lab_error=True, board=None)], {"exit_status": 75}, "lab error"),
        ([entry(outcome="error", lab_error=True), entry("b", outcome="failed")], {}, "failed"),
        ([entry(outcome="skipped"), entry("b", board=None)], {}, "nothing proven"),
        ([], {"exit_status": 5}, "nothing proven"),
    ],
)
def test_the_verdict(entries, about, verdict):
    assert run(*entries, **about).verdict == verdict
