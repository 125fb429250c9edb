"""The result of a search for the operator to blame."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_npu.checks.parity import Parity

Kind = Literal["operator", "range", "build-up"]


@dataclass(frozen=True)
class Blame:
    """An operator of the source model, or the first of a range that ends at ``last``."""

    subgraph: int
    index: int
    name: str
    last: int
    #: ``build-up`` means that no operator is wrong by itself, yet the result is beyond its limit.
    kind: Kind
    #: The tensor that comes out wrong.
    tensor: str
    #: A model of just these operators, beside its inputs, expected outputs and ``run.py``.
    reproducer: Path
    #: Models loaded on the board for the search, and for the parity check before it.
    loads: int
    message: str = field(repr=False)
    #: The result of the check that led to the search.
    parity: Parity = field(repr=False)

    @property
    def exact(self) -> bool:
        return self.kind == "operator"

    @property
    def summary(self) -> str:
        if self.exact:
            return f"{self.name} {self.index}"
        span = f"operators {self.index} to {self.last}"
        return span if self.kind == "range" else f"rounding in {span}"

    def __str__(self) -> str:
        return self.message

    def to_record(self) -> dict[str, Any]:
        extra = {"reproducer": str(self.reproducer), "exact": self.exact, "summary": self.summary}
        return {name: value for name, value in vars(self).items() if name != "parity"} | extra
