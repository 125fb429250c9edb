"""The result of a parity check."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_npu.checks.parity.decide import Status
from pytest_npu.checks.parity.judge import JudgedRun
from pytest_npu.errors import CheckFailed
from pytest_npu.findings import Finding, describe

_WORST_FIRST = ("failed", "inconclusive", "passed")
#: Stands for an error that no limit allows, in a format that has no infinity.
_OFF_THE_SCALE = 1e6


class _NotPassed(str):
    """A status that is false, so that ``assert result.status`` cannot pass by accident."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False


# xdist picks a value's serialiser by the name of its type, as for ``record_property(..., status)``.
_NotPassed.__name__ = "str"


@dataclass(frozen=True)
class TensorParity:
    """The figures of one tensor, each for its worst sample. Errors are in real numbers."""

    name: str
    role: str
    signature: str | None
    passed: bool
    #: The error as a share of its limit.
    limit_used: float
    detail: str
    max_error: float
    rms_error: float
    max_steps: float | None = None
    cosine: float | None = None
    snr_db: float | None = None


@dataclass(frozen=True)
class Parity:
    """How the NPU's results compare with the reference's. It is true only if they match."""

    #: A string that is true only if it is ``passed``.
    status: Status
    #: A few words, for a table.
    summary: str
    message: str = field(repr=False)
    reference: str
    samples: int = 0
    findings: tuple[Finding, ...] = field(default=(), repr=False)
    tensors: tuple[TensorParity, ...] = field(default=(), repr=False)
    #: The worst error as a share of its limit. Above 1 fails, unless a caveat excuses it.
    limit_used: float | None = None
    #: The figures of two runs can be compared when this is the same.
    inputs_id: str = field(default="", repr=False)
    task: dict[str, Any] | None = None
    deep: bool = False
    #: The folder that holds the inputs and both outputs of a failure.
    replay: Path | None = None
    #: What a pass did not prove, one sentence each.
    caveats: list[str] = field(default_factory=list, hash=False)
    #: For internal use: the task's part of the run record, for each entry point.
    scores: tuple[dict[str, Any], ...] = field(default=(), repr=False, compare=False)
    #: For internal use: what a search for the operator starts from, kept only by a failure.
    failed_run: JudgedRun | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.passed:
            object.__setattr__(self, "status", _NotPassed(self.status))

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        """So that ``assert npu.compare()`` cannot pass by accident."""
        return self.passed

    def _over_outputs(self, name: str, worst: Any) -> float | None:
        figures = (getattr(t, name) for t in self.tensors if t.role == "output")
        result: float | None = worst((x for x in figures if x is not None), default=None)
        return result

    @property
    def max_error(self) -> float | None:
        return self._over_outputs("max_error", max)

    @property
    def max_steps(self) -> float | None:
        return self._over_outputs("max_steps", max)

    @property
    def cosine(self) -> float | None:
        return self._over_outputs("cosine", min)

    @property
    def snr_db(self) -> float | None:
        return self._over_outputs("snr_db", min)

    @property
    def metrics(self) -> dict[str, float | None]:
        names = ("limit_used", "max_error", "max_steps", "cosine", "snr_db")
        return {name: getattr(self, name) for name in names}

    def require(self) -> Parity:
        """Raise ``CheckFailed``, an ``AssertionError``, unless it passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise CheckFailed(self.message, self.findings)
        return self

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = _plain(asdict(replace(self, failed_run=None)) | self.metrics)
        del record["failed_run"], record["scores"]
        return record

    def score_records(self) -> list[dict[str, Any]]:
        return list(map(_plain, self.scores))


def _plain(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _plain(item, name) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        value = min(value, _OFF_THE_SCALE) if key == "limit_used" else value
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return str(value) if isinstance(value, Path | str) else value


def caveat_rows(caveats: Iterable[str]) -> list[tuple[str, str]]:
    return [("caveat", caveat) for caveat in caveats]


def combine(results: Sequence[Parity]) -> Parity:
    """One result for several entry points: the worst, with the figures of all."""
    worst = min(results, key=lambda r: (_WORST_FIRST.index(r.status), -(r.limit_used or 0)))
    others = (f for result in results for f in result.findings if f.severity != "error")
    caveats = list(dict.fromkeys(c for result in (worst, *results) for c in result.caveats))
    more = describe("", caveat_rows(c for c in caveats if c not in worst.caveats))
    return replace(
        worst,
        message=f"{worst.message}\n{more}".rstrip(),
        caveats=caveats,
        samples=sum(result.samples for result in results),
        findings=tuple(dict.fromkeys([*worst.findings, *others])),
        tensors=tuple(tensor for result in results for tensor in result.tensors),
        scores=tuple(score for result in results for score in result.scores),
        inputs_id="+".join(result.inputs_id for result in results),
    )
