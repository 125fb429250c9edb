"""``requires_latency``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from pytest_npu.checks.gates import Check, Given
from pytest_npu.errors import UsageError
from pytest_npu.schema import Arguments

if TYPE_CHECKING:
    from pytest_npu.checks.observation import Observation


class LatencyOptions(Arguments):
    """Limits on the median inference."""

    max_ms: float | None = Field(None, gt=0, description="above 0")
    min_speedup: float | None = Field(None, gt=0, description="above 0")


class LatencyCheck(Check[LatencyOptions]):
    """The model must be fast enough. It is timed now if the test did not time it."""

    options = LatencyOptions

    def check_marker(self, given: Given) -> None:
        if not self.parse(given).model_dump(exclude_none=True):
            raise UsageError("give max_ms, min_speedup or both")

    def judge(self, observation: Observation, wanted: Sequence[LatencyOptions]) -> None:
        __tracebackhide__ = True
        from pytest_npu.checks.latency import judge_latency

        for options in wanted:
            latency, cpu = observation.latency, options.min_speedup is not None
            if latency is None or (cpu and latency.speedup is None):
                latency = observation.measure_latency(cpu=cpu)
            judge_latency(latency, **options.model_dump(), rows=observation.rows)

    def record(self, observation: Observation) -> dict[str, Any]:
        latency = observation.latency
        return {
            "latency": latency and {**latency.to_record(), "conditions": observation.conditions}
        }

    def suite_test(self, npu: Any, options: LatencyOptions) -> None:
        npu.benchmark()


CHECK = LatencyCheck()
