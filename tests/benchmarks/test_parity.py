from collections import Counter

from benchmarks import parity
from benchmarks.parity_cases import FAULTS, FOLDERS, HEALTHY, PARTS, in_order, plain_models
from benchmarks.parity_run import beyond_rounding
from fixtures.parity import layers
from fixtures.sim import DIGITS
from pytest_npu.model import Model


def test_the_first_cases_cover_every_kind_and_each_model_is_in_one_part():
    cases = in_order(plain_models(FOLDERS[:1]))
    assert len({case.key for case in cases}) == len(cases)
    assert {case.name for case in cases[:150]} == {*FAULTS, *HEALTHY}
    assert Counter(part for _, part in {(c.path, c.part) for c in cases}) == Counter(PARTS)


def test_a_fault_counts_only_where_it_changes_a_value_beyond_rounding():
    first, *_, dense = (op.index for op in layers(Model.load(DIGITS)))
    for fault in ("bias:1", "scale:5", "border:1", "saturated:30", "one-in:50", "dead-after:25"):
        assert beyond_rounding(DIGITS, fault, first)
    assert not beyond_rounding(DIGITS, "border:1", dense)
    assert not beyond_rounding(DIGITS, "scale:0", first)


def test_a_run_stops_when_its_time_is_spent_and_resumes(tmp_path, capsys):
    results = tmp_path / "results.jsonl"
    words = ["--models", str(FOLDERS[0]), "--results", str(results), "--only", "digits"]
    for name in ("healthy", "bad-op", "bad-op"):
        parity.main([*words, "--only", f"{name} no-converter", "--minutes", "0.0001"])
    rows = list(parity.read(results).values())
    assert [row["status"] for row in rows] == ["passed", "failed"]
    assert any("convert" in caveat for caveat in rows[0]["caveats"])
    assert "| `bad-op` | 1 of 1 |" in capsys.readouterr().out
