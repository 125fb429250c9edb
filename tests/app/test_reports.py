"""What the reports say of a program's model."""

import pytest

from fixtures.runs import entry, model, run
from pytest_npu.report import html, junit, markdown, tables, terminal


def ran(inferences, **more):
    return {**model(), "in_program": True, "inferences": inferences, **more}


@pytest.mark.parametrize(
    "render", [lambda record: str(list(terminal.summary(record))), markdown.render, html.render]
)
def test_the_fewest_inferences_are_shown(render):
    assert "7 inferences" in render(run(entry("a", ran(200)), entry("b", ran(7))))


def test_junit_has_the_inferences():
    assert dict(junit.properties(entry("a", ran(7))))["npu.model.inferences"] == "7"


def test_a_run_on_the_cpu_does_not_borrow_the_parity_of_another():
    on_npu = ran(200, sampled=15, parity={"status": "passed"})
    on_cpu = ran(0, delegation={"ratio": 0}, parity=None)
    (rows,) = tables.model_rows(run(entry("a", on_npu), entry("b", on_cpu))).values()
    cells = {row.cells[4]: row.cells[1] for row in rows}
    assert cells.pop("not checked") == "0%" and list(cells) == ["ok, 15 of 200 compared"]
