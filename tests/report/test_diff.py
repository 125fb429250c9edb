import json

import pytest

from fixtures import runs
from fixtures.runs import board, case, delegation, entry, finding, latency, model, parity
from pytest_npu.cli import main

REAL = board("imx95-evk", simulated=False)


@pytest.fixture
def diff(tmp_path, capsys):
    def command(old, new, *options):
        paths = [tmp_path / "a.json", tmp_path / "b.json"]
        for path, entries in zip(paths, (old, new), strict=True):
            path.write_bytes(runs.run(*entries).to_json())
        status = main(["diff", *map(str, paths), *options])
        return status, "".join(capsys.readouterr())

    return command


def test_equal_records_have_no_regression(diff):
    status, text = diff([entry()], [entry()])
    assert status == 0
    assert text.splitlines() == [
        "1 test compared: none worse.",
        "SIMULATED: the timings say nothing about silicon.",
    ]


def test_changes_come_worst_first(diff):
    now = {
        "faster": {"latency": latency(2)},
        "doubled": {"latency": latency(20)},
        "moved": {"delegation": delegation(cpu=[3, 4])},
        "tripled": {"latency": latency(30)},
        "wrong": {"parity": parity(9, "failed")},
    }
    old = [entry(f"t::{name}", model(name)) for name in now]
    new = [entry(f"t::{name}", model(name, **now[name]), board=board(bsp="6.12")) for name in now]
    status, text = diff(old, new, "--json")
    found = json.loads(text)
    assert (status, found["regressed"]) == (1, True)
    order = " ".join(change["model"] for change in found["changes"])
    assert order == "wrong moved tripled doubled faster"
    assert [(v["name"], v["new"]) for v in found["versions"]] == [("bsp", "6.12")]
    text = diff(old, new)[1]
    assert "bsp 6.6.52_2.2.0 -> 6.12" in text
    assert text.index("FULLY_CONNECTED #3") < text.index("Improvements") < text.index("faster")


def test_a_move_that_many_tests_saw_is_told_once(diff):
    moved = model(sha256="cd", delegation=delegation(cpu=[3, 4]))
    text = diff([entry("t::a"), entry("t::b")], [entry("t::a", moved), entry("t::b", moved)])[1]
    assert text.startswith("2 tests compared: 2 worse.")
    assert text.count("left the NPU") == text.count("m.tflite abababababababab -> cd") == 1
    assert "in t::a, t::b" in text


@pytest.mark.parametrize(
    ("now", "status", "words"),
    [
        ({"outcome": "failed", "findings": [finding("npu-timeout")]}, 1, "failed (npu-timeout)"),
        ({"outcome": "xfailed"}, 1, "passed to xfailed"),
        ({"outcome": "error", "lab_error": True}, 0, "error (a lab error)"),
    ],
)
def test_a_test_that_no_longer_passes(diff, now, status, words):
    found = diff([entry()], [entry(models=[], **now)])
    assert found[0] == status
    assert words in found[1]


@pytest.mark.parametrize(("lab_error", "status"), [(False, 1), (True, 0)])
def test_a_test_that_failed_with_no_board_is_still_compared(diff, lab_error, status):
    died = entry("t::b", models=[], board=None, outcome="failed", lab_error=lab_error)
    found, text = diff([entry("t::a"), entry("t::b")], [entry("t::a"), died])
    assert found == status
    assert "t::b on sim-imx95 (SIMULATED): went from passed to failed" in text
    assert "Ran only" not in text


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [("npu-right", "cpu", 1), ("cpu", "npu-wrong", 1), ("crash", "cpu", 0)],
)
def test_conformance_cases_are_compared(diff, old, new, status):
    found = diff([case("ADD", old)], [case("ADD", new)])
    assert found[0] == status
    assert "'CPU'" in found[1]


@pytest.mark.parametrize(
    ("old", "heading"), [("npu-wrong", "Not certain"), ("crash", "Not certain"), ("cpu", "Regress")]
)
def test_a_case_that_became_inconclusive_has_not_improved(diff, old, heading):
    assert heading in diff([case("ADD", old)], [case("ADD", "inconclusive")])[1]


def test_a_new_caveat_is_told_once_and_is_no_regression(diff):
    old = [entry(key, caveats=["known"]) for key in "ab"]
    new = [entry(key, caveats=["known", "outputs only"]) for key in "ab"]
    status, text = diff(old, new)
    assert (status, text.count("new caveat: outputs only"), "known" in text) == (0, 1, False)
    assert text.startswith("2 tests compared: none worse; 2 passed, with caveats that are new.")
    assert "caveat" not in diff(new, old)[1]


def test_a_model_that_did_not_load_has_no_figures_to_compare(diff):
    broken = [entry("t", runs.unloaded("m.tflite"), outcome="failed")]
    for old, new in (([entry("t")], broken), (broken, [entry("t")])):
        found = json.loads(diff(old, new, "--json")[1])
        assert ([change["topic"] for change in found["changes"]], found["versions"]) == (
            ["outcome"],
            [],
        )


def test_tests_on_one_side_only_are_listed(diff):
    old = [entry(), entry("t::old"), entry("t::idle")]
    text = diff(old, [entry(), entry("t::new"), entry("t::idle", outcome="skipped")])[1]
    first, second = text.split("Ran only in the second record (1)")
    assert "first record (2)" in first
    assert "t::new" in second


def test_two_kinds_are_compared_but_never_simulated_times_with_real_ones(diff):
    other = model(latency=latency(99), delegation=delegation(cpu=[3, 4]))
    text = diff([entry("t")], [entry("t", other, board=REAL)])[1]
    assert "on sim-imx95 (SIMULATED) -> imx95-evk: 1 operator left" in text
    assert "latency" not in text


def test_several_boards_are_paired_by_kind(diff):
    old = [entry("t", id="1"), entry("t", id="2", board=REAL)]
    new = [entry("t", model(latency=latency(30)), id="1", board=REAL), entry("t", id="2")]
    status, text = diff(old, new)
    assert (status, text.count("rose")) == (1, 1)
    assert "on imx95-evk: latency rose" in text
    assert diff(old, new, "--latency-percent", "250")[0] == 0


def test_records_with_nothing_in_common_are_not_called_fine(diff):
    status, text = diff([entry("t::a")], [entry("t::b")])
    assert status == 2
    assert "no test in common" in text


def test_an_unreadable_record_is_bad_usage(tmp_path, capsys):
    assert main(["diff", str(tmp_path / "a.json"), str(tmp_path)]) == 2
    assert "cannot read run record" in capsys.readouterr().err


def test_names_cannot_drive_the_terminal(diff):
    slow = model(runs.NASTY, latency=latency(30))
    text = diff([entry(runs.NASTY, model(runs.NASTY))], [entry(runs.NASTY, slow)])[1]
    assert "\\x1b[31m" in text
    assert text.replace("\n", "").isprintable()
