"""The run record. Every report is rendered from it; docs/file-formats.md describes it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pytest_npu.findings import Finding
from pytest_npu.report.stored import RUN
from pytest_npu.schema import Strict, validate

Count = Annotated[int, Field(ge=0, lt=1 << 256)]
Size = Annotated[float, Field(ge=0, le=1e300)]
Share = Annotated[float, Field(ge=0, le=1)]
Status = Literal["passed", "inconclusive", "failed"]

#: What the plugin gathered about one test, as it crosses xdist.
Entry = dict[str, Any]

#: Worst first.
OUTCOMES = ("failed", "error", "interrupted", "xpassed", "xfailed", "skipped", "passed")
#: Properties of a run that are written for other programs, and worked out anew when it is read.
_DERIVED = ("verdict", "npu_unused")


class _Part(BaseModel):
    """A part of the record. It keeps unknown keys, so adding one needs no new format version."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)


class BoardRecord(_Part):
    """A board's identity and software versions."""

    profile: str
    simulated: bool = False
    versions: dict[str, str] = Field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The board's key in a baseline. A simulated board's differs from a real one's."""
        return self.profile + (" (SIMULATED)" if self.simulated else "")

    @property
    def facts(self) -> dict[str, str]:
        """Every name and version that the board reported."""
        said = {**(self.model_extra or {}), **self.versions}
        return {name: value for name, value in said.items() if value and isinstance(value, str)}


class OperatorRecord(_Part):
    """One operator of a model, and where it ran."""

    subgraph: Count = 0
    index: Count
    name: str
    macs: Count = 0
    place: Literal["npu", "cpu", "unknown"] = "unknown"
    partition: Count | None = None
    reason: str | None = None
    output: str | None = None
    #: The operators of its subgraph that it reads from.
    after: tuple[Count, ...] = ()

    @property
    def position(self) -> str:
        return f"{self.subgraph}:{self.index}" if self.subgraph else str(self.index)


Graphs = dict[str, tuple[OperatorRecord, ...]]


class DelegationRecord(_Part):
    """How much of a model ran on the NPU."""

    npu_ops: Count | None = None
    total_ops: Count | None = None
    ratio: Share | None = None
    mac_ratio: Share | None = None
    partitions: Count | None = None
    evidence: str | None = None
    #: A key of the run's ``graphs``, since many tests share one placement.
    graph: str | None = None


class TensorRecord(_Part):
    """How far one of the NPU's tensors was from the CPU's."""

    name: str
    role: str = "output"
    passed: bool | None = None
    limit_used: Size | None = None
    max_steps: Size | None = None
    cosine: float | None = None
    snr_db: float | None = None


class ParityRecord(_Part):
    """The result of comparing a model on the NPU with the CPU."""

    status: Status
    summary: str = ""
    message: str = ""
    #: The worst tensor's error as a share of its limit.
    limit_used: Size | None = None
    #: A digest of the inputs and the reference.
    inputs_id: str | None = None
    tensors: tuple[TensorRecord, ...] = ()


class BlameRecord(_Part):
    """Which operator caused a parity failure."""

    message: str = ""


class ConditionsRecord(_Part):
    """The state of the board while a model was timed."""

    temperature_c: float | None = None
    governor: str | None = None


class LatencyRecord(_Part):
    """How long a model's inferences took."""

    median_ms: Size
    first_ms: Size | None = None
    min_ms: Size | None = None
    p99_ms: Size | None = None
    spread_ms: Size | None = None
    cpu_median_ms: Size | None = None
    speedup: Size | None = None
    conditions: ConditionsRecord | None = None
    #: The times are those of the NPU's jobs in a program.
    jobs_only: bool = False


_Positions = Annotated[str, Field(pattern=r"^([0-9]+:)?[0-9]+( ([0-9]+:)?[0-9]+)*$")]


class Figures(Strict):
    """What is compared between two runs of a model. A baseline stores these."""

    sha256: str | None = None
    #: True for a model in a program, whose figures are never compared with an interpreter's.
    in_program: bool | None = None
    #: A digest of the operator types in order. If it is unchanged, positions can be compared.
    structure: str | None = None
    npu_ops: Count | None = None
    total_ops: Count | None = None
    ratio: Share | None = None
    partitions: Count | None = None
    #: The positions of the operators that are not on the NPU, by type.
    off_npu: dict[str, _Positions] | None = None
    parity: Status | None = None
    limit_used: Size | None = None
    inputs_id: str | None = None
    median_ms: Size | None = None
    min_ms: Size | None = None
    spread_ms: Size | None = None
    num_threads: int | None = None
    temperature_c: float | None = None
    governor: str | None = None


class FileRecord(_Part):
    """The model file that the board loaded."""

    sha256: str


class ModelRecord(_Part):
    """One model that one test loaded, or tried to load."""

    name: str
    sha256: str = ""
    loaded: bool = True
    #: A program ran it, and not an interpreter of the test.
    in_program: bool = False
    #: Of a watched program: its inferences on the NPU, and how many of them were kept for parity.
    inferences: Count | None = None
    sampled: Count | None = None
    #: An inference succeeded and the NPU had a part in it. Older records do not say.
    ran_on_npu: bool | None = None
    #: The file that was loaded. It differs from the given one if the plugin converted the model.
    ran: FileRecord | None = None
    source: str | None = None
    num_threads: int | None = None
    delegation: DelegationRecord | None = None
    parity: ParityRecord | None = None
    blame: BlameRecord | None = None
    latency: LatencyRecord | None = None
    kernel_evidence: tuple[str, ...] = ()
    baseline: Figures | None = None

    @property
    def label(self) -> str:
        return self.name + " (program)" * self.in_program

    @property
    def converted(self) -> bool:
        return self.ran is not None and self.ran.sha256 != self.sha256


class CaseRecord(_Part):
    """A case of the conformance suite."""

    case: str = ""
    operator: str
    variant: str = ""
    outcome: str
    detail: str = ""
    expected: str | None = None


class TestRecord(_Part):
    """The outcome of one test, and all that it measured."""

    id: str = ""
    #: The id without the board's parameter.
    key: str = ""
    outcome: str = "interrupted"
    seconds: Size = 0
    attempts: Count = 1
    message: str = ""
    #: A key of the run's ``boards``.
    board: str | None = None
    unit: str | None = None
    lab_error: bool = False
    findings: tuple[Finding, ...] = ()
    #: What the test did not prove, as sentences.
    caveats: tuple[str, ...] = ()
    logs: dict[str, str | None] = Field(default_factory=dict)
    conformance: CaseRecord | None = None
    models: tuple[ModelRecord, ...] = ()

    @property
    def red(self) -> bool:
        return self.outcome in ("failed", "error")

    @property
    def pass_caveats(self) -> tuple[str, ...]:
        """Its caveats if it passed. A test that did not pass claims no proof."""
        return self.caveats if self.outcome in ("passed", "xpassed") else ()

    @property
    def loaded_models(self) -> list[ModelRecord]:
        return [model for model in self.models if model.loaded]

    @property
    def has_figures(self) -> bool:
        """Whether a baseline covers the test. Conformance cases have a file of their own."""
        return bool(self.board and self.loaded_models) and self.conformance is None

    @property
    def used_npu(self) -> bool:
        if self.conformance:
            return self.conformance.outcome != "cpu"
        return any(model.ran_on_npu is not False for model in self.loaded_models)


class BaselineRecord(_Part):
    """How the run used its baseline. Tests are listed as ``BOARD: TEST``."""

    path: str
    compared: Count = 0
    missing: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()
    not_run: Count = 0
    #: ``None`` unless an update was asked for.
    updated: Count | None = None


class RunRecord(_Part):
    """One pytest run: its boards, its tests, and the graphs of their models."""

    pytest_npu: str = ""
    started: str = ""
    seconds: Size = 0
    exit_status: int = 0
    interrupted: bool = False
    #: The kinds of board that the run was asked to use. Older records do not say.
    named: tuple[str, ...] = ()
    #: By kind; units of one kind whose versions differ are ``KIND #2`` and so on.
    boards: dict[str, BoardRecord] = Field(default_factory=dict)
    baseline: BaselineRecord | None = None
    #: Sorted by id.
    tests: tuple[TestRecord, ...] = ()
    graphs: Graphs = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for test in self.tests:
            if test.board is not None and test.board not in self.boards:
                raise ValueError(f"test {test.id!r} names a board that is not in the record")
            for model in test.models:
                key = model.delegation.graph if model.delegation else None
                if key is not None and key not in self.graphs:
                    raise ValueError(f"test {test.id!r} names a graph that is not in the record")
        return self

    @classmethod
    def load(cls, path: Path) -> RunRecord:
        stored = {key: value for key, value in RUN.read(path).items() if key not in _DERIVED}
        return validate(cls, stored, f"run record {path} is damaged")

    def to_json(self) -> bytes:
        return RUN.dump({key: getattr(self, key) for key in _DERIVED} | self.model_dump(), None)

    def kind(self, test: TestRecord) -> str | None:
        """The kind of board that a test ran on."""
        return None if test.board is None else self.boards[test.board].kind

    @property
    def simulated(self) -> bool:
        return any(board.simulated for board in self.boards.values())

    @property
    def counts(self) -> dict[str, int]:
        """Tests by outcome, worst first."""
        return Counter(sorted((test.outcome for test in self.tests), key=badness))

    @property
    def npu_unused(self) -> list[str]:
        """The named kinds of board on whose NPU no model ran."""
        used = {self.kind(test) for test in self.tests if test.used_npu}
        return [kind for kind in self.named if kind not in used]

    @property
    def verdict(self) -> str:
        """The headline of every report."""
        red = [test for test in self.tests if test.red]
        if red and all(test.lab_error for test in red):
            return "lab error"
        if self.interrupted:
            return "interrupted"
        if red or self.exit_status not in (0, 5):
            return "failed"
        if not any(test.board and test.outcome == "passed" for test in self.tests):
            return "nothing proven"
        if self.npu_unused or any(test.pass_caveats for test in self.tests):
            return "passed, with caveats"
        return "passed"


def badness(outcome: str) -> int:
    """A sort key that puts the worst outcome first."""
    return OUTCOMES.index(outcome) if outcome in OUTCOMES else 0
