"""The test module that ``pytest-npu conformance`` collects."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from pytest_npu.conformance.cases import Case
from pytest_npu.conformance.expectations import FAILURES
from pytest_npu.conformance.plugin import SETUP
from pytest_npu.conformance.run_case import Bench
from pytest_npu.errors import CheckFailed
from pytest_npu.files import write_atomically
from pytest_npu.findings import describe
from pytest_npu.report.wording import CASE_OUTCOMES
from pytest_npu.session.board import Board


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parameters = [
        pytest.param(
            case, id=case.id, marks=pytest.mark.skip(case.obstacle) if case.obstacle else ()
        )
        for case in metafunc.config.stash[SETUP].cases
    ]
    metafunc.parametrize("case", parameters)


@pytest.fixture(scope="session")
def _bench(_npu_kind: Board) -> Iterator[Bench]:
    bench = Bench(_npu_kind)
    yield bench
    bench.close()


@pytest.fixture
def _powered(_bench: Bench) -> Bench:
    _bench.hold_power()
    return _bench


def test_operator(
    case: Case, _powered: Bench, _npu_kind: Board, request: pytest.FixtureRequest
) -> None:
    setup, board = request.config.stash[SETUP], _npu_kind
    # A crash is one of the outcomes of a case.
    board.log.forgiven = True
    model = case.build()
    result = _powered.attempt(case, model)
    entry = setup.expected and setup.expected.find(board.profile.name, case.id)
    expected = entry.outcome if entry else None
    board.log.extra["conformance"] = {
        "case": case.id,
        "operator": case.operator,
        "variant": case.variant,
        "outcome": result.outcome,
        "detail": result.detail,
        "expected": expected,
    }

    failed, words = result.outcome in FAILURES, CASE_OUTCOMES[result.outcome]
    if setup.update or result.outcome == expected or not (failed or expected):
        if failed:
            pytest.xfail(f"{words}: {result.detail}")
        return
    headline, rows = f"{case.id}: {words}.", [("detail", "" if failed else result.detail)]
    if entry and setup.expected:
        headline = f"{case.id}: {words}, but expected: {CASE_OUTCOMES[entry.outcome]}."
        rows += [("listed", f"{setup.expected.path}, line {entry.line}")]
        rows += [("remedy", "if the change is welcome, run again with --update-expected")]
    if failed:
        path = board.settings.artifacts / "conformance" / model.name
        write_atomically(path, model.data)
        rows.append(("file", str(path)))
    raise CheckFailed(f"{describe(headline, rows)}\n{result.message}".rstrip(), result.findings)
