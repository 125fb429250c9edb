"""``requires_parity``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from pydantic import Field

from pytest_npu.checks.gates import Check, Given
from pytest_npu.checks.parity_options import check_options
from pytest_npu.errors import UsageError
from pytest_npu.schema import Arguments

if TYPE_CHECKING:
    from pytest_npu.checks.observation import Observation

#: Options that describe the marker's ``inputs``, and not the test's own inferences.
_ABOUT_INPUTS = ("labels", "task", "expected", "max_drop", "min_score", "preprocess", "decoder")


class Comparison(Arguments):
    """The arguments of ``assert_parity``. ``parity`` has the keywords of ``ParityOptions``."""

    inputs: Any = None
    parity: dict[str, Any] = Field(default_factory=dict)


class ParityCheck(Check[Comparison]):
    """Every inference of the test must match the CPU, and so must ``inputs``."""

    options = Comparison

    def positional(self) -> list[str]:
        return ["inputs"]

    def parse(self, given: Given) -> Comparison:
        keywords = dict(given)
        if isinstance(inputs := keywords.pop("inputs", None), Iterator | Real):
            wanted = "arrays, a file or a folder, which every test can read"
            raise UsageError(f"inputs must be {wanted}, not {inputs!r}")
        check_options(inputs, **keywords)
        return Comparison(inputs=inputs, parity=keywords)

    def check_neighbours(self, markers: Sequence[Given]) -> None:
        # They make one comparison, so one of two values would be dropped.
        names = [name for given in markers for name in given]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"two markers set {twice}; parametrize the test")

    def combine(self, levels: Sequence[Sequence[Given]]) -> list[Given]:
        found = super().combine(levels)
        return [{key: value for given in found for key, value in given.items()}] if found else []

    def prepare(self, observation: Observation, wanted: Sequence[Comparison]) -> None:
        for each in wanted:
            left_out = () if each.inputs is None else _ABOUT_INPUTS
            observation.keep_inferences({k: v for k, v in each.parity.items() if k not in left_out})

    def judge(self, observation: Observation, wanted: Sequence[Comparison]) -> None:
        __tracebackhide__ = True
        for each in wanted:
            for parity in observation.measure_parity(each.inputs, each.parity):
                observation.require_parity(parity)

    def record(self, observation: Observation) -> dict[str, Any]:
        parity, blame = observation.parity, observation.blame
        return {
            "parity": None if parity is None else parity.to_record(),
            "scores": observation.scores,
            "blame": blame and blame.to_record(),
        }

    def suite_marker(self, options: Comparison) -> None:
        return None

    def suite_test(self, npu: Any, options: Comparison) -> None:
        npu.assert_parity(options.inputs, **options.parity)


CHECK = ParityCheck()
