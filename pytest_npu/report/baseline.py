"""Baselines: the figures of a good run, kept in a file that is made to be committed."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import Field

from pytest_npu.errors import UsageError
from pytest_npu.files import cache_dir, write_atomically
from pytest_npu.findings import Finding
from pytest_npu.report.compare import Limits, changes, figures_of, pair
from pytest_npu.report.record import BaselineUse, Board, Entry, Figures, Graphs, Result, Run
from pytest_npu.report.recorder import read_entry
from pytest_npu.report.stored import BASELINE
from pytest_npu.schema import Strict, validate

_FINDING_IDS = {
    "operators": "low-delegation",
    "partitions": "low-delegation",
    "parity": "parity-mismatch",
    "latency": "too-slow",
}
_ACCEPT = "If the change is meant, record it with --npu-update-baseline."
_LEFT = "The model's delegation test fails for this."


class _Kind(Strict):
    #: As of the last update.
    versions: dict[str, str] = Field(default_factory=dict)
    #: By test, then by model.
    tests: dict[str, dict[str, Figures]] = Field(default_factory=dict)


class _File(Strict):
    boards: dict[str, _Kind]


@dataclass(frozen=True)
class Baseline:
    path: Path
    kinds: dict[str, _Kind]
    limits: Limits

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        latency_percent: float = Limits.latency_percent,
        latency_floor_ms: float = Limits.latency_floor_ms,
        missing_ok: bool = False,
    ) -> Baseline:
        """Read the file, or raise ``UsageError`` with its name and the cause."""
        limits = Limits(latency_percent, latency_floor_ms)
        if not os.path.exists(path):
            if missing_ok:
                return cls(path, {}, limits)
            raise UsageError(f"baseline {path} does not exist; {BASELINE.option} writes it")
        stored = validate(_File, BASELINE.read(path), f"baseline {path} is damaged")
        return cls(path, stored.boards, limits)

    def check(self, entry: Entry, siblings: Iterable[str] = ()) -> list[Finding]:
        """Compare one test with its stored figures. A regression is a finding of severity error.

        ``siblings`` are the keys of the tests of the same file that this run has selected. All
        three tests that ``--npu-models`` makes of a model see a change of placement. Where the
        delegation test will fail for it, the other two only note it.
        """
        graphs: Graphs = {}
        board, test = read_entry(entry, graphs)
        if board is None or test.conformance:
            return []
        found = self._compare(board, test.key, now := figures_of(test.loaded_models, graphs))
        file, _, check = test.key.rpartition("::")
        owner = f"{file}::delegation"
        moves = {finding.cause for finding in found if finding.id == "low-delegation"}
        if moves and check in ("parity", "latency") and owner in siblings:
            moves &= {finding.cause for finding in self._compare(board, owner, now)}
            return [
                replace(f, severity="note", remedy=_LEFT) if f.cause in moves else f for f in found
            ]
        return found

    def _compare(self, board: Board, key: str, now: dict[str, Figures]) -> list[Finding]:
        before = pair(self._entry(board.kind, key), now)
        versions = self.kinds[board.kind].versions if before else {}
        drift = [
            f"{name} {value}, was {versions[name]}"
            for name, value in board.facts.items()
            if versions.get(name, value) != value
        ]
        found: list[Finding] = []
        for name, figures in now.items():
            if name in before:
                found += self._findings(name, before[name], figures, drift)
            else:
                cause = f"{self.path.name} has no entry for {name} in this test on {board.kind}"
                found.append(Finding("baseline-missing", "note", cause, f"Add {BASELINE.option}."))
        return found

    def annotate(self, run: Run, is_gone: Callable[[str], bool]) -> Run:
        """Put the stored figures beside the run's, and list what is missing or stale.

        ``is_gone`` says whether a test that did not run has ceased to exist.
        """
        tests, missing, compared = [], [], 0
        for test in run.tests:
            if _belongs(test) and (kind := run.kind(test)):
                now = figures_of(test.loaded_models, run.graphs)
                before = pair(self._entry(kind, test.key), now)
                compared += bool(before)
                missing += [f"{kind}: {test.key}"] * (len(before) < len(now))
                stored = map(before.get, now)
                models = tuple(
                    model.model_copy(update={"baseline": next(stored)}) if model.loaded else model
                    for model in test.models
                )
                test = test.model_copy(update={"models": models})
            tests.append(test)
        ran = {(run.kind(test), test.key): test for test in run.tests}
        stale, not_run = [], 0
        for kind in sorted({board.kind for board in run.boards.values()} & self.kinds.keys()):
            for key in self.kinds[kind].tests:
                same = ran.get((kind, key))
                if (same.outcome == "passed" and not same.loaded_models) if same else is_gone(key):
                    stale.append(f"{kind}: {key}")
                elif same is None:
                    not_run += 1
        use = BaselineUse(
            path=str(self.path),
            compared=compared,
            missing=tuple(missing),
            stale=tuple(stale),
            not_run=not_run,
        )
        return run.model_copy(update={"tests": tuple(tests), "baseline": use})

    def update(self, run: Run) -> int:
        """Store the tests that passed, keep all other entries, and say how many were stored."""
        from filelock import FileLock

        passed = [test for test in run.tests if _is_good(test) and _belongs(test)]
        if not passed:
            return 0
        # Runs on other boards may be updating the same file, so it is read again under a lock.
        name = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:16]
        with FileLock(cache_dir("baselines") / f"{name}.lock"):
            kinds = Baseline.load(self.path, missing_ok=True).kinds
            for test in passed:
                board = run.boards[test.board or ""]
                kind = kinds.setdefault(board.kind, _Kind())
                kind.versions.update(board.facts)
                figures = figures_of(test.loaded_models, run.graphs)
                kind.tests[test.key] = dict(sorted(figures.items()))
            boards = {
                name: {part: dict(sorted(values.items())) for part, values in kind.items()}
                for name, kind in sorted(
                    _File(boards=kinds).model_dump(exclude_none=True)["boards"].items()
                )
            }
            write_atomically(self.path, BASELINE.dump({"boards": boards}, indent=2))
        return len(passed)

    def _entry(self, kind: str, key: str) -> dict[str, Figures]:
        return self.kinds[kind].tests.get(key, {}) if kind in self.kinds else {}

    def _findings(
        self, name: str, old: Figures, new: Figures, drift: list[str]
    ) -> Iterator[Finding]:
        edited = ["the file has changed"] * (old.sha256 != new.sha256)
        evidence = "; ".join([f"{name} in {self.path.name}", *edited, *drift])
        for change in changes(old, new, self.limits):
            cause = f"against the baseline, {change.text}"
            if change.trend == "worse":
                yield Finding(_FINDING_IDS[change.topic], "error", cause, _ACCEPT, evidence)
            elif change.trend == "unsure" and change.size:
                yield Finding(_FINDING_IDS[change.topic], "warning", cause, "", evidence, True)
            elif change.trend == "unsure":
                yield Finding("baseline-missing", "note", cause, "", evidence)


def left_to_others(run: Run) -> list[Finding]:
    """The regressions that tests only noted, since a delegation test was to fail for them."""
    return list(dict.fromkeys(f for t in run.tests for f in t.findings if f.remedy == _LEFT))


def _is_good(test: Result) -> bool:
    """A test can pass with a comparison that did not, and that is no standard to hold others to."""
    compared = (model.parity.status for model in test.models if model.parity)
    return test.outcome == "passed" and all(status == "passed" for status in compared)


def _belongs(test: Result) -> bool:
    """Conformance cases have their own file of expected failures."""
    return bool(test.board and test.loaded_models) and test.conformance is None
